"""Dropout masks that a rerun and a CUDA graph's replay can repeat."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

MIX_1, MIX_2 = 0x21F0AAAD, 0x735A2D97  # a 32-bit hash's multipliers, from Wellons's hash prospector
CACHED = 2**16  # entries that a CPU hashes at a time


def threshold(rate: float) -> int:
    """An entry stays if its signed 32-bit hash is at least this."""
    return int(rate * 2**32) - 2**31


def hashed_mask(like: Tensor, key: Tensor, rate: float) -> Tensor:
    """Returns which entries of a matrix stay. The mask depends only on the int64 `key` and on each entry's place.

    Each column and each row gets a well-mixed 32-bit key, and an entry's draw is a shorter hash of its two.
    """
    rows, columns = like.shape
    keys = torch.arange(columns + rows, device=like.device).mul_((key >> 32) | 1).add_(key).int()
    keys = _fold(_scramble(_fold(keys, 16)), 15)
    mask = torch.empty_like(like, dtype=torch.bool, memory_format=torch.contiguous_format)
    band = max(1, CACHED // max(columns, 1) if like.is_cpu else rows)
    for row_keys, part in zip(keys[columns:, None].split(band), mask.split(band)):
        torch.ge(_scramble(row_keys ^ keys[:columns]), threshold(rate), out=part)
    return mask


def _scramble(x: Tensor) -> Tensor:
    return _fold(x.mul_(MIX_1), 15).mul_(MIX_2)


def _fold(x: Tensor, bits: int) -> Tensor:
    """Computes x ^= x >> bits, as unsigned integers."""
    return x.bitwise_xor_((x >> bits).bitwise_and_(2 ** (32 - bits) - 1))


@contextmanager
def drawing_from(generator: torch.Generator | None, device: torch.device) -> Iterator[None]:
    """Lends `generator`'s state to the GPU's default generator, the only one that fused attention kernels draw from.

    The exchange is allowed during a capture, where seeding is not.
    """
    if generator is None or device.type != "cuda":
        yield
        return
    default = torch.cuda.default_generators[device.index]
    own = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(own)
