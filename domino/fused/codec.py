"""`domino.compression.codec.convert` in one pass: it encodes, decodes, or adds codes and encodes their sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from domino.compression import BLOCK
from domino.compression.codec import PER_CODE, SMALLEST_SCALE, rotated_width
from domino.fused.common import blocks, launch, load, program

TILE = 32  # blocks of a program


@triton.jit
def _rotate(x: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Rotates on the tensor cores.

    Their TF32 holds bf16 and fp16 values exactly, and others far more finely than a code.
    """
    SIDE: tl.constexpr = max(SIZE, 16)
    row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    parity = (row & column) % SIZE
    parity ^= parity >> 4
    parity ^= parity >> 2
    signs = tl.where(row // SIZE == column // SIZE, 1.0 - 2.0 * ((parity ^ (parity >> 1)) & 1), 0.0)
    return tl.dot(x.reshape(TILE * BLOCK // SIDE, SIDE), signs).reshape(TILE, BLOCK)


@triton.jit
def _convert(
    SOURCE: tl.tensor,
    TARGET: tl.tensor,
    size: tl.int64,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    ROTATED: tl.constexpr,
    PER_CODE: tl.constexpr,
    SMALLEST: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`size` counts the values of the side that has them. `TERMS` is 0 if that is the source."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    BYTES: tl.constexpr = WIDTH + 2 * BLOCKS
    index = program(0) * TILE + tl.arange(0, TILE)
    row, block = index // BLOCKS, index % BLOCKS
    column = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row[:, None] < rows) & (column < WIDTH)
    at_value, at_code = row[:, None] * WIDTH + column, row[:, None] * BYTES + column
    at_scale = row * BYTES + WIDTH + 2 * block

    rotated = tl.zeros((TILE, BLOCK), tl.float32)
    if TERMS == 0:
        plain = load(SOURCE + at_value, inside & (at_value < size))
        stays_plain = tl.max((inside & (plain == 0)).to(tl.int32), 1) > 0
    else:
        plain, stays_plain = tl.zeros((TILE, BLOCK), tl.float32), row >= 0
        for _ in range(TERMS):
            low = tl.load(SOURCE + at_scale, row < rows, other=0).to(tl.int32) & 0xFF
            high = tl.load(SOURCE + at_scale + 1, row < rows, other=0).to(tl.int32)
            term = load(SOURCE + at_code, inside) * (high << 24 | low << 16).to(tl.float32, bitcast=True)[:, None]
            plain += tl.where(high[:, None] < 0, term, 0.0)
            rotated += tl.where(high[:, None] < 0, 0.0, term)
            stays_plain &= high < 0
            SOURCE += rows * BYTES

    if TARGET.dtype.element_ty == tl.int8:
        x = tl.where(stays_plain[:, None], plain, rotated + _rotate(plain, ROTATED, TILE, BLOCK))
        # Magnitudes are compared as integers, which puts NaN on top.
        largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True) * PER_CODE
        scale = tl.where(largest < SMALLEST, SMALLEST, largest).to(tl.bfloat16).to(tl.float32)
        scale = tl.where(stays_plain, -scale, scale)
        bits = scale.to(tl.int32, bitcast=True)
        tl.store(TARGET + at_scale, (bits >> 16).to(tl.int8), row < rows)
        tl.store(TARGET + at_scale + 1, (bits >> 24).to(tl.int8), row < rows)
        tl.store(TARGET + at_code, tl.floor(x * (1 / scale)[:, None] + 0.5).to(tl.int8), inside)
    else:
        x = plain + _rotate(rotated, ROTATED, TILE, BLOCK) * (1 / ROTATED)
        tl.store(TARGET + at_value, x.to(TARGET.dtype.element_ty), inside & (at_value < size))


def convert(source: Tensor, target: Tensor, width: int) -> None:
    terms = len(source) if source.dtype == torch.int8 else 0
    size, rows = (target.numel(), source.shape[1]) if terms else (source.numel(), len(target))
    constants = width, terms, rotated_width(width), PER_CODE, SMALLEST_SCALE, TILE, BLOCK
    launch(_convert, (blocks(rows * blocks(width, BLOCK), TILE),), source, target, size, rows, *constants)
