"""Which rectangles of the spec's weights a module's parameters hold, and their values on this rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from domino.group import Group
from megatron.parallel.mesh import Axis
from megatron.parallel.remainders import join, split
from megatron.spec.weights import Layer, Position, Rectangle, Weight

Records = dict[nn.Parameter, tuple[Rectangle, ...]]


@dataclass(frozen=True)
class Shard:
    """A rectangle of a logical tensor, with its values."""

    name: str
    shape: tuple[int, ...]  # of the logical tensor
    start: tuple[int, ...]
    tensor: Tensor  # contiguous, never empty, and a view of live state
    primary: bool = True  # true on exactly one of the ranks that hold these values
    layer: Layer = Layer()
    trained: bool = True  # false for a buffer
    holders: int = 1  # the number of ranks that hold these values
    remainder: Tensor | None = None  # of master weights whose `tensor` is their bf16 rounding (remainders.py)

    @classmethod
    def of(cls, part: Rectangle, rows: range, values: Tensor, sharing: Sequence[Group | Axis]) -> "Shard":
        """Some of its rows, with flat `values` that are the same along each of `sharing`."""
        start = (rows.start, *((0,) * len(part.row_shape) if part.columns is None else (part.columns.start,)))
        values = values.view(len(rows), *part.row_shape)
        primary, holders = not any(axis.rank for axis in sharing), math.prod(axis.size for axis in sharing)
        return cls(part.name, part.shape, start, values, primary, part.layer, part.role != "buffer", holders)

    @property
    def index(self) -> tuple[slice, ...]:
        """Says where the rectangle lies in the logical tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.tensor.shape))

    @property
    def dtype(self) -> torch.dtype:
        """Returns the type of what `read` returns."""
        return self.tensor.dtype if self.remainder is None else torch.float32

    def read(self, rows: slice = slice(None)) -> Tensor:
        """Returns the exact values of these rows: a view, or a copy if they have a remainder."""
        values = self.tensor.detach()[rows]
        return values if self.remainder is None else join(values, self.remainder[rows])

    def write(self, values: Tensor, box: tuple[slice, ...] = ()) -> None:
        """Loads `values` into this part of the rectangle, or into all of it."""
        if self.remainder is None:
            self.tensor.detach()[box].copy_(values)
        else:
            split(values, self.tensor[box], self.remainder[box])


class ShardedModule(nn.Module):
    """A module whose parameters have records. They are empty until their bucket gives them memory."""

    def __init__(self) -> None:
        super().__init__()
        self.records: Records = {}
        self.kept: list[tuple[Rectangle, Tensor]] = []  # buffers, which every rank holds whole

    def declare(self, rectangles: Sequence[Rectangle], dtype: torch.dtype, device: torch.device) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(0, dtype=dtype, device=device))
        self.records[parameter] = tuple(rectangles)
        return parameter

    def keep(self, rectangles: Sequence[Rectangle], dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """A buffer that checkpoints save, if the spec has one."""
        self.kept += [(each, torch.zeros(each.shape, dtype=dtype, device=device)) for each in rectangles]
        return self.kept[-1][1] if rectangles else None


def declared(unit: nn.Module) -> Records:
    found = {p: r for module in unit.modules() if isinstance(module, ShardedModule) for p, r in module.records.items()}
    return {p: r if p.requires_grad else tuple(replace(each, frozen=True) for each in r) for p, r in found.items()}


def ordinary(unit: nn.Module, layer: Layer) -> Records:
    """The parameters that a user's block has added. Each is whole on every TP rank, and starts as it stands."""
    known, records = declared(unit), {}
    for name, parameter in unit.named_parameters(layer.name):
        if parameter not in known and parameter.requires_grad:
            values = torch.atleast_1d(parameter.detach())
            weight = Weight(
                name, tuple(values.shape), layer=layer, role="matrix" if values.dim() > 1 else "bias", fill=values
            )
            records[parameter] = Position().place([weight])
    return records


def untrained(unit: nn.Module, layer: Layer, primary: bool) -> list[Shard]:
    """The persistent buffers and frozen parameters that a user's block has added. Every rank holds them whole."""
    known, shards = declared(unit), []
    own = {*unit.buffers(), *(each for each in unit.parameters() if not (each.requires_grad or each in known))}
    for name, tensor in unit.state_dict(prefix=f"{layer.name}.", keep_vars=True).items():
        if isinstance(tensor, Tensor) and tensor in own and tensor.numel():
            tensor.data = tensor.data.contiguous()
            values = torch.atleast_1d(tensor.detach())
            shards.append(Shard(name, tuple(values.shape), (0,) * values.dim(), values, primary, layer, trained=False))
    return shards
