"""Rounds values to int8, in blocks that share a scale. A block lies within one row, so it never mixes tokens.

A row of codes is one byte for each value, and then each block's scale in bf16, low byte first. A row's last block may
be short. Before it is rounded, each half is multiplied by a Hadamard matrix, which spreads an outlier over its
neighbours so that it does not set their step. Sums are taken in fp32 between the rotations.

A rotation would also spread rounding errors over a block's zeros, and Adam turns any gradient into a step. So a block
that holds a zero is not rotated, and its scale is negative to say so. A zero then arrives as zero, also in a sum.

An infinity or NaN spoils its block's scale, so the whole block arrives as NaN, where loss scales and checks find it.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from domino.compression import BLOCK, coded_width

# A scale is a block's largest magnitude times this. The excess covers its rounding to bf16, so no code passes 127.
PER_CODE = (1 + 2**-7) / 127
SMALLEST_SCALE = 1e-36  # of a block of zeros
ROTATED = 64  # values that a rotation mixes, at most
CACHED = 2**18  # values that a CPU works on at a time

Convert = Callable[[Tensor, Tensor, int], None]
"""`convert(source, target, width)`. Each side is contiguous, and is values or codes; their type tells which.

Values are rows of `width`, and zeros past their end. A source of codes is [terms, rows, bytes], and means their sum. A
target of codes is [rows, bytes].
"""


class Codec:
    def __init__(self, kernel: Convert | None = None) -> None:
        """The default kernel is Triton's on GPUs where Triton is installed, and PyTorch's operators elsewhere."""
        self._convert = kernel or _by_device

    def encode(self, x: Tensor, rows: int, width: int) -> Tensor:
        codes = x.new_empty(rows, coded_width(width), dtype=torch.int8)
        self._convert(x.detach().contiguous(), codes, width)
        return codes

    def add(self, terms: Tensor, width: int) -> Tensor:
        """The codes of the sum."""
        codes = terms.new_empty(terms.shape[1:])
        self._convert(terms, codes, width)
        return codes

    def decode(self, terms: Tensor, width: int, out: Tensor) -> Tensor:
        self._convert(terms, out, width)
        return out


def rotated_width(width: int) -> int:
    """How many neighbours a rotation mixes. It divides the row, so a short last block needs no padding."""
    return math.gcd(width, ROTATED)


def convert(source: Tensor, target: Tensor, width: int) -> None:
    """The definition, which the kernel is compared with."""
    reads_codes, writes_codes = source.dtype == torch.int8, target.dtype == torch.int8
    rows, size = len(target) if writes_codes else source.shape[1], rotated_width(width)
    band = max(1, CACHED // max(width, 1) if source.is_cpu else rows)
    for start in range(0, rows if width else 0, band):
        stop = min(start + band, rows)
        if reads_codes:
            rotated, plain, stays_plain = _sums(source[:, start:stop], width)
        else:
            values = _padded(source.view(-1)[start * width : stop * width].float(), (stop - start) * width)
            rotated, plain = None, _in_blocks(values.view(-1, width), fill=1)
            stays_plain = plain.abs().amin(2, keepdim=True) == 0
        if writes_codes:
            blocks = _rotate(plain, size) if rotated is None else _rotate(plain, size).add_(rotated)
            _round(torch.where(stays_plain, plain, blocks), stays_plain, target[start:stop], width)
        else:
            assert rotated is not None
            part = target.view(-1)[start * width : stop * width]
            part.copy_(plain.add_(_rotate(rotated, size), alpha=1 / size).flatten(1)[:, :width].flatten()[: len(part)])


def _by_device(source: Tensor, target: Tensor, width: int) -> None:
    (_kernel() if source.is_cuda else convert)(source, target, width)


@cache
def _kernel() -> Convert:
    if find_spec("triton") is None:
        return convert
    from domino.fused import codec

    return codec.convert


def _round(blocks: Tensor, plain: Tensor, codes: Tensor, width: int) -> None:
    blocks.flatten(1)[:, width:] = 0
    scales = blocks.abs().amax(2, keepdim=True).mul_(PER_CODE).clamp_(min=SMALLEST_SCALE)
    scales = torch.where(plain, -scales, scales).bfloat16()
    codes[:, :width] = blocks.mul_(scales.float().reciprocal_()).round_().flatten(1)[:, :width]
    codes[:, width:] = scales.squeeze(2).view(torch.int8)


def _sums(terms: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each block's sum of its rotated terms, the sum of its plain ones, and whether all are plain."""
    scales = terms.new_empty(*terms.shape[:2], terms.shape[2] - width).copy_(terms[:, :, width:])
    scales = scales.view(torch.bfloat16).float().unsqueeze(3)
    values, totals = _in_blocks(terms[:, :, :width].float()), []
    for factors in (scales.clamp(min=0), scales.clamp(max=0)):
        totals.append(values[0] * factors[0])
        for index in range(1, len(terms)):  # in the ranks' order, so that every rank gets the same bits
            totals[-1].addcmul_(values[index], factors[index])
    return totals[0], totals[1], (scales < 0).all(0)


def _padded(x: Tensor, length: int, fill: float = 0) -> Tensor:
    return x if x.shape[-1] == length else F.pad(x, (0, length - x.shape[-1]), value=fill)


def _in_blocks(x: Tensor, fill: float = 0) -> Tensor:
    return _padded(x, x.shape[-1] + -x.shape[-1] % BLOCK, fill).unflatten(-1, (-1, BLOCK))


def _rotate(blocks: Tensor, size: int) -> Tensor:
    """Rotating twice gives `size` times the blocks."""
    x = blocks.reshape(-1, size)
    rotated = torch.mm(x, _hadamard(size, x.device), out=torch.empty_like(x))  # autocast leaves `out=` alone
    return rotated.view(blocks.shape)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device=device)
