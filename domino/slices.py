"""Cuts a micro-batch into slices, along its batch or its sequence."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

SplitDim = Literal["batch", "seq", "none"]

_TILE = 128  # GPU attention kernels work in tiles of this many keys, or of half as many


@dataclass(frozen=True)
class Slice:
    """A rectangle of a [batch, sequence] micro-batch."""

    index: int
    count: int
    rows: range
    positions: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.positions)

    @property
    def closes(self) -> bool:
        """Says whether it is the last of several, so that no other computes under its last collective."""
        return 0 < self.index == self.count - 1

    def of(self, tensor: "Tensor") -> "Tensor":
        """This slice's part of a [batch, sequence, ...] tensor."""
        return tensor[self.rows.start : self.rows.stop, self.positions.start : self.positions.stop]


def share(size: int, parts: int, index: int) -> range:
    """Part `index` of `size` things. The first parts are longer by one, and the last may be empty."""
    each, extra = divmod(size, parts)
    return range(index * each + min(index, extra), (index + 1) * each + min(index + 1, extra))


def cut(size: int, parts: int) -> list[range]:
    return [share(size, parts, index) for index in range(parts)]


def split(batch: int, length: int, dim: SplitDim, count: int = 2) -> list[Slice]:
    """Returns at most `count` slices, none of them empty."""
    if dim not in ("batch", "seq", "none") or count < 1:
        raise ValueError(f"cannot make {count} slices along {dim!r}: ask for 1 or more, along batch, seq or none")
    if dim == "seq":
        boxes = [(range(batch), positions) for positions in _cut_sequence(length, min(count, length))]
    else:
        boxes = [(rows, range(length)) for rows in cut(batch, min(count, batch) if dim == "batch" else 1)]
    return [Slice(index, len(boxes), rows, positions) for index, (rows, positions) in enumerate(boxes)]


def _cut_sequence(length: int, count: int) -> list[range]:
    """Cuts a long sequence between tiles. Half a tile that is left over goes to the last slice."""
    if length % (_TILE // 2) or length < 4 * _TILE * count:
        return cut(length, count)
    starts = [part.start * _TILE for part in cut(length // _TILE, count)]
    return [range(start, stop) for start, stop in pairwise([*starts, length])]
