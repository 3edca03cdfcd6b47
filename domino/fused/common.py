"""What all Triton kernels share.

Names in capitals are pointers or compile-time constants. A pointer may be None, which compiles its branch away.
Arithmetic is fp32 whatever the tensors' types, and every offset that depends on a program's index has 64 bits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """A rank may be left without tokens or heads, and a kernel cannot be launched on nothing."""
    if all(grid):
        kernel[grid](*arguments, **options)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_2(size: int) -> int:
    """The smallest that holds `size`. Triton's own helpers cost the host more than this whole call."""
    return 1 << max(size - 1, 0).bit_length()


def new_maximum(like: Tensor, wanted: bool = True) -> Tensor | None:
    """Makes the scalar in which `track_maximum` gathers a tensor's largest magnitude."""
    return like.new_zeros((), dtype=torch.int32) if wanted else None


@triton.jit
def program(AXIS: tl.constexpr) -> tl.tensor:
    return tl.program_id(AXIS).to(tl.int64)


@triton.jit
def load(AT: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(AT, inside, other=0.0).to(tl.float32)


@triton.jit
def store(AT: tl.tensor, values: tl.tensor, inside: tl.tensor, MAXIMUM: tl.tensor) -> None:
    rounded = values.to(AT.dtype.element_ty)
    tl.store(AT, rounded, inside)
    if MAXIMUM is not None:
        track_maximum(MAXIMUM, tl.where(inside, rounded.to(tl.float32), 0.0))


@triton.jit
def track_maximum(MAXIMUM: tl.tensor, values: tl.tensor) -> None:
    """Magnitudes are compared as integers. That keeps their order, and puts NaN on top, where it must be seen."""
    tl.atomic_max(MAXIMUM, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")
