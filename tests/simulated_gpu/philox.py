"""Random numbers. A kernel draws from the seed and offset that PyTorch's generator has really handed to it.

The numbers are not Philox's, but like those they are a function of the seed and the offset alone.
"""

import ctypes
import hashlib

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


def generator_for(*numbers):
    """Returns a CPU generator. That uses only 32 bits of its seed, so all bits of the numbers are mixed into those."""
    digest = hashlib.blake2b(str([number % WORD for number in numbers]).encode(), digest_size=4)
    return torch.Generator().manual_seed(int.from_bytes(digest.digest()))


def as_tensor(state):
    """Returns a seed and an offset as signed 64-bit integers."""
    return torch.tensor([(number + WORD // 2) % WORD - WORD // 2 for number in state])
