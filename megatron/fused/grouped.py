"""Grouped matmuls, in any type from FP8 to fp32, that find each expert's rows on the device.

The weights' gradients are one launch, which adds into their fp32 buffer. PyTorch's grouped matmul cannot do that,
and nor can its FP8 matmul, so a dense FP8 layer uses the same kernel, as a group of one.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from domino import fp8
from domino.fused.common import INTERPRETED, blocks, launch, load, power_of_2, program
from megatron.fused.expert_reference import Scales

ON_CPU = tl.constexpr(INTERPRETED)
BAND = tl.constexpr(8)  # rows of tiles whose programs run together, and so find each other's operands in the L2 cache
# A second pass over a gradient costs the same for any number of tokens. Beyond this many, by estimate, that is less
# than what cuBLAS's faster matmul saves.
MOST_FP8_TOKENS = 8192


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if ON_CPU:  # the interpreter would multiply bf16's bits
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    elif a.dtype.is_fp8():  # Hopper's FP8 sums are short, so each step's is added in fp32
        total = tl.dot(a, b, total, max_num_imprecise_acc=a.shape[1])
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def _multiply(
    X: tl.tensor,
    WEIGHTS: tl.tensor,
    ENDS: tl.tensor,
    BIAS: tl.tensor,
    X_SCALE: tl.tensor,
    SCALE: tl.tensor,
    OUT: tl.tensor,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ALL_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`SHAPE` and `STRIDES` are the weights': experts, outputs, inputs. An expert's rows start a new tile."""
    across: tl.constexpr = (SHAPE[1] + TILE - 1) // TILE
    tile, column = program(0) // across, program(0) % across * TILE + tl.arange(0, TILE)[None, :]
    experts = tl.arange(0, ALL_EXPERTS)
    starts = tl.load(ENDS + experts - 1, (experts > 0) & (experts < SHAPE[0]), 0)
    stops = tl.load(ENDS + experts, experts < SHAPE[0], 0)
    tiles = (stops - starts + TILE - 1) // TILE
    index = tile - (tl.cumsum(tiles, 0) - tiles)  # among each expert's tiles
    own = (index >= 0) & (index < tiles)
    expert, stop = tl.sum(tl.where(own, experts, 0)).to(tl.int64), tl.sum(tl.where(own, stops, 0))
    if stop > 0:
        row, inner = tl.sum(tl.where(own, starts + index * TILE, 0)) + tl.arange(0, TILE)[:, None], tl.arange(0, STEP)
        xs = X + row * X_STRIDE + inner[None, :]
        weights = WEIGHTS + expert * STRIDES[0] + column * STRIDES[1] + inner[:, None].to(tl.int64) * STRIDES[2]
        total = tl.zeros((TILE, TILE), tl.float32)
        for done in range(0, SHAPE[2], STEP):
            x = tl.load(xs, (row < stop) & (inner[None, :] < SHAPE[2] - done), 0.0)
            total = _dot(x, tl.load(weights, (inner[:, None] < SHAPE[2] - done) & (column < SHAPE[1]), 0.0), total)
            xs, weights = xs + STEP, weights + STEP * STRIDES[2]
        if SCALE is not None:
            total *= tl.load(X_SCALE) * tl.load(SCALE)
        if BIAS is not None:
            total += load(BIAS + expert * SHAPE[1] + column, column < SHAPE[1])
        tl.store(OUT + row * SHAPE[1] + column, total.to(OUT.dtype.element_ty), (row < stop) & (column < SHAPE[1]))


@triton.jit
def _add_step(
    grads: tl.tensor, xs: tl.tensor, outs: tl.tensor, ins: tl.tensor, left: tl.tensor, total: tl.tensor
) -> tl.tensor:
    return _dot(tl.load(grads, outs & left[None, :], 0.0), tl.load(xs, left[:, None] & ins, 0.0), total)


