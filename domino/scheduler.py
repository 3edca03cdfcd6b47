"""Takes turns between slices.

A layer is written once, as a generator that yields while one of its collectives is in flight. `run` then gives the
turn to the next slice, whose compute hides that collective. One slice is the ordinary serial schedule.

Backward needs no scheduler. Autograd runs a device's nodes in the reverse of the order that made them, so it
mirrors the interleaving that `run` chose.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

from domino.link import Link

T = TypeVar("T")
U = TypeVar("U")

Step = Generator[None, None, T]
"""Work that may yield its turn, and that returns a T. Call it with `yield from`."""


def run(steps: Sequence[Step[T]], link: Link | None = None, *, stagger: bool = False) -> list[T]:
    """Runs one step per slice, in turn, and returns their results.

    With `stagger`, each slice stays one turn behind the one before. Where little compute lies between two
    collectives, that sets one slice's light stretch against another's heavy one.
    """
    rounds = together(steps, link, stagger=stagger)
    try:
        while True:
            before = link and link.booked
            next(rounds)
            if link is not None and link.partner is not None:  # this is a rerun, in the backward pass of a pair
                link.partner.offer_turn(None if link.booked is before else link.booked)
    except StopIteration as stop:
        return stop.value
    finally:
        if link is not None:
            link.turn(None)


def finish(step: Step[T]) -> T:
    """Runs a step to its end, with nothing between its turns."""
    return run([step])[0]


def together(steps: Sequence[Step[T]], link: Link | None = None, *, stagger: bool = False) -> Step[list[T]]:
    """Gives each step a turn, and yields after each round. Within a slice, it keeps several collectives in flight."""
    results: dict[int, T] = {}
    started = 1 if stagger else len(steps)
    while True:
        for index, step in enumerate(steps[:started]):
            if index not in results:
                if link is not None:
                    link.turn(index)
                try:
                    next(step)
                except StopIteration as stop:
                    results[index] = stop.value
        if len(results) == len(steps):
            return [results[index] for index in range(len(steps))]
        started += 1
        yield


def in_turns(step: Step[T], around: Callable[[], AbstractContextManager[None]]) -> Step[T]:
    """Runs each of the step's turns inside `around()`. Other slices and passes share the thread in between."""
    try:
        while True:
            with around():
                next(step)
            yield
    except StopIteration as stop:
        return stop.value
    finally:
        step.close()


class Meeting(Generic[T, U]):
    """A decision that needs something from every slice. All slices yield equally often, which keeps their order."""

    def __init__(self, count: int, decide: Callable[[list[T]], Sequence[U]]) -> None:
        self._count, self._decide = count, decide
        self._brought: list[T] = []
        self._decided: Sequence[U] = ()

    def join(self, value: T) -> Step[U]:
        index = len(self._brought)
        self._brought.append(value)
        if len(self._brought) == self._count:
            self._decided = self._decide(self._brought)
        for _ in range(self._count):  # in that many rounds the last slice arrives, even when staggered
            yield
        return self._decided[index]
