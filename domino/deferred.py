"""Work that can wait, such as weight gradients. It runs before later waits, so that it overlaps their collectives."""

from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(slots=True)
class _Task:
    work: Callable[[], object]
    place: Any
    patience: int
    arrival: float  # of what it waits for, on the link's model clock
    holds_tensors: bool


class Deferred:
    def __init__(self, link: Any) -> None:
        """`link` is told which slice each task belongs to."""
        self.enabled = False  # if it is, the owner calls `run_all` after backward
        self.tasks: deque[_Task] = deque()
        self._link = link
        self._postponing: Container[str] = ()
        self._postponed: list[_Task] = []

    @contextmanager
    def postponing(self, units: Container[str]) -> Iterator[list[Any]]:
        """Collects the work that these units defer, in place of running it. `run` takes the collection later."""
        self._postponing, self._postponed = units, []
        try:
            yield self._postponed
        finally:
            self._postponing, self._postponed = (), []

    def run(self, postponed: list[Any]) -> None:
        self.tasks.extend(postponed)
        postponed.clear()  # each task's tensors go as it ends
        self.run_all()

    def add(
        self,
        work: Callable[[], object],
        *,
        patience: int = 0,
        unit: str | None = None,
        arrival: float = 0,
        holds_tensors: bool = False,
    ) -> None:
        """Runs `work` before a later wait, after everything deferred earlier. It lets `patience` waits pass first.

        Only work that names its `unit` can be postponed.
        """
        task = _Task(work, self._link.place, patience, arrival, holds_tensors)
        if unit is not None and unit in self._postponing:
            self._postponed.append(task)
        elif self.enabled:
            self.tasks.append(task)
        else:
            work()

    @property
    def backlog(self) -> int:
        return sum(task.holds_tensors for task in self.tasks)

    def run_due(self) -> None:
        """Runs the tasks whose patience is used up, except in a pair, which chooses for itself.

        It never asks what has arrived, so every rank launches in the same order.
        """
        if self.tasks and self._link.partner is None:
            due = next((index for index, task in enumerate(self.tasks) if task.patience > 0), len(self.tasks))
            self.run_next(due)
            for task in self.tasks:
                task.patience -= 1

    def run_next(self, count: int = 1) -> None:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.run_next(count)
        link = self._link
        place, backward = link.place, link.backward
        for _ in range(count):
            task = self.tasks.popleft()
            link.move(task.place)
            task.work()
        link.move(place, backward=backward)

    def run_all(self) -> None:
        while self.tasks:
            if self._link.partner is not None:
                self._link.partner.offer_turn()
            self.run_next(min(len(self.tasks), 1))
