"""What all groups of one rank share: the record of launches, where each slice is, and the time spent waiting."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from domino.deferred import Deferred

if TYPE_CHECKING:
    from domino.pairs import Partner

Event = Literal["launch", "wait", "done", "turn"]
Place = tuple[int | None, str]  # a slice, and the part of the model that it is in
# How long a collective takes on the model clock, in matmuls: an all-reduce or all-to-all, and a gather or scatter.
WHOLE, HALF = 2, 1


class Booking(NamedTuple):
    """A layer's collective on the model clock."""

    arrival: float = 0
    relaunches: bool = False  # no matmul lies between its wait and the next launch, as after a scatter


class Launch(NamedTuple):
    """One collective, send, receive, or copy between the device and its host."""

    number: int  # copies count down from -1
    kind: str  # all_reduce, all_gather, reduce_scatter, all_to_all, send, receive, to_host or to_device
    group: str
    ranks: tuple[int, ...]
    bytes: int  # of the whole tensor: the result of a gather, the input of anything else
    slice: int | None  # whose turn it was; None outside the scheduler
    unit: str  # the part of the model that the slice was in
    backward: bool
    paired_forward: bool = False  # it belongs to the forward pass of a pair


@dataclass
class Tape:
    """What a CUDA graph does on a link at each replay."""

    timed: bool
    launches: int = 0
    waits: list[tuple[torch.cuda.Event, torch.cuda.Event]] = field(default_factory=list)


