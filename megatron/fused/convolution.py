"""The short causal convolution of each channel, with its SiLU, its history and its documents, in one pass forward.

A program holds some tokens and channels of one row. Backward takes two passes: one computes the sums again, for the
gradients of the sums and of the weights, and one sends each sum's gradient back to the tokens that it read.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from domino.fused.common import blocks, launch, load, power_of_2, program
from domino.private import entry

BAND = 32  # tokens of a program
WIDEST_BLOCK = 128


@triton.jit
def _reaches(SINCE: tl.tensor, at: tl.tensor, live: tl.tensor, BACK: tl.constexpr) -> tl.tensor:
    """Says which live tokens have `BACK` tokens of their own document before them."""
    return live if SINCE is None else live & (tl.load(SINCE + at, live, other=0) >= BACK)


@triton.jit
def _earlier(
    X: tl.tensor,
    HISTORY: tl.tensor,
    SINCE: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    length: tl.tensor,
    BACK: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    inside, source = _reaches(SINCE, row * length + token, token < length, BACK) & (column < WIDTH), token - BACK
    x = load(X + (row * length + source) * WIDTH + column, inside & (source >= 0))
    if HISTORY is not None:
        x += load(HISTORY + ((row + 1) * (TAPS - 1) + source) * WIDTH + column, inside & (source < 0))
    return x


@triton.jit
def _sums(
    X: tl.tensor,
    HISTORY: tl.tensor,
    WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    SINCE: tl.tensor,
    GRAD: tl.tensor,
    OUT: tl.tensor,
    PARTIAL: tl.tensor,
    length: tl.int64,
    bands: tl.int64,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Forward, or with `GRAD`, the sums' gradient and this program's part of each tap's and of the bias's."""
    row, token = program(0) // bands, (program(0) % bands * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (program(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    at, inside = (row * length + token) * WIDTH + column, (token < length) & (column < WIDTH)
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    if BIAS is not None:
        total += load(BIAS + column, column < WIDTH)
    for tap in tl.static_range(TAPS):
        x = _earlier(X, HISTORY, SINCE, row, token, column, length, TAPS - 1 - tap, TAPS, WIDTH)
        total += x * load(WEIGHT + column * TAPS + tap, column < WIDTH)
    gate = tl.sigmoid(total)
    if GRAD is None:
        tl.store(OUT + at, total * gate if SILU else total, inside)
    else:
        grad = load(GRAD + at, inside)
        if SILU:
            grad *= gate * (1 + total * (1 - gate))
        tl.store(OUT + at, grad, inside)
        own = PARTIAL + program(0) * (TAPS + 1) * WIDTH + column
        for tap in tl.static_range(TAPS):
            x = _earlier(X, HISTORY, SINCE, row, token, column, length, TAPS - 1 - tap, TAPS, WIDTH)
            tl.store(own + tap * WIDTH, tl.sum(grad * x, 0)[None, :], column < WIDTH)
        tl.store(own + TAPS * WIDTH, tl.sum(grad, 0)[None, :], column < WIDTH)


@triton.jit
def _send_back(
    GRAD: tl.tensor,
    NEXT_GRAD: tl.tensor,
    WEIGHT: tl.tensor,
    SINCE: tl.tensor,
    X_GRAD: tl.tensor,
    HISTORY_GRAD: tl.tensor,
    length: tl.int64,
    bands: tl.int64,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The history's tokens have negative numbers. `NEXT_GRAD` is the gradient of the next slice's history."""
    row = program(0) // bands
    token = (program(0) % bands * TOKENS + tl.arange(0, TOKENS))[:, None] - (TAPS - 1)
    column = (program(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (token < length) & (column < WIDTH)
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for back in tl.static_range(TAPS):
        reader = token + back
        reads = _reaches(SINCE, row * length + reader, (reader >= 0) & (reader < length), back)
        grad = load(GRAD + (row * length + reader) * WIDTH + column, reads & inside)
        total += grad * load(WEIGHT + column * TAPS + (TAPS - 1 - back), column < WIDTH)
    if NEXT_GRAD is not None:
        passed_on = inside & (token >= length - (TAPS - 1))
        total += load(NEXT_GRAD + ((row + 1) * (TAPS - 1) + token - length) * WIDTH + column, passed_on)
    tl.store(X_GRAD + (row * length + token) * WIDTH + column, total, inside & (token >= 0))
    if HISTORY_GRAD is not None:
        tl.store(HISTORY_GRAD + ((row + 1) * (TAPS - 1) + token) * WIDTH + column, total, inside & (token < 0))


def _grid(x: Tensor, taps: int, tokens: int) -> tuple[tuple[int, int], int, tuple[int, ...]]:
    """Returns the programs for `tokens` in each row, how many a row has, and their sizes."""
    width, bands = x.shape[2], blocks(tokens, BAND)
    block = min(power_of_2(width), WIDEST_BLOCK)
    return (len(x) * bands, blocks(width, block)), bands, (taps, width, BAND, block)


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, history: Tensor | None, weight: Tensor, bias: Any, since: Any, silu: bool
    ) -> tuple[Tensor, Tensor]:
        inputs, ctx.silu = [_contiguous(each) for each in (x, history, weight, bias, since)], silu
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        length, taps, out = x.shape[1], weight.shape[1], x.new_empty(x.shape)
        grid, bands, sizes = _grid(x, taps, length)
        launch(_sums, grid, *inputs, None, out, None, length, bands, silu, *sizes)
        if length < taps - 1:
            x = F.pad(x, (0, 0, taps - 1, 0)) if history is None else torch.cat([history, x], 1)
        return out, x[:, 1 - taps :].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, next_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, history, weight, bias, since = inputs = ctx.saved_tensors
        length, taps, sums_grad = x.shape[1], weight.shape[1], torch.empty_like(x)
        grid, bands, sizes = _grid(x, taps, length)
        partial = x.new_empty(grid[0], taps + 1, x.shape[2], dtype=torch.float32)
        launch(_sums, grid, *inputs, grad.contiguous(), sums_grad, partial, length, bands, ctx.silu, *sizes)
        grads = torch.empty_like(x), None if history is None else torch.empty_like(history)
        grid, bands, sizes = _grid(x, taps, length + taps - 1)
        launch(_send_back, grid, sums_grad, _contiguous(next_grad), weight, since, *grads, length, bands, *sizes)
        totals = partial.sum(0)
        return *grads, totals[:taps].t(), None if bias is None else totals[taps], None, None


convolve = entry(_Convolution)
