"""Tokens into the experts' order and back: a counting sort, a gather, and a sum in fp32 that needs no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from domino.fp8 import with_maximum
from domino.fused.common import blocks, launch, load, new_maximum, power_of_2, program, store
from megatron.fused.expert_reference import Order

KEYS, TILE, WIDEST_BLOCK = 4096, 2048, 1024


@triton.jit(do_not_specialize=["rows"])
def _sort(
    CHOICES: tl.tensor,
    COUNTS: tl.tensor,
    SOURCES: tl.tensor,
    PLACES: tl.tensor,
    ENDS: tl.tensor,
    tokens: tl.int64,
    rows: tl.int64,
    EACH: tl.constexpr,
    FIRST: tl.constexpr,
    MULTIPLE: tl.constexpr,
    BINS: tl.constexpr,
    ALL_BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each expert has a program, which reads all choices: they are few, and stay in the cache."""
    own, bins, lane = program(0), tl.arange(0, ALL_BINS), tl.arange(0, BLOCK)
    size = tokens * EACH  # a known multiple, which allows wide loads
    padded = (tl.load(COUNTS + bins, bins < BINS, 0) + MULTIPLE - 1) // MULTIPLE * MULTIPLE
    row, done = tl.sum(tl.where(bins < own, padded, 0)), own * 0
    end = tl.where(own == BINS - 1, rows, tl.sum(tl.where(bins <= own, padded, 0)))
    tl.store(ENDS + own, end.to(tl.int32))
    while done < size:
        at = done // BLOCK * BLOCK + lane
        keys = tl.load(CHOICES + at, at < size, -1) - FIRST
        ours = keys == own
        places = row + tl.cumsum(ours.to(tl.int32), 0) - 1
        tl.store(SOURCES + places, at, ours & (places < rows))
        nobodys = (own == 0) & (at < size) & ((keys < 0) | (keys >= BINS))
        tl.store(PLACES + at, tl.where(ours, places, rows), ours | nobodys)
        row, done = row + tl.sum(ours.to(tl.int32)), done + BLOCK
    while row < end:
        tl.store(SOURCES + row + lane, size, row + lane < end)
        row += BLOCK


def sort(choices: Tensor, first: int, counts: Tensor, rows: int, multiple: int) -> Order:
    choices, bins = choices.contiguous(), len(counts)
    order = Order(choices.new_empty(rows), torch.empty_like(choices), choices.new_empty(bins, dtype=torch.int32))
    sizes = len(choices), rows, choices.shape[1], first, multiple, bins, power_of_2(bins), KEYS
    launch(_sort, (bins,), choices, counts.contiguous(), *order, *sizes, num_warps=8)
    return order


@triton.jit(do_not_specialize=["inputs", "outputs"])
def _move(
    X: tl.tensor,
    INDICES: tl.tensor,
    OUT: tl.tensor,
    MAXIMUM: tl.tensor,
    inputs: tl.int64,
    outputs: tl.int64,
    TERMS: tl.constexpr,
    PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An output row is the sum of the input rows that its `TERMS` indices name. `PER_ROW` indices name the same row."""
    row, column = program(0) * ROWS + tl.arange(0, ROWS)[:, None], program(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for term in range(TERMS):
        source = tl.load(INDICES + row * TERMS + term, row < outputs, inputs * PER_ROW) // PER_ROW
        total += load(X + source * WIDTH + column, (source < inputs) & (column < WIDTH))
    store(OUT + row * WIDTH + column, total, (row < outputs) & (column < WIDTH), MAXIMUM)


def _moved(x: Tensor, indices: Tensor, terms: int, per_row: int, fp8: bool) -> Tensor:
    x, width, outputs = x.contiguous(), x.shape[1], len(indices)
    out, maximum, block = x.new_empty(outputs, width), new_maximum(x, fp8), min(power_of_2(width), WIDEST_BLOCK)
    grid = blocks(outputs, TILE // block), blocks(width, block)
    launch(_move, grid, x, indices, out, maximum, len(x), outputs, terms, per_row, width, TILE // block, block)
    return with_maximum(out, maximum)


def gather(fp8: bool, x: Tensor, order: Order) -> Tensor:
    return _moved(x, order.sources, 1, order.places.shape[1], fp8 and x.shape[1] > 1)


def combine(rows: Tensor, order: Order) -> Tensor:
    return _moved(rows, order.places, order.places.shape[1], 1, False)
