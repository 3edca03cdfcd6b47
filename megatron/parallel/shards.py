"""Shard records: which rectangle of which logical tensor a rank holds.

A logical tensor is a weight as one process would hold it, with `q`, `k`, `v`, `gate` and `up` apart. Every
parameter is a stack, along its rows, of rectangles of logical tensors. These records alone drive initialisation,
gradient sums, the gradient norm and checkpoints, which is why no layout changes the model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from domino.group import Group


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


@dataclass(frozen=True)
class Piece:
    """The record of one rectangle in a parameter: where it lies, how it starts, and who else holds it."""

    name: str
    shape: tuple[int, ...]  # of the logical tensor
    rows: range
    columns: range | None = None  # None: all of every further dim
    std: float = 0.0  # initial values are normal with this deviation, or, at 0, all equal to `fill`
    fill: float | Tensor = 0.0  # a tensor gives the whole logical tensor's initial values
    sums: tuple[Group, ...] = ()  # groups, besides the data-parallel ones, whose ranks each hold part of its gradient

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.columns is None else (len(self.columns),)

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    def shard(self, rows: range, values: Tensor, primary: bool) -> Shard:
        """Some of its rows, with flat `values`."""
        rest = (0,) * len(self.row_shape) if self.columns is None else (self.columns.start,)
        return Shard(self.name, self.shape, (rows.start, *rest), values.view(len(rows), *self.row_shape), primary)


class ShardedModule(nn.Module):
    """A module whose parameters have shard records. They are empty until their bucket gives them memory."""

    def __init__(self) -> None:
        super().__init__()
        self.records: dict[nn.Parameter, tuple[Piece, ...]] = {}

    def declare(self, pieces: Sequence[Piece], dtype: torch.dtype, device: torch.device) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(0, dtype=dtype, device=device))
        self.records[parameter] = tuple(pieces)
        return parameter


def records_of(unit: nn.Module, prefix: str, replicas: Group) -> dict[nn.Parameter, tuple[Piece, ...]]:
    """The record of every parameter in `unit`. An ordinary one is whole on each of `replicas`, with its own values."""
    records = {
        p: r for module in unit.modules() if isinstance(module, ShardedModule) for p, r in module.records.items()
    }
    for name, parameter in unit.named_parameters(prefix):
        if parameter not in records and parameter.requires_grad:
            values = torch.atleast_1d(parameter.detach())
            records[parameter] = (Piece(name, tuple(values.shape), range(len(values)), fill=values, sums=(replicas,)),)
    return records
