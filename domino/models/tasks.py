"""Runs ordinary code as a slice's step: each slice has a greenlet, which gives up its turn where a step would yield.

Greenlets share their thread, so a slice takes its `Modes` along when it pauses. What it cannot take is refused.

Random numbers are seeded again at every cut layer, alike on all ranks where they hold the same activation, and
differently where each holds its own part. The count of seedings is kept in the seed itself, so that
`torch.utils.checkpoint`, which restores the generators, repeats them.
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet

from domino.link import Link
from domino.modes import Modes
from domino.private import thread_modes
from domino.scheduler import Step, run

T = TypeVar("T")

_HOST = torch.default_generator
_APART = 2**32  # above this bit a seed holds the count of seedings, and below it a hash, which is all that a CPU uses


def _fixed_state(device: torch.device) -> tuple[Any, ...]:
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return thread_modes(), torch.is_inference_mode_enabled(), stream


class Task(greenlet):
    """One slice's run."""

    def __init__(self, work: Callable[[], Any], device: torch.device) -> None:
        super().__init__(work)
        self.gr_context = contextvars.copy_context()
        self.device = device
        self._outside, self._fixed = Modes.now(), _fixed_state(device)

    def pause(self) -> None:
        if _fixed_state(self.device) != self._fixed:
            raise ValueError(
                "slices cannot take turns inside reentrant or selective checkpointing, an autograd function, or an "
                "inference mode, dispatch mode, default device or stream that the model's forward enters. Checkpoint "
                "with use_reentrant=False and no context_fn, and enter the others around the call of the model"
            )
        assert self.parent is not None
        inside = Modes.now()
        if inside == self._outside:
            self.parent.switch()
            return
        self._outside.set()
        try:
            self.parent.switch()
        finally:
            inside.set()

    def step(self, seed: int) -> Step[Any]:
        _seed(self.device, seed, None)
        result = self.switch()
        while not self.dead:
            yield
            result = self.switch()
        return result


def current() -> Task | None:
    """Returns the running task, or None outside a parallel model's forward, as when backward recomputes a checkpointed
    layer.
    """
    task = getcurrent()
    return task if isinstance(task, Task) else None


def take_turns(works: Sequence[Callable[[], T]], link: Link, device: torch.device, seed: int) -> list[T]:
    """Runs one function per slice, and returns their results. All ranks pass the same `seed`."""
    tasks = [Task(work, device) for work in works]
    with _generators_kept(device):
        try:
            return run([task.step(hash((seed, index))) for index, task in enumerate(tasks)], link)
        finally:
            for task in tasks:
                if task:  # another slice raised, so this one must leave its `with` blocks
                    task.throw()


def wait(step: Step[T], device: torch.device) -> T:
    """The result of a collective. What follows it draws the same random numbers on every rank."""
    task, count = current(), _seedings()
    try:
        while True:
            next(step)
            if task is not None:
                task.pause()
    except StopIteration as stop:
        _seed(device, count + 1, None)
        return stop.value


def draw_apart(device: torch.device, rank: int) -> None:
    """Gives each rank random numbers of its own, until the next `wait`."""
    if not is_apart():
        _seed(device, _seedings() + 1, rank)


def is_apart() -> bool:
    """Says whether this slice is between a column linear and the next collective, where ranks hold different units."""
    return _HOST.initial_seed() & _APART > 0


def draw_alike(device: torch.device) -> None:
    """Gives all ranks the same random numbers, until the next cut layer ends."""
    _seed(device, _seedings() + 1, None)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the generators, and gives them their states back at the end."""
    with _generators_kept(device):
        _seed(device, seed, None)
        yield


def _seedings() -> int:
    return _HOST.initial_seed() >> 33


def _seed(device: torch.device, count: int, rank: int | None) -> None:
    count %= 2**31
    seed = count << 33 | hash((count, 0 if rank is None else rank + 1)) % 2**32
    if rank is not None:
        seed |= _APART
    _HOST.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _generators(device: torch.device) -> list[torch.Generator]:
    return [_HOST, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


@contextmanager
def _generators_kept(device: torch.device) -> Iterator[None]:
    states = [generator.get_state() for generator in _generators(device)]
    try:
        yield
    finally:
        for generator, state in zip(_generators(device), states):
            generator.set_state(state)
