"""Shard records: which rectangle of which logical tensor a rank holds.

A logical tensor is a weight as one process would hold it, with `q`, `k`, `v`, `gate` and `up` apart. Every
parameter is a stack, along its rows, of rectangles of logical tensors. These records alone drive initialisation,
gradient sums, the gradient norm and checkpoints, which is why no layout changes the model.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """A rectangle of a logical tensor, with its values."""

    name: str
    shape: tuple[int, ...]  # of the logical tensor
    start: tuple[int, ...]
    tensor: Tensor  # contiguous, never empty, and a view of live state: writing to it loads
    primary: bool = True  # true on exactly one of the ranks that hold these values

    @property
    def index(self) -> tuple[slice, ...]:
        """Where the rectangle lies in the logical tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.tensor.shape))
