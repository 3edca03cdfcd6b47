"""The residual sum with its dropout and the norm that follows it, in one pass each way. A program holds whole rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from domino import dropout as masks
from domino.collectives import donate_gradient
from domino.fp8 import with_maximum
from domino.fused.common import blocks, launch, load, new_maximum, power_of_2, program, store
from domino.private import entry
from megatron.fused import reference
from megatron.fused.reference import Dropout, NormWeights

MIX_1, MIX_2 = tl.constexpr(masks.MIX_1), tl.constexpr(masks.MIX_2)
# Each of backward's programs writes its own sum of the gain's gradient, so that the total repeats exactly. They share
# this many warps, which all run at once on the 108 multiprocessors that an A100 has, or a collective leaves of an H100.
BACKWARD_WARPS = 108 * 16


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x *= MIX_1
    return (x ^ (x >> 15)) * MIX_2


@triton.jit
def _key(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    x = index.to(tl.uint32) * ((seed >> 32) | 1).to(tl.uint32) + seed.to(tl.uint32)
    x = _scramble(x ^ (x >> 16))
    return x ^ (x >> 15)


@triton.jit
def _dropped(
    x: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    SEED: tl.tensor,
    salt: tl.tensor,
    THRESHOLD: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The mask is `reference.kept`, bit for bit."""
    if SEED is not None:
        seed = tl.load(SEED) ^ salt
        draw = _scramble(_key(WIDTH + row, seed) ^ _key(column, seed)).to(tl.int32, bitcast=True)
        x *= tl.where(draw >= THRESHOLD, SCALE, 0.0)
    return x


