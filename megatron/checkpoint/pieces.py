"""Stored tensors as sets of rectangles, and the one function that loads them.

Every format comes down to the same thing: a logical tensor is tiled by *pieces*, and each piece is a view of a
*blob*, the unit that is read from disk. Formats that fuse, stack or transpose weights are undone by cutting and
joining these descriptions, which touches no data. `fill` then intersects the pieces with the rectangles that a rank
holds, and reads each blob that it needs once. So any format loads into any layout.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from megatron.errors import UserError
from megatron.parallel.shards import Shard

Shape = tuple[int, ...]
Blob = Callable[[], Tensor]
READERS = 4  # threads, each of which holds one blob


class Damaged(UserError):
    """A checkpoint's file is missing or is not what was written."""


@dataclass(frozen=True)
class Piece:
    start: Shape
    size: Shape
    blob: Blob
    view: Callable[[Tensor], Tensor] = lambda blob: blob
    read_into: Callable[[Tensor], object] | None = None  # reads the whole piece into a contiguous host tensor

    def then(self, start: Shape, size: Shape, step: Callable[[Tensor], Tensor]) -> "Piece":
        return Piece(start, size, self.blob, lambda blob: step(self.view(blob)))


@dataclass(frozen=True)
class ByRows:
    """Pieces that are listed on demand, since a rank needs few of them."""

    over: Callable[[int, int], Iterator[Piece]]  # those with some of the rows from the first to before the second
    rows: int

    def __iter__(self) -> Iterator[Piece]:
        return self.over(0, self.rows)


@dataclass(frozen=True)
class Stored:
    """A tensor on disk. Its pieces do not overlap."""

    shape: Shape
    dtype: torch.dtype
    pieces: Sequence[Piece] | ByRows

    @classmethod
    def whole(cls, shape: Shape, dtype: torch.dtype, blob: Blob) -> "Stored":
        return cls(shape, dtype, [Piece((0,) * len(shape), shape, blob)])

    @classmethod
    def zeros(cls, shape: Shape, dtype: torch.dtype) -> "Stored":
        return cls.whole(shape, dtype, lambda: torch.zeros((), dtype=dtype).expand(shape))

    def checked(self, name: str, most_bytes: int) -> "Stored":
        """Checks a description that comes from a file. `most_bytes` is the size of the files that hold its values."""
        boxes = [((0,) * len(self.shape), self.shape), *((piece.start, piece.size) for piece in self.pieces)]
        inside = all(
            type(first) is type(count) is int and 0 <= first <= first + count <= whole
            for start, size in boxes
            for first, count, whole in zip(start, size, self.shape, strict=True)
        )
        if not inside or math.prod(max(count, 1) for count in self.shape) * self.dtype.itemsize > most_bytes:
            raise ValueError(f"the shape or the pieces of {name} do not fit its files")
        return self

    def near(self, first: int, count: int) -> Iterable[Piece]:
        """Returns at least the pieces that have some of these rows."""
        return self.pieces.over(first, first + count) if isinstance(self.pieces, ByRows) else self.pieces

    def rows(self, first: int, count: int) -> "Stored":
        def cut(piece: Piece, low: int, high: int) -> Piece:
            inside = slice(low - piece.start[0], high - piece.start[0])
            return piece.then((low - first, *piece.start[1:]), (high - low, *piece.size[1:]), lambda t: t[inside])

        near = self.near(first, count)
        spans = ((p, max(first, p.start[0]), min(first + count, p.start[0] + p.size[0])) for p in near)
        return Stored((count, *self.shape[1:]), self.dtype, [cut(p, low, high) for p, low, high in spans if low < high])

    def unstack(self) -> list["Stored"]:
        """One tensor for each entry of the leading dim."""

        def entry(piece: Piece, offset: int) -> Piece:
            return piece.then(piece.start[1:], piece.size[1:], lambda t: t[offset])

        entries: list[list[Piece]] = [[] for _ in range(self.shape[0])]
        for piece in self.pieces:
            for offset in range(piece.size[0]):
                entries[piece.start[0] + offset].append(entry(piece, offset))
        return [Stored(self.shape[1:], self.dtype, pieces) for pieces in entries]

    def transposed(self) -> "Stored":
        """A matrix's transpose. A vector stays as it is."""
        return Stored(self.shape[::-1], self.dtype, [p.then(p.start[::-1], p.size[::-1], torch.t) for p in self.pieces])

    def read(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype)
        fill([(self, Shard("a tensor", self.shape, (0,) * len(self.shape), out))])
        return out


def join(parts: Sequence[Stored], dim: int = 0) -> Stored:
    pieces, offset = [], 0
    for part in parts:
        pieces += [replace(p, start=_with(p.start, dim, p.start[dim] + offset)) for p in part.pieces]
        offset += part.shape[dim]
    return Stored(_with(parts[0].shape, dim, offset), parts[0].dtype, pieces)


def row_blocks(shape: Shape, dtype: torch.dtype, most_bytes: int) -> list[tuple[Shape, Shape]]:
    """The start and size of each block of whole rows. It has at most `most_bytes`, or one row."""
    (rows, *rest), origin = shape, (0,) * (len(shape) - 1)
    step = max(1, most_bytes // max(1, math.prod(rest) * dtype.itemsize))
    return [((first, *origin), (min(step, rows - first), *rest)) for first in range(0, rows, step)]


def fill(wanted: Iterable[tuple[Stored, Shard]]) -> None:
    """Copies into each shard its rectangle of the stored tensor, converting type and device."""
    copies: dict[Blob, list[tuple[Piece, tuple[slice, ...], Callable[[Tensor], None]]]] = defaultdict(list)
    reads: list[Callable[[], object]] = []
    for stored, shard in wanted:
        covered = 0
        for piece in stored.near(shard.start[0], len(shard.tensor)) if shard.start else stored.pieces:
            low = [max(a, b) for a, b in zip(piece.start, shard.start)]
            high = [min(a + n, b + m) for a, n, b, m in zip(piece.start, piece.size, shard.start, shard.tensor.shape)]
            if all(a < b for a, b in zip(low, high)):
                place = _box(low, high, shard.start)
                target = shard.tensor.detach()[place]
                as_stored = target.shape == piece.size and target.dtype == stored.dtype and shard.remainder is None
                if piece.read_into and as_stored and target.is_cpu and target.is_contiguous():
                    reads.append(partial(piece.read_into, target))  # no fresh pages, and no copy
                else:
                    copies[piece.blob].append((piece, _box(low, high, piece.start), partial(shard.write, box=place)))
                covered += target.numel()
        if covered != shard.tensor.numel():
            raise Damaged(f"The stored pieces of {shard.name} do not tile it.")

    def copy(blob: Blob) -> None:
        values = blob()
        for piece, box, write in copies[blob]:
            write(piece.view(values)[box])

    jobs: list[Callable[[], object]] = [*reads, *(partial(copy, blob) for blob in copies)]
    if len(jobs) == 1:  # starting a thread takes longer than reading a small tensor
        jobs[0]()
        return
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(operator.call, jobs))


def _box(low: Sequence[int], high: Sequence[int], origin: Shape) -> tuple[slice, ...]:
    return tuple(slice(a - o, b - o) for a, b, o in zip(low, high, origin))


def _with(shape: Shape, dim: int, value: int) -> Shape:
    return (*shape[:dim], value, *shape[dim + 1 :])
