"""Where a tensor's pieces lie, in a form that does not grow with the number of ranks.

ZeRO gives evenly spaced ranks equal blocks of rows, one under another. So a *run* describes any number of such
pieces, and a *cut* is a few runs. Most tensors of a model are cut like many others, and share one cut.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from megatron.checkpoint.checks import is_count, require
from megatron.checkpoint.pieces import Shape


class Run(NamedTuple):
    start: Shape  # of the first piece
    size: Shape  # of each
    rank: int  # whose file holds the first
    pieces: int = 1
    step: int = 0  # from one piece's rank to the next one's

    def over(self, first: int, stop: int) -> Iterator[tuple[Shape, int]]:
        """The start and the rank of each piece that has some of these rows."""
        top, rows = self.start[0], self.size[0]
        for number in range(max(0, (first - top) // rows), min(self.pieces, -((top - stop) // rows))):
            yield (top + number * rows, *self.start[1:]), self.rank + number * self.step

    def extended(self, below: "Run") -> "Run | None":
        """Returns both runs as one, if `below` goes on where this one ends."""
        step = below.rank - (self.rank + (self.pieces - 1) * self.step)
        follows = below.start == (self.start[0] + self.pieces * self.size[0], *self.start[1:])
        even = step >= 0 and all(run.pieces == 1 or run.step == step for run in (self, below))
        if follows and even and below.size == self.size:
            return self._replace(pieces=self.pieces + below.pieces, step=step)
        return None


class Cut(NamedTuple):
    shape: Shape
    dtype: str
    runs: tuple[Run, ...]

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"runs": [run._asdict() for run in self.runs]}

    @classmethod
    def from_json(cls, record: dict[str, Any], most_values: int) -> "Cut":
        """Raises ValueError unless the runs lie in the tensor and are as large as it."""
        shape = tuple(record["shape"])
        runs = tuple(Run(**run | {"start": tuple(run["start"]), "size": tuple(run["size"])}) for run in record["runs"])
        require(all(map(is_count, shape)) and math.prod(filter(None, shape)) <= most_values, "a tensor's shape", shape)
        for run in runs:
            require(all(map(is_count, (*run.start, *run.size, *run[2:]))) and run.size[0] > 0, "a run", run)
            extent = (run.pieces * run.size[0], *run.size[1:])
            require(all(a + n <= whole for a, n, whole in zip(run.start, extent, shape, strict=True)), "a run", run)
        covered = sum(run.pieces * math.prod(run.size) for run in runs)
        require(covered == math.prod(shape), f"the number of values in a tensor of shape {shape}", covered)
        return cls(shape, record["dtype"], runs)


Cuts = dict[tuple[str, str], Cut]  # by kind and name


def merged(parts: Iterable[tuple[tuple[str, str], Cut]]) -> Cuts:
    """Each tensor's parts as one cut. Equal cuts are worked out once, and are one object, which is pickled once."""
    found: dict[tuple[str, str], list[Cut]] = {}
    for key, cut in parts:
        found.setdefault(key, []).append(cut)
    joined = {cuts: _joined(cuts) for cuts in set(map(tuple, found.values()))}
    return {key: joined[tuple(cuts)] for key, cuts in found.items()}


def _joined(cuts: tuple[Cut, ...]) -> Cut:
    runs: list[Run] = []
    for run in sorted((run for cut in cuts for run in cut.runs), key=lambda run: (run.start[1:], run.start[0])):
        if runs and (longer := runs[-1].extended(run)):
            runs[-1] = longer
        else:
            runs.append(run)
    return cuts[0]._replace(runs=tuple(runs))
