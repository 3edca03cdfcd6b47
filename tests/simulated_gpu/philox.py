"""Random numbers. A kernel draws from the seed and offset that PyTorch's generator has really handed to it.

The numbers are not Philox's, but like those they are a function of the seed and the offset alone.
"""

import ctypes
import hashlib

import numpy as np
import torch

from tests.simulated_gpu.device import library

WORD = 2**64


class Draw(ctypes.Structure):
    """PyTorch's `PhiloxCudaState`. In a graph it holds the addresses of two tensors that each replay fills."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("offset_in_graph", ctypes.c_uint64),
        ("captured", ctypes.c_bool),
    )

    def read(self):
        """Returns the seed and the offset, as the kernel sees them when it runs."""
        if not self.captured:
            return self.seed, self.offset
        seed, offset = (ctypes.c_uint64.from_address(address).value for address in (self.seed, self.offset))
        return seed, (offset + self.offset_in_graph) % WORD


def take_draw():
    """Returns the draw of the operator that this thread has just run, or None if it made none."""
    draw = Draw()
    return draw if library.sim_take_draw(ctypes.byref(draw)) else None


def key_of(state):
    """Mixes all bits of a seed and an offset, since a CPU generator uses only the lowest 32 of its seed."""
    digest = hashlib.blake2b(str([number % WORD for number in state]).encode(), digest_size=8)
    return int.from_bytes(digest.digest())


def generator_for(state):
    return torch.Generator().manual_seed(key_of(state))


def uniform_by_place(state, shape, first):
    """Returns numbers in [0, 1) that depend on their indices, and not on the shape. Dim 0 counts from `first`."""
    bits, indices = np.uint64(key_of(state)), np.indices(shape, np.uint64, sparse=True)
    for index in (indices[0] + first, *indices[1:]):
        bits = (bits ^ index) * 0x9E3779B97F4A7C15
        bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93
        bits ^= bits >> 32
    return torch.from_numpy((bits >> 40).astype(np.float32) / 2**24)


def as_tensor(state):
    """Returns a seed and an offset as signed 64-bit integers."""
    return torch.tensor([(number + WORD // 2) % WORD - WORD // 2 for number in state])
