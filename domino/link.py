"""What all groups of one rank share: the record of launches, the work put off to fill waits, and the clock."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

Event = Literal["launch", "wait", "done", "turn"]


@dataclass(frozen=True, slots=True)
class Launch:
    """One collective, send or receive."""

    number: int
    kind: str  # all_reduce, all_gather, reduce_scatter, all_to_all, send or receive
    group: str
    ranks: tuple[int, ...]
    bytes: int  # of the whole tensor: the result of a gather, the input of anything else
    slice: int | None  # the slice whose activations travel; None for weights, their gradients and statistics
    backward: bool


@dataclass(slots=True)
class _Chore:
    work: Callable[[], None]
    slice: int | None
    patience: int


class Link:
    """Observers are called as `observer(event, launch)`.

    "launch" comes before an operation starts, and "wait" and "done" around the wait for it. "turn" has no launch:
    it says that `link.slice` computes from now on, in the pass that `link.backward` tells.
    """

    def __init__(self, *, defer: bool = False) -> None:
        self.defer = defer  # put weight gradients off until a wait; the owner calls `flush` after backward
        self.muted = False  # communication off: results have the right shapes and meaningless values
        self.timed = False
        self.observers: list[Callable[[Event, Launch | None], None]] = []
        self.launched = 0
        self.unfinished = 0
        self.recent: deque[Launch] = deque(maxlen=32)
        self.waiting: Launch | None = None
        self.slice: int | None = None
        self.backward = False
        self._chores: deque[_Chore] = deque()
        self._host_seconds = 0.0
        self._stream_waits: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def turn(self, index: int | None, *, backward: bool = False) -> None:
        if index != self.slice or backward != self.backward:
            self.slice, self.backward = index, backward
            self._tell("turn", None)

    def record(self, kind: str, group: str, ranks: tuple[int, ...], size: int) -> Launch:
        launch = Launch(self.launched, kind, group, ranks, size, self.slice, self.backward)
        self.launched += 1
        self.unfinished += 1
        self.recent.append(launch)
        self._tell("launch", launch)
        return launch

    def wait(self, launch: Launch, work: Any, on_stream: bool) -> None:
        """Waits for `work`. NCCL stalls the stream and not the host, so there the stall is timed with events."""
        self.waiting = launch
        self._tell("wait", launch)
        if work is not None:
            if self.timed and on_stream:
                before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                before.record()
                work.wait()
                after.record()
                self._stream_waits.append((before, after))
            else:
                start = time.perf_counter()
                work.wait()
                self._host_seconds += time.perf_counter() - start
        self.waiting = None
        self.unfinished -= 1
        self._tell("done", launch)

    def take_exposed_seconds(self) -> float:
        """Time spent waiting since the last call. On a GPU, call it after the stream has been synchronised."""
        seconds = self._host_seconds + sum(a.elapsed_time(b) for a, b in self._stream_waits) / 1000
        self._host_seconds = 0.0
        self._stream_waits.clear()
        return seconds

    def put_off(self, work: Callable[[], None], *, patience: int = 0) -> None:
        """Runs `work` before a later wait, after everything put off earlier. It lets `patience` waits pass first."""
        if self.defer:
            self._chores.append(_Chore(work, self.slice, patience))
        else:
            work()

    def fill(self) -> None:
        """Runs the work that is due. It never asks what has arrived, so every rank launches in the same order."""
        chores = self._chores
        if not chores:
            return
        resume = self.slice, self.backward
        with torch.no_grad():
            while chores and chores[0].patience <= 0:
                chore = chores.popleft()
                self.turn(chore.slice, backward=True)
                chore.work()
        for chore in chores:
            chore.patience -= 1
        self.turn(resume[0], backward=resume[1])

    def flush(self) -> None:
        """Runs everything that was put off."""
        while self._chores:
            self.fill()

    def _tell(self, event: Event, launch: Launch | None) -> None:
        for observer in self.observers:
            observer(event, launch)
