"""Runs one micro-batch's forward under another's backward, so that each hides the other's collectives.

Forward is the same generator that slices use. Autograd runs backward, and wherever that would wait for a collective,
forward and the deferred weight gradients may go first. The link's model clock chooses among the three, from the order
of launches alone, so that all ranks agree:

- A pass goes on when its collective has arrived by that clock. If both passes can, they alternate.
- Between two matmuls, a pass steps aside only for one that has nothing to compute before its next launch.
- Weight gradients fill the time in which neither can.
- The passes keep in step through the model, so that backward frees memory as forward fills it.
"""

import math
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from domino.link import Booking, Link, Place
from domino.scheduler import Step

T = TypeVar("T")
U = TypeVar("U")
BACKLOG = 3  # weight gradients that may wait for a gap. Each keeps an input and an output's gradient alive.


def pair(forward: Step[T], backward: Callable[[], U], link: Link, pace: float = 1) -> tuple[T, U]:
    """Runs both to their ends, and returns their results. `pace` is forward's number of units over backward's."""
    partner = Partner(forward, link, pace)
    link.clock, link.booked = 0, Booking()
    # Autograd orders nodes by numbers that each thread counts for itself, so all of a forward must run on one thread.
    with torch.autograd.set_multithreading_enabled(False):
        link.partner = partner
        try:
            partner.take_turn()
            result = backward()
            while not partner.results:
                partner.take_turn()
        except BaseException:
            forward.close()
            raise
        finally:
            link.partner = None
    return partner.results[0], result


class Partner(Generic[T]):
    """The forward pass of a pair, as the backward pass sees it."""

    def __init__(self, step: Step[T], link: Link, pace: float) -> None:
        self._step, self._link, self._pace = step, link, pace
        self.results: list[T] = []
        self.running = False
        self._place: Place = (None, "")
        self._units: dict[int | None, str] = {}
        self._entered: dict[bool, set[str]] = {True: set(), False: set()}  # units: of forward, and of backward
        self._awaited: Booking | None = None  # by forward, unless it has only paused

    def note(self, unit: str) -> None:
        """The pass that runs has reached this unit."""
        if unit:
            self._entered[self.running].add(unit)

    def offer_turn(self, awaited: Booking | None = None) -> None:
        """Returns when backward should go on. It waits for the `awaited` collective, or else only pauses."""
        link, deferred, forward_ran = self._link, self._link.deferred, False
        while not self.running:
            lead = len(self._entered[True]) - self._pace * len(self._entered[False])
            forward = math.inf if self.results or lead > 0 else (self._awaited or Booking()).arrival
            backward = math.inf if lead < -1 and not self.results else (awaited or Booking()).arrival
            filler = deferred.tasks[0].arrival if deferred.tasks else math.inf
            now = link.clock = max(link.clock, min(forward, backward, filler))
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

    def take_turn(self) -> None:
        link = self._link
        place, backward, booked = link.place, link.backward, link.booked
        self._units, link.units, self.running = link.units, self._units, True
        link.resume(self._place, backward=False, changed=True)
        try:
            with torch.enable_grad():
                next(self._step)
        except StopIteration as stop:
            self.results.append(stop.value)
        finally:
            self._awaited = None if link.booked is booked else link.booked
            self._place, self._units, link.units, self.running = link.place, link.units, self._units, False
            link.resume(place, backward=backward, changed=True)