@triton.jit(do_not_specialize=["salt"])
def _forward(
    X: tl.tensor,
    BRANCH: tl.tensor,
    TOTAL: tl.tensor,
    OUT: tl.tensor,
    STATISTICS: tl.tensor,
    MAXIMUM: tl.tensor,
    GAIN: tl.tensor,
    BIAS: tl.tensor,
    EPSILON: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    SEED: tl.tensor,
    salt: tl.int64,
    THRESHOLD: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = program(0), tl.arange(0, BLOCK)
    at, inside = row * WIDTH + column, column < WIDTH
    if BRANCH is None:
        x = load(X + at, inside)
    else:
        x = _dropped(load(BRANCH + at, inside), row, column, SEED, salt, THRESHOLD, SCALE, WIDTH)
        if X is not None:
            x += load(X + at, inside)
        total = x.to(TOTAL.dtype.element_ty)
        tl.store(TOTAL + at, total, inside)
        x = total.to(tl.float32)  # backward reads the rounded sum
    if GAIN is not None:
        if BIAS is not None:
            mean = tl.sum(x) / WIDTH
            tl.store(STATISTICS + 2 * row + 1, mean)
            x = tl.where(inside, x - mean, 0.0)
        inverse = tl.rsqrt(tl.sum(x * x) / WIDTH + EPSILON)
        tl.store(STATISTICS + 2 * row, inverse)
        out = x * inverse * (load(GAIN + column, inside) + PLUS_ONE)
        if BIAS is not None:
            out += load(BIAS + column, inside)
        store(OUT + at, out, inside, MAXIMUM)


@triton.jit(do_not_specialize=["salt", "rows", "each"])  # so that slices of any size run the build that start-up checks
def _backward(
    TOTAL: tl.tensor,
    STATISTICS: tl.tensor,
    GAIN: tl.tensor,
    GRAD_OUT: tl.tensor,
    GRAD_TOTAL: tl.tensor,
    GRAD_X: tl.tensor,
    GRAD_BRANCH: tl.tensor,
    PARTIAL: tl.tensor,
    MAXIMUM: tl.tensor,
    rows: tl.int64,
    each: tl.int64,
    CENTRED: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    SEED: tl.tensor,
    salt: tl.int64,
    THRESHOLD: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    grad_gain, grad_bias = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    row = program(0) * each
    stop = tl.minimum(row + each, rows)
    while row < stop:
        at, inside = row * WIDTH + column, column < WIDTH
        x, grad, inverse = load(TOTAL + at, inside), load(GRAD_OUT + at, inside), tl.load(STATISTICS + 2 * row)
        if GRAD_TOTAL is not None:
            through = tl.load(GRAD_TOTAL + at, inside)  # before the sums, so that it arrives while they run
        if CENTRED:
            x -= tl.load(STATISTICS + 2 * row + 1)
            grad_bias += grad
        x *= inverse
        grad_gain += grad * x
        grad *= load(GAIN + column, inside) + PLUS_ONE  # from the cache, since wide rows fill the registers
        grad_x = grad - x * (tl.sum(grad * x) / WIDTH)
        if CENTRED:
            grad_x -= tl.sum(grad) / WIDTH
        grad_x *= inverse
        if GRAD_TOTAL is not None:
            grad_x += through.to(tl.float32)
        if GRAD_BRANCH is None:
            store(GRAD_X + at, grad_x, inside, MAXIMUM)
        else:
            tl.store(GRAD_X + at, grad_x, inside)
            store(GRAD_BRANCH + at, _dropped(grad_x, row, column, SEED, salt, THRESHOLD, SCALE, WIDTH), inside, MAXIMUM)
        row += 1
    PARTIAL += program(0) * (1 + CENTRED) * WIDTH + column
    tl.store(PARTIAL, grad_gain, column < WIDTH)
    if CENTRED:
        tl.store(PARTIAL + WIDTH, grad_bias, column < WIDTH)


def _warps(width: int) -> int:
    return min(max(power_of_2(width) // 512, 1), 16)


def _run(kernel: Any, programs: int, first: tuple[Any, ...], dropout: Dropout | None, width: int) -> None:
    mask = (None, 0, 0, 1) if dropout is None else (*dropout[1:], masks.threshold(dropout.rate), 1 / (1 - dropout.rate))
    launch(kernel, (programs,), *first, *mask, width, power_of_2(width), num_warps=_warps(width))


class _Norm(torch.autograd.Function):
    """Returns the norm of `x`, or, given a branch, the sum and its norm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, gain: Tensor, bias: Tensor | None, plan: Any) -> Any:
        weights, dropout, fp8, _ = ctx.plan = plan
        (rows, width), x = x.shape, x.contiguous()
        total, branch = (x, None) if branch is None else (torch.empty_like(x), branch.contiguous())
        out, statistics = torch.empty_like(x, dtype=gain.dtype), x.new_empty(rows, 2, dtype=torch.float32)
        maximum = new_maximum(x, fp8)
        tensors = x, branch, total, out, statistics, maximum, gain, bias
        _run(_forward, rows, (*tensors, weights.epsilon, int(weights.plus_one)), dropout, width)
        ctx.save_for_backward(total, statistics)
        ctx.branch_dtype = None if branch is None else branch.dtype
        ctx.set_materialize_grads(False)
        with_maximum(out, maximum)
        return out if branch is None else (out, total)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (gain, bias, _, plus_one), dropout, fp8, donated = ctx.plan
        total, statistics = ctx.saved_tensors
        (rows, width), centred, added = total.shape, int(bias is not None), ctx.branch_dtype is not None
        grad_out = torch.zeros_like(total) if grad_out is None else grad_out.contiguous()
        grad_total = None if grad_total is None else grad_total.contiguous()

        grad_x, grad_branch = torch.empty_like(total), None
        if added and (donated or dropout is not None or ctx.branch_dtype != total.dtype):
            grad_branch = torch.empty_like(total, dtype=ctx.branch_dtype)
        each = max(blocks(rows * _warps(width), BACKWARD_WARPS), 1)
        partial = statistics.new_empty(blocks(rows, each), 1 + centred, width)
        maximum = new_maximum(total, fp8 and added and not donated)  # an all-reduce in place would outdate it
        tensors = total, statistics, gain, grad_out, grad_total, grad_x, grad_branch, partial, maximum
        _run(_backward, len(partial), (*tensors, rows, each, centred, int(plus_one)), dropout, width)
        sums = partial.sum(0)
        grad_branch = with_maximum(grad_x if grad_branch is None else grad_branch, maximum) if added else None
        return grad_x, grad_branch, sums[0], sums[1] if centred else None, None


class _Add(torch.autograd.Function):
    """The residual sum with its dropout. Backward draws the mask again, so nothing is stored."""

    @staticmethod
    def forward(ctx: Any, x: Tensor | None, branch: Tensor, dropout: Dropout) -> Tensor:
        ctx.plan = dropout, branch.dtype, x is not None
        return _sum(x, branch, dropout, branch.dtype if x is None else x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dropout, dtype, added = ctx.plan
        return grad if added else None, _sum(None, grad, dropout, dtype), None


def _sum(x: Tensor | None, branch: Tensor, dropout: Dropout, dtype: torch.dtype) -> Tensor:
    total = branch.new_empty(branch.shape, dtype=dtype)
    tensors = None if x is None else x.contiguous(), branch.contiguous(), total, None, None, None, None, None
    _run(_forward, len(total), (*tensors, 0, 0), dropout, total.shape[1])
    return total


_norm, _add = entry(_Norm), entry(_Add)


def norm(fp8: bool, x: Tensor, weights: NormWeights) -> Tensor:
    """Normalises the last dim. With `fp8`, the result carries its largest magnitude for the matmul that follows."""
    if x.dim() != 2:
        return norm(fp8, x.reshape(-1, x.shape[-1]), weights).view(x.shape)
    return _norm(x, None, weights.gain, weights.bias, (weights, None, fp8, False))


def add(x: Tensor | None, branch: Tensor, dropout: Dropout | None) -> Tensor:
    if dropout is None:
        return reference.add(x, branch, None)
    donate_gradient(branch)
    return _add(x, branch, dropout)


def add_norm(
    fp8: bool, x: Tensor, branch: Tensor, dropout: Dropout | None, weights: NormWeights
) -> tuple[Tensor, Tensor]:
    out, total = _norm(x, branch, weights.gain, weights.bias, (weights, dropout, fp8, donate_gradient(branch)))
    return total, out