class Link:
    """Observers are called as `observer(event, launch)`.

    "launch" comes before an operation starts, and "wait" and "done" around the wait for it. "turn" has no launch:
    it says that `link.slice` computes from now on, in `link.unit`, in the pass that `link.backward` tells.
    """

    def __init__(self) -> None:
        self.deferred = Deferred(self)
        self.muted = False  # communication off: results have the right shapes and meaningless values
        self.timed = False
        self.observers: list[Callable[[Event, Launch | None], None]] = []
        self.launched = 0
        self._copies = 0
        self.unfinished = 0
        self.waiting: Launch | None = None
        self.place: Place = (None, "")
        self.backward = False
        self.held: list[tuple[Callable[[], None], Place, bool]] = []  # launches that `hold` has put off
        self._held_by_pair: bool | None = None  # while one of them starts, whether a pair's forward held it
        self.units: dict[int | None, str] = {}  # where each slice is in forward
        self.partner: Partner[Any] | None = None  # while a pair runs
        # Work for backward to do right after it launches the transpose of the next collective that ends.
        self.meanwhile: Callable[[], None] | None = None
        # A model clock, which counts in matmuls and is the same on all ranks of a group. Pairs take turns by it.
        self.clock = 0.0
        self.booked = Booking()  # the latest
        self._host_seconds = 0.0
        self._stream_waits: list[tuple[torch.cuda.Event, torch.cuda.Event, int]] = []
        self._tape: Tape | None = None

    @property
    def slice(self) -> int | None:
        return self.place[0]

    @property
    def unit(self) -> str:
        return self.place[1]

    @property
    def paired_forward(self) -> bool:
        """Says whether the forward pass of a pair computes now.

        It may also run weight gradients that backward deferred.
        """
        if self._held_by_pair is not None:
            return self._held_by_pair
        return self.partner is not None and self.partner.running and not self.backward

    def book(self, duration: float, relaunches: bool = False) -> Booking:
        """Queues a layer's collective on the model clock."""
        self.booked = Booking(max(self.booked.arrival, self.clock) + duration, relaunches)
        return self.booked

    def turn(self, index: int | None) -> None:
        """Notes that this slice's forward goes on where it yielded."""
        self.move((index, self.units.get(index, "")), backward=False)

    def enter(self, unit: str) -> None:
        """Names the part of the model that the current slice has reached."""
        index = self.place[0]
        self.units[index] = unit
        self.resume((index, unit), backward=False)

    def resume(self, place: Place, *, backward: bool = True) -> None:
        """The running pass has come to `place`: in backward, to an autograd node that was made there."""
        if self.partner is not None:
            self.partner.note(place[1])
        self.move(place, backward=backward)

    def move(self, place: Place, *, backward: bool = True, changed: bool = False) -> None:
        """What follows belongs to `place`, though no pass has advanced. `changed`: it is another micro-batch's."""
        if changed or place != self.place or backward != self.backward:
            self.place, self.backward = place, backward
            if self.observers:
                self._tell("turn", None)

    def record(self, kind: str, group: str, ranks: tuple[int, ...], size: int) -> Launch:
        if self.held:
            self.launch_held()
        launch = Launch(self.launched, kind, group, ranks, size, *self.place, self.backward, self.paired_forward)
        self.launched += 1
        self.unfinished += 1
        if self.observers:
            self._tell("launch", launch)
        return launch

    def record_copy(self, kind: str, size: int) -> Launch:
        """Ranks may differ in their copies, so a copy takes no place in the order of launches."""
        self._copies += 1
        self.unfinished += 1
        launch = Launch(-self._copies, kind, "host", (), size, *self.place, self.backward, self.paired_forward)
        if self.observers:
            self._tell("launch", launch)
        return launch

    def hold(self, start: Callable[[], None]) -> None:
        """Puts off a launch of a forward pass until the next launch, so that it keeps its place in the order."""
        self.held.append((start, self.place, self.paired_forward))

    def launch_held(self) -> None:
        """Each is recorded as made where it was held."""
        held, self.held, place, backward = self.held, [], self.place, self.backward
        for start, held_at, by_pair in held:
            self._held_by_pair = by_pair
            self.move(held_at, backward=False)
            start()
        self._held_by_pair = None
        self.move(place, backward=backward)

    def wait(self, launch: Launch, work: Any, on_stream: bool) -> None:
        """Waits for `work`. NCCL stalls the stream and not the host, so there the stall is timed with events."""
        self.waiting = launch
        if self.observers:
            self._tell("wait", launch)
        if work is not None:
            tape = self._tape
            if self.timed and on_stream and (tape is None or tape.timed):
                # In a graph, only an external event is recorded at a replay.
                before, after = (torch.cuda.Event(enable_timing=True, external=tape is not None) for _ in range(2))
                before.record()
                work.wait()
                after.record()
                if tape is None:
                    self._stream_waits.append((before, after, 1))
                else:
                    tape.waits.append((before, after))
            else:
                start = time.perf_counter()
                work.wait()
                self._host_seconds += time.perf_counter() - start
        self.waiting = None
        self.unfinished -= 1
        if self.observers:
            self._tell("done", launch)

    @contextmanager
    def taping(self, timed: bool) -> Iterator[Tape]:
        """Surrounds a capture. Nothing is sent then, so it leaves no trace on the link, even if it fails."""
        before = self.launched, self.unfinished, self._host_seconds
        tape = self._tape = Tape(timed)
        try:
            yield tape
            assert self.unfinished == before[1] and not self.deferred.tasks, "a graph must finish all that it starts"
        finally:
            tape.launches, self._tape, self.waiting = self.launched - before[0], None, None
            self.launched, self.unfinished, self._host_seconds = before
            self.deferred.tasks.clear()
            self.held.clear()

    def replayed(self, tape: Tape, stands_for: int) -> None:
        self.launched += tape.launches
        self._stream_waits += [(before, after, stands_for) for before, after in tape.waits]

    def take_exposed_seconds(self) -> float:
        """Time spent waiting since the last call. On a GPU, call it after the stream has been synchronised."""
        seconds = self._host_seconds + sum(a.elapsed_time(b) * times for a, b, times in self._stream_waits) / 1000
        self.forget_exposed()
        return seconds

    def forget_exposed(self) -> None:
        self._host_seconds = 0.0
        self._stream_waits.clear()

    def _tell(self, event: Event, launch: Launch | None) -> None:
        for observer in self.observers:
            observer(event, launch)
