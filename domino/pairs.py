"""Runs one micro-batch's forward under another's backward, so that each hides the other's collectives.

Forward is the same generator that slices use. Autograd runs backward, and wherever that would wait for a collective,
forward and the deferred weight gradients may go first. The link's model clock chooses among the three, from the order
of launches alone, so that all ranks agree:

- A pass goes on when its collective has arrived by that clock. If both passes can, they alternate.
- Between two matmuls, a pass steps aside only for one that has nothing to compute before its next launch.
- Weight gradients fill the time in which neither can.
- The passes keep in step through the layers, so that backward frees memory as forward fills it.

Both passes start and end with a collective. So pairs may form a chain, with no pause between them: weight gradients
stay for the next pair's gaps, and the next forward starts under the end of this backward.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from domino.link import Booking, Link, Place
from domino.scheduler import Step

T = TypeVar("T")
U = TypeVar("U")
BACKLOG = 3  # weight gradients that may wait for a gap. Each keeps an input and an output's gradient alive.


class Layers(NamedTuple):
    """The names of the units by which the two passes keep in step."""

    forward: Collection[str]
    backward: Collection[str]
    lag: int = 0  # units by which forward stays further behind, so that backward has freed more


def run_pairs(
    forwards: Sequence[Step[T]], backwards: Sequence[Callable[[], U]], link: Link, layers: Layers
) -> tuple[list[T], list[U]]:
    """Runs each forward under the backward at its place, and returns the results of both.

    A pair's forward ends before the next pair's backward starts. What the backwards defer may be left at the end.
    """
    partner, results = Partner(forwards, link, layers), []
    link.clock = max(link.clock, link.booked.arrival)
    # Autograd orders nodes by numbers that each thread counts for itself, so all of a forward must run on one thread.
    with torch.autograd.set_multithreading_enabled(False):
        link.partner = partner
        try:
            partner.take_turn()
            for backward in backwards:
                results.append(backward())
                partner.end_pair()
        except BaseException:
            for forward in forwards:
                forward.close()
            raise
        finally:
            link.partner = None
    return partner.results, results


class Partner(Generic[T]):
    """The forward passes of a chain of pairs, as the backward passes see them."""

    def __init__(self, steps: Sequence[Step[T]], link: Link, layers: Layers) -> None:
        self._steps, self._link, self._layers = steps, link, layers
        self._pace = len(layers.forward) / max(len(layers.backward), 1)
        self.results: list[T] = []
        self.running = False
        self._ended = 0  # pairs
        self._place: Place = (None, "")
        self._units: dict[int | None, str] = {}
        self._entered: dict[bool, set[tuple[int, str]]] = {True: set(), False: set()}  # by forward, and by backward
        self._awaited: Booking | None = None  # by forward, unless it has only paused

    @property
    def index(self) -> int:
        """The place of the pair whose pass is running."""
        return len(self.results) if self.running else self._ended

    def note(self, unit: str) -> None:
        """The pass that runs has reached this unit."""
        if unit in (self._layers.forward if self.running else self._layers.backward):
            self._entered[self.running].add((self.index, unit))

    def offer_turn(self, awaited: Booking | None = None) -> None:
        """Returns when backward should go on. It waits for the `awaited` collective, or else only pauses."""
        deferred, forward_ran = self._link.deferred, False
        while not self.running:
            lead = len(self._entered[True]) + self._layers.lag - self._pace * len(self._entered[False])
            more = len(self.results) < len(self._steps)
            forward = self._forward_arrival if more and lead <= 0 else math.inf
            backward = math.inf if more and lead < -1 else (awaited or Booking()).arrival
            now = self._advance_clock(min(forward, backward))
            if forward_ran:
                forwards_turn = self._awaited is None and not (awaited and awaited.relaunches)
            else:
                forwards_turn = awaited is not None or bool(self._awaited and self._awaited.relaunches)
            if deferred.backlog > BACKLOG:
                deferred.run_next()
            elif forward <= now and (forwards_turn or backward > now):
                self.take_turn()
                forward_ran = True
            elif backward <= now:
                return
            else:
                deferred.run_next()

    def end_pair(self) -> None:
        """A backward has ended. Returns when its forward has too."""
        while len(self.results) <= self._ended:
            if self._forward_arrival <= self._advance_clock(self._forward_arrival):
                self.take_turn()
            else:
                self._link.deferred.run_next()
        # Backward shows no sign of a layer that has no linear layer or collective. Later forwards must not wait for it.
        self._entered[False].update((self._ended, unit) for unit in self._layers.backward)
        self._ended += 1

    def take_turn(self) -> None:
        link = self._link
        place, backward, booked = link.place, link.backward, link.booked
        self._units, link.units, self.running = link.units, self._units, True
        link.move(self._place, backward=False, changed=True)
        try:
            with torch.enable_grad():
                next(self._steps[len(self.results)])
        except StopIteration as stop:
            self.results.append(stop.value)
            link.units.clear()
        finally:
            self._awaited = None if link.booked is booked else link.booked
            self._place, self._units, link.units, self.running = link.place, link.units, self._units, False
            link.move(place, backward=backward, changed=True)

    @property
    def _forward_arrival(self) -> float:
        return (self._awaited or Booking()).arrival

    def _advance_clock(self, arrival: float) -> float:
        """Waits on the model clock for this arrival, or until deferred work can run, and returns the time."""
        link, tasks = self._link, self._link.deferred.tasks
        link.clock = max(link.clock, min(arrival, tasks[0].arrival if tasks else math.inf))
        return link.clock