@triton.jit
def _add_products(
    INTO: tl.tensor,
    GRAD: tl.tensor,
    X: tl.tensor,
    ENDS: tl.tensor,
    GRAD_SCALE: tl.tensor,
    SCALE: tl.tensor,
    rows: tl.int64,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """FP8 operands, which have scales, lie column by column, and each expert has a multiple of 16 rows.

    Without `ENDS` there is one expert, which has all rows.
    """
    down: tl.constexpr = (OUTS + TILE - 1) // TILE
    across: tl.constexpr = (INS + TILE - 1) // TILE
    expert, inner = program(1), tl.arange(0, STEP)
    band_start, in_band = program(0) // (BAND * across) * BAND, program(0) % (BAND * across)
    height = tl.minimum(down - band_start, BAND)
    out = (band_start + in_band % height) * TILE + tl.arange(0, TILE)[:, None]
    column = in_band // height * TILE + tl.arange(0, TILE)[None, :]
    if ENDS is None:
        start, stop = tl.zeros((), tl.int64), rows
    else:
        start, stop = tl.load(ENDS + expert - 1, expert > 0, 0).to(tl.int64), tl.load(ENDS + expert).to(tl.int64)
    if SCALE is None:
        grads, xs = GRAD + out + inner[None, :] * OUTS, X + inner[:, None] * INS + column
    else:
        start, stop = start // 16 * 16, stop // 16 * 16  # which tells the compiler that wide loads are aligned
        grads, xs = GRAD + out * rows + inner[None, :], X + inner[:, None] + column * rows
    by_out: tl.constexpr = OUTS if SCALE is None else 1
    by_in: tl.constexpr = INS if SCALE is None else 1
    if stop > start:
        total, outs, ins = tl.zeros((TILE, TILE), tl.float32), out < OUTS, column < INS
        if ON_CPU:  # the interpreter's `for` needs constant bounds, and only a `for` prefetches on a GPU
            while start < stop:
                total = _add_step(grads + start * by_out, xs + start * by_in, outs, ins, start + inner < stop, total)
                start += STEP
        else:
            for row in range(start, stop, STEP):
                total = _add_step(grads + row * by_out, xs + row * by_in, outs, ins, row + inner < stop, total)
        if SCALE is not None:
            total *= tl.load(GRAD_SCALE) * tl.load(SCALE)
        at = INTO + expert * EXPERT_STRIDE + out * INS + column
        if INTO.dtype.element_ty == tl.float32:
            # The L2 cache adds, so no register holds the old value and nothing waits for it. Each entry gets one
            # addition, so the result repeats exactly.
            tl.atomic_add(at, total, outs & ins, sem="relaxed")
        else:
            tl.store(at, (load(at, outs & ins) + total).to(INTO.dtype.element_ty), outs & ins)


def _tiling(x: Tensor) -> dict[str, Any]:
    """Three stages of 32 KiB fit the shared memory of every GPU since Ampere. fp32 has no tensor cores here."""
    tile = 64 if x.itemsize == 4 else 128
    return {"TILE": tile, "STEP": 128 // x.itemsize, "num_warps": tile // 16, "num_stages": 3}


def multiply(x: Tensor, weights: Tensor, ends: Tensor, bias: Tensor | None, scales: Scales, out: Tensor) -> Tensor:
    tiling, (experts, outs, _) = _tiling(x), weights.shape
    grid = ((len(x) // tiling["TILE"] + experts) * blocks(outs, tiling["TILE"]) if len(x) else 0,)
    layout = tuple(weights.shape), weights.stride(), x.stride(0), power_of_2(experts)
    launch(_multiply, grid, x, weights, ends, bias, *(scales or (None, None)), out, *layout, **tiling)
    return out


def add_products(into: Tensor, grad: Tensor, x: Tensor, ends: Tensor | None, scales: Scales) -> None:
    tiling, (experts, outs, ins) = _tiling(x), into.shape
    grid = blocks(outs, tiling["TILE"]) * blocks(ins, tiling["TILE"]) if len(x) else 0, experts
    sizes = len(x), outs, ins, into.stride(0)
    launch(_add_products, grid, into, grad, x, ends, *(scales or (None, None)), *sizes, **tiling)


def add_fp8_product(into: Tensor, grad: fp8.Quantised, x: fp8.Quantised) -> None:
    """Computes `domino.fp8.add_product` in one pass."""
    assert grad.by_column is not None and x.by_column is not None
    if x.shape[0] > MOST_FP8_TOKENS:
        fp8.add_product(into, grad, x)
    else:
        add_products(into.unsqueeze(0), grad.by_column.t(), x.by_column.t(), None, (grad.scale, x.scale))
