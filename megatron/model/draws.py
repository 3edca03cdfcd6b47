"""The generators of attention dropout, arranged so that a CUDA graph's replay draws the eager pass's masks.

A generator cannot be seeded inside a graph. Each replay instead starts every generator where the host has left it,
at two launches a generator, and the graph's kernels draw from it one after another. So on a GPU a slice has one
generator for all of a stage's layers, and its masks do not depend on what other slices or micro-batches do in between.

Recompute runs the layers again in another order. Each such call gets a generator of its own, which starts at the
offset that the first run had reached. A capture cannot read offsets, so it takes them from an eager pass.
"""

from typing import NamedTuple

import torch

from megatron.parallel.initial import seed_from

Counters = tuple[int, ...]  # the job's seed, the iteration and the micro-batch


class Place(NamedTuple):
    """What tells apart the masks of one micro-batch."""

    site: str
    slice: int
    cp_rank: int
    tp_rank: int


class _Start(NamedTuple):
    seeded_at: Place
    offset: int


class Draws:
    """Serves one micro-batch in one stage.

    After an eager pass it knows every call. It, or a `copy` for each open micro-batch, can then serve a capture of
    the same passes: register its `generators` with the graphs, and call `seed` before the forward pass is replayed.
    """

    def __init__(self) -> None:
        self.generators: list[torch.Generator] = []
        self._starts: list[_Start] = []  # of each generator
        self._calls: dict[tuple[Place, int], int] = {}  # by place and visit, the number of the generator
        self._first_visits: dict[Place, _Start] = {}
        self._of_slices: dict[int, int] = {}

    def generator(
        self, place: Place, visit: int, counters: Counters | None, device: torch.device, *, chained: bool
    ) -> torch.Generator:
        """Returns the generator for a call. Every visit of one place draws the same masks.

        If `chained`, the first visit draws on from where the slice's last layer stopped. A capture has no `counters`.
        """
        if (place, visit) not in self._calls:
            assert counters is not None, "an eager pass has made the same calls before a capture"
            if chained and place not in self._first_visits and place.slice in self._of_slices:
                number = self._of_slices[place.slice]
                offset = self.generators[number].get_offset()
                self._first_visits[place] = _Start(self._starts[number].seeded_at, offset)
            else:
                number, start = len(self.generators), self._first_visits.setdefault(place, _Start(place, 0))
                self.generators.append(_seeded(torch.Generator(device), start, counters))
                self._starts.append(start)
                self._of_slices.setdefault(place.slice, number)
            self._calls[place, visit] = number
        return self.generators[self._calls[place, visit]]

    def copy(self) -> "Draws":
        """Returns one for the same calls, with generators of its own."""
        other = Draws()
        other.generators = [torch.Generator(each.device) for each in self.generators]
        other._starts, other._calls = self._starts, self._calls
        return other

    def seed(self, counters: Counters) -> None:
        """Sets the generators for the next replay of the forward pass, and of its backward. It launches nothing."""
        for generator, start in zip(self.generators, self._starts):
            _seeded(generator, start, counters)


def _seeded(generator: torch.Generator, start: _Start, counters: Counters) -> torch.Generator:
    generator.manual_seed(seed_from(counters, *start.seeded_at))
    if start.offset:
        generator.set_offset(start.offset)
    return generator
