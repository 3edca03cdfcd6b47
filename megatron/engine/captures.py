"""The CUDA graphs of one way to run a job's passes: one for each different round of the step's program.

What differs between micro-batches is copied into tensors that each slot keeps, and gradients and totals stay where
they are. Transfers between pipeline stages, and the sums that trail a task, are launched between the replays.

Rounds are captured one by one, and not as they follow each other in a step. So before a round that takes over an open
micro-batch, that micro-batch's earlier tasks are captured once more, in graphs that are never replayed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from torch import Tensor

from domino import private
from domino.graph_memory import Owner
from domino.graphs import Recorder
from megatron.engine.passes import MicroBatch, Passes, Totals
from megatron.model.builder import ModelBuilder
from megatron.model.draws import Draws
from megatron.model.gpt import GPT
from megatron.parallel.pipeline import Streams
from megatron.parallel.store import Store
from megatron.spec.program import Round, Task, kind_of, neighbour, producers, rounds_of
from megatron.spec.schedule import Split

Around = Callable[[Hashable, Callable[[], Owner]], AbstractContextManager]


def weights_changed(builder: ModelBuilder, store: Store) -> None:
    """Has the next pass gather and quantise the weights again, as the first pass after an update does."""
    store.master_changed(copied=True)
    builder.kernels.weights_changed()


class Captures:
    def __init__(
        self,
        builder: ModelBuilder,
        model: GPT,
        store: Store,
        recorder: Recorder,
        split: Split,
        example: MicroBatch,
        draws: Mapping[tuple[int, bool], Draws],
    ) -> None:
        """`draws` are those of eager passes with this split."""
        self._builder, self._store, self._recorder, self._mesh = builder, store, recorder, builder.mesh
        self._schedule, self._example, self._eager_draws = builder.schedule, example, draws
        self.totals = Totals(model, builder.mesh.device)
        self._passes = Passes(builder, model, store, split, self.totals)
        self._inputs: dict[int, MicroBatch] = {}  # by slot
        self._draws: dict[tuple[int, int, bool], Draws] = {}
        self._streams: dict[Hashable, Tensor] = {}
        self._names: dict[int, list[tuple[Hashable, int]]] = {}  # by the count of micro-batches
        # Every step looks its graphs up by name, and a bare object is far quicker to hash than a round.
        self._name_of: defaultdict[tuple[Round, bool], Hashable] = defaultdict(object)
        self._refreshes = bool(builder.config.compute.fp8_format) or any(each.stage for each in store.every_bucket)
        self._sums = any(bucket.shards.size * bucket.replicas.size > 1 for bucket in store.buckets)

    def holds(self, count: int) -> bool:
        """Returns whether a step of so many micro-batches has all its graphs."""
        return all(name in self._recorder for name, _ in self._named(count))

    def replay(self, micro_batches: Sequence[MicroBatch]) -> Totals:
        names = iter(self._named(len(micro_batches)))

        def perform(current: Round, filled: Mapping[int, MicroBatch], received: Streams) -> Streams:
            for task in current.tasks:
                if task.kind == "forward":
                    source = filled[task.slot]
                    private.foreach_copy_(self._inputs[task.slot].tensors(), source.tensors())
                    assert source.counters is not None
                    self._draws_of(task).seed(source.counters)
                if task.name in received:
                    self._arriving(task).copy_(received.pop(task.name))
            self._recorder.replay(*next(names))
            # The next replay may overwrite a result while it is still being sent.
            return {task.name: self._leaving(task).clone() for task in current.tasks if self._has_neighbour(task, 1)}

        self.totals.all.zero_()
        return self._passes.run(micro_batches, perform)

    def rehearse(self, count: int) -> None:
        """Runs each kind of round eagerly, as a capture will. It sends nothing to other pipeline stages."""
        kinds = [kind_of(self._plain(each)) for each in self._rounds(count)]
        for current, _ in self._in_order(count, kinds, set()):
            self._make_inputs(current)
            self._perform(current, self._recorder.survivors.rehearsing)

    def reserve(self, count: int) -> None:
        """Takes the memory in which micro-batches wait between their graphs."""
        open_tasks = (task for each in self._rounds(count) for task in each.left_open)
        self._recorder.survivors.reserve({self._owner(task) for task in open_tasks})

    def capture(self, count: int) -> None:
        """Captures the graphs that a step of so many micro-batches lacks."""
        named = self._named(count)
        held = {name for name, _ in named if name in self._recorder}
        for current, index in self._in_order(count, [name for name, _ in named], held):
            self._make_inputs(current)
            name, stands_for = (None, 0) if index is None else named[index]
            generators = {each: None for task in current.tasks for each in self._draws_of(task).generators}
            work = partial(self._perform, current, self._recorder.survivors.placing)
            self._recorder.capture(name, work, timed=stands_for > 0, generators=list(generators))

    def _in_order(
        self, count: int, names: Sequence[Hashable], done: set[Hashable]
    ) -> Iterator[tuple[Round, int | None]]:
        """Yields the first round of each name with its place, and with no place those that must run before it."""
        rounds = self._rounds(count)
        weights_changed(self._builder, self._store)
        for index, (current, name) in enumerate(zip(rounds, names)):
            # Later rounds must find the weights gathered and quantised, so a round that does that always runs.
            if name not in done or any(task.first for task in self._plain(current).tasks):
                try:
                    yield from ((earlier, None) for earlier in producers(rounds, index))
                    yield current, None if name in done else index
                finally:
                    self._passes.close_slots()
                done.add(name)

    def _perform(self, current: Round, around: Around) -> None:
        """Runs a round from and into the tensors that stay where they are, and finishes all that it starts."""
        inputs = {task.slot: replace(self._inputs[task.slot], draws=self._draws_of(task)) for task in current.tasks}
        received = {task.name: self._arriving(task) for task in current.tasks if self._has_neighbour(task, -1)}
        kind = self, kind_of(self._plain(current))
        watching = around(kind, lambda: self._owner(self._passes.running)) if current.left_open else nullcontext()
        with self._mesh.compressing(True), watching:
            results = self._passes.perform(current, inputs, received)
            while results:
                self._leaving(name := next(iter(results))).copy_(results.pop(name))
            self._store.finish_buckets()

    def _owner(self, task: Task) -> Owner:
        # A pair frees forward's tensors at other moments, so there backward's could not reuse their memory repeatably.
        pool = task.slot, task.kind if self._schedule.paired else "any"
        return Owner(pool, (self, task.kind, task.stage))

    def _rounds(self, count: int) -> list[Round]:
        return rounds_of(self._schedule, self._mesh.pp.rank, count)

    def _plain(self, current: Round) -> Round:
        """Drops from a round's tasks what changes no launch in this job."""
        return current.changed(
            task._replace(
                microbatch=0,
                first=task.first and self._refreshes,
                final=task.final and self._sums and task.kind != "forward",
                trailing=task.trailing if self._sums else 0,
            )
            for task in current.tasks
        )

    def _named(self, count: int) -> list[tuple[Hashable, int]]:
        """Returns each round's graph, and for how many rounds its waits count. Of each kind, the last is timed."""
        if count not in self._names:
            rounds = [self._plain(each) for each in self._rounds(count)]
            kinds = [kind_of(each) for each in rounds]
            lasts = {kind: index for index, kind in enumerate(kinds)} if self._mesh.world.size > 1 else {}
            totals = Counter(kinds)
            weights = [totals[kind] if lasts.get(kind) == index else 0 for index, kind in enumerate(kinds)]
            self._names[count] = [(self._name_of[each, weight > 0], weight) for each, weight in zip(rounds, weights)]
        return self._names[count]

    def _make_inputs(self, current: Round) -> None:
        """Allocates, outside any graph, what a round reads and writes."""
        for task in current.tasks:
            if task.slot not in self._inputs:
                self._inputs[task.slot] = self._example.copy()
            self._draws_of(task)
            self._builder.offloading.reserve(task)
            for direction, stream in ((-1, self._arriving), (1, self._leaving)):
                if self._has_neighbour(task, direction):
                    stream(task)

    def _draws_of(self, task: Task) -> Draws:
        if (key := (task.slot, task.stage, task.sliced)) not in self._draws:
            self._draws[key] = self._eager_draws[task.stage, task.sliced].copy()
        return self._draws[key]

    def _has_neighbour(self, task: Task, direction: int) -> bool:
        return neighbour(task, direction, len(self._schedule.units)) is not None

    def _arriving(self, task: Task) -> Tensor:
        """A later task may still read it, unless this one is the micro-batch's last."""
        lasting = task.kind == "forward" or task.postponed
        return self._stream(("arriving", task.kind, task.slot if lasting else None))

    def _leaving(self, task: Task) -> Tensor:
        return self._stream(("leaving", task.kind))

    def _stream(self, key: Hashable) -> Tensor:
        if key not in self._streams:
            self._streams[key] = self._passes.new_stream(self._example.batch).zero_()
        return self._streams[key]
