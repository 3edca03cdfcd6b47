"""Decides whether a job's passes are replayed as CUDA graphs, collectives included, and checks the graphs.

Slices multiply the host's launches, and on a fast GPU the host cannot keep up. A replay is one launch.
megatron/engine/captures.py makes the graphs.

No step is replayed before each kind of round has matched an eager pass on every rank. Any failure ends in eager passes
on all of them.
"""

import gc
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from domino.graph_memory import Moved
from domino.graphs import Recorder
from domino.group import backend_of
from megatron.batch import Batch
from megatron.engine.captures import Captures, weights_changed
from megatron.engine.documents import DocumentPadding
from megatron.engine.passes import MicroBatch, Passes, Totals, for_training
from megatron.errors import summary
from megatron.model.builder import ModelBuilder
from megatron.model.gpt import GPT
from megatron.parallel.store import Store
from megatron.planner.memory import beside_graphs, memory
from megatron.planner.rank import RankPlan
from megatron.spec.graphs import EXPERTS_READ_DEVICE, obstacle
from megatron.spec.program import representative
from megatron.spec.schedule import Split

Variant = Callable[[], AbstractContextManager[Split]]
"""Sets up one way to run the passes, such as with the link muted, and gives its split."""

NO_GPU = "they need a GPU"
ATTEMPTS = 3  # at capturing, while the pools of open micro-batches still grow
SLACK = 2**28  # bytes for the allocator's rounding, and small tensors that the plan leaves out
SAMPLED = 2**14  # entries of each bucket's gradient that are compared
# By the bytes of a matmul's operands. Kernels that sum with atomics do not repeat exactly, and each rounding that
# follows amplifies that. A replay on stale inputs is off by more than 1.
GRADIENT_LIMITS = {8: 1e-9, 4: 1e-3, 2: 0.1, 1: 0.5}
LOSS_LIMIT = 1e-4


def recorder_for(builder: ModelBuilder) -> Recorder | str:
    """Returns the graph recorder, or the reason why this job has none."""
    if builder.mesh.device.type != "cuda":
        return NO_GPU
    if builder.mesh.world.size > 1 and backend_of() == "gloo":
        return "gloo's collectives cannot be captured"
    return Recorder(builder.mesh.link, builder.mesh.device)


class Graphs:
    """A job's CUDA graphs. All ranks call each method together."""

    def __init__(self, builder: ModelBuilder, model: GPT, store: Store) -> None:
        self._builder, self._model, self._store, self._mesh = builder, model, store, builder.mesh
        self._captures: dict[Hashable, Captures] = {}  # by the way in which the passes run
        self._counts: set[int] = set()  # of the micro-batches of the steps for which they were made
        self._paused = False
        self._eager_ways: set[Hashable] = set()  # the variants that have failed
        self.verdict: str | None = None  # the line that was printed last
        self.failure: str | None = None

        asked, recorder = builder.config.compute.cuda_graphs, recorder_for(builder)
        reason = recorder if isinstance(recorder, str) else obstacle(builder.config)
        if not reason and builder.config.moe.num_experts and builder.kernels.experts_read_device:
            reason = EXPERTS_READ_DEVICE
        expected = asked == "on" or (asked == "auto" and recorder != NO_GPU)
        self._obstacle = reason if expected else None
        self._recorder = recorder if expected and not reason and not isinstance(recorder, str) else None
        if self._recorder is not None:
            self._mesh.recorders.add(self._recorder)
        self._documents = DocumentPadding(self._mesh, builder.model.num_attention_heads)
        self._limits = builder.dispatch_limits
        self._limits.watching = self._recorder is not None and self._mesh.ep.size > 1

    @property
    def replays(self) -> bool:
        return self._recorder is not None and self.failure is None and not self._documents.too_costly

    def ready(self, batches: Sequence[Batch], split: Split) -> bool:
        """Returns whether `replay` can take these batches. It may capture first, which overwrites the gradients."""
        if self._limits.unsettled:
            return False
        self.prepare(batches, [lambda: nullcontext(split)])
        return self._holds(batches, split)

    def replay(self, micro_batches: Sequence[MicroBatch], split: Split) -> Totals:
        if self._limits.watching:
            self._limits.begin_replays()
        totals = self._captures[self._way(micro_batches[0].batch, split)].replay(micro_batches)
        if self._limits.watching and not self._mesh.link.muted:  # a muted link's results mean nothing anyway
            totals.overflows.add_(self._limits.overflows)
        return totals

    def overflowed(self) -> None:
        """The replays' experts got more tokens than their buffers hold. The next passes are eager."""
        self.release()
        self._limits.overflowed()

    def end_step(self) -> None:
        if self._limits.watching and self._limits.end_step():
            self.release()
            self._eager_ways.clear()  # with smaller buffers, graphs that were too large may fit

    def prepare(self, batches: Sequence[Batch], variants: Sequence[Variant]) -> bool:
        """Captures these variants, in place of all others. Returns False if they did not succeed together."""
        if self._obstacle:
            self._say(f"CUDA graphs: off, since {self._obstacle}.")
        if self._recorder is None or self._paused:
            return True
        self._documents.update(batches)
        if self._documents.too_costly:
            self.release()
            self._say("CUDA graphs: off for now, since padding for so many and such long documents would cost more.")
            return False
        batches = [self._documents.applied(batch) for batch in batches]
        ways, held = [], []
        for variant in variants:
            with variant() as split:
                ways.append(self._way(batches[0], split))
                held.append(self._holds(batches, split))
        if all(held):
            return True
        self.release()  # an eager variant needs the memory too
        if any(way in self._eager_ways for way in ways):
            return False
        failure = self._capture_and_check(batches, variants)
        if failure is None:
            self.failure = None
            self._say("CUDA graphs: each micro-batch is replayed. A replay agrees with an eager pass on every rank.")
            return True
        self.release()
        if len(variants) == 1:  # else each still gets its own try: together they may only have run out of memory
            self._eager_ways.add(ways[0])
            self.failure = failure
            self._say(f"warning: CUDA graphs: off, since {failure}. --cuda-graphs off saves the attempt.")
        return False

    def release(self) -> None:
        if self._recorder is not None:
            self._recorder.release()
        self._captures.clear()
        self._counts.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Makes the passes eager, for whatever must watch them from Python."""
        self.release()
        paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = paused

    def _way(self, batch: Batch, split: Split) -> Hashable:
        mesh = self._mesh
        groups = tuple(id(group.process_group) for group in (mesh.tp, mesh.cp, mesh.ep))
        sizes = batch.tokens.shape, self._documents.limits
        return sizes, split, self._builder.schedule, mesh.link.muted, mesh.compression, groups

    def _holds(self, batches: Sequence[Batch], split: Split) -> bool:
        """Pipeline ranks differ in which graphs two counts share, so there only a count that was captured will do."""
        captures = self._captures.get(self._way(batches[0], split))
        known = self._mesh.pp.size == 1 or len(batches) in self._counts
        return captures is not None and known and captures.holds(len(batches))

    def _capture_and_check(self, batches: Sequence[Batch], variants: Sequence[Variant]) -> str | None:
        """Returns the first rank's reason against the graphs, or None."""
        assert self._recorder is not None
        scale = 2.0**10 if self._builder.dtype == torch.float16 else 1.0  # the job's own may be one that overflows
        samples, expected = [], []
        # Every eager pass comes before the first capture, since the two could not share their memory.
        with self._recorder.on_stream():
            for variant in variants:
                with variant() as split:
                    few = batches[: representative(self._builder.schedule, len(batches))]
                    if self._limits.watching and len(variants) > 1:  # an overflow in a trial would release all of them
                        few = batches
                    # They are laid out as the graphs' inputs are, so that these passes compile the same kernels.
                    copies = [batch.map(partial(torch.clone, memory_format=torch.contiguous_format)) for batch in few]
                    samples.append(micro_batches := for_training(self._builder, copies, 1, scale))
                    passes = Passes(
                        self._builder, self._model, self._store, split, Totals(self._model, self._mesh.device)
                    )
                    weights_changed(self._builder, self._store)
                    expected.append(self._outcome(partial(passes.run, micro_batches)))
                    self._captures[self._way(few[0], split)] = Captures(
                        self._builder, self._model, self._store, self._recorder, split, micro_batches[0], passes.draws
                    )
        self._counts = {len(batches), *map(len, samples)}
        if failure := self._capture(batches[0], variants, [[len(batches), len(each)] for each in samples]):
            return failure
        differences = []
        for variant, micro_batches, eager in zip(variants, samples, expected):
            with variant() as split:
                found = self._outcome(partial(self.replay, micro_batches, split))
                differences.append(self._difference(found, eager, any(self._mesh.compression)))
        return self._mesh.any_failure(next(filter(None, differences), None))

    def _capture(self, batch: Batch, variants: Sequence[Variant], counts: Sequence[Sequence[int]]) -> str | None:
        """Captures each variant for its counts of micro-batches. Returns the first rank's failure, or None."""
        recorder, link, agree = self._recorder, self._mesh.link, self._mesh.any_failure
        assert recorder is not None
        ranks = RankPlan.all_of(self._builder.config, self._mesh.layout, [self._mesh.pp.rank])

        def for_all(action: Callable[[Captures, int], None], *, muted: bool = False) -> None:
            for variant, own in zip(variants, counts):
                with variant() as split:
                    captures, before = self._captures[self._way(batch, split)], link.muted
                    link.muted |= muted
                    try:
                        for count in dict.fromkeys(own):
                            action(captures, count)
                    finally:
                        link.muted = before

        def capture() -> None:
            if self._mesh.pp.size == 1:  # in a pipeline, the slots' pools hold most activations
                recorder.start_pool_with(int(memory(ranks[0]).activations))
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    for_all(Captures.reserve)
                    return for_all(Captures.capture)
                except Moved:
                    if attempt == ATTEMPTS:
                        raise
                self._abandon()
                recorder.release(keep_survivors=True)

        sites = self._builder.random_sites
        drawn = f"your code draws random numbers in {min(sites)}, which a replay could not seed" if sites else None
        if failure := agree(drawn):
            return failure
        if self._limits.watching:
            self._limits.fit()
        with self._limits.padded(), _collected_only_on_demand():
            with recorder.on_stream():
                # Padding takes memory, and only on a muted link can one rank run out of it without the others hanging.
                if self._limits.watching and (
                    failure := agree(self._try(lambda: for_all(Captures.rehearse, muted=True)))
                ):
                    return failure
                if self._limits.watching or self._mesh.pp.size > 1:
                    for_all(Captures.rehearse)
            with recorder.on_stream():
                failure = self._try(capture)
        if failure is None and recorder.free_bytes() < max(map(beside_graphs, ranks)) + SLACK:
            failure = "they would leave too little memory for evaluation and the update"
        return agree(failure)

    def _try(self, work: Callable[[], None]) -> str | None:
        unfinished = self._mesh.link.unfinished
        try:
            work()
        except Exception as error:  # whatever CUDA, NCCL or a library objects to
            self._abandon()
            self._mesh.link.unfinished = unfinished
            return f"the capture failed ({summary(error)})"
        finally:
            # The host thinks that they were gathered and quantised, but nothing has run.
            weights_changed(self._builder, self._store)
        return None

    def _abandon(self) -> None:
        self._mesh.link.deferred.tasks.clear()
        self._store.abandon()
        self._builder.kernels.pass_ended()

    def _outcome(self, run: Callable[[], Totals]) -> list[Tensor]:
        """Returns the loss, and of each bucket's gradient the norm and a sample: a whole copy might not fit."""
        self._store.zero_grads()
        found = [run().loss.clone()]
        self._store.finish_buckets()
        for grads in (bucket.grad_shard for bucket in self._store.buckets):
            norm = torch.linalg.vector_norm(grads, dtype=self._builder.wide_dtype)
            found += [norm, grads[:: len(grads) // SAMPLED | 1].to(norm.dtype, copy=True)]
        return [each.double().cpu() for each in found]

    def _difference(self, found: list[Tensor], expected: list[Tensor], rounded: bool) -> str | None:
        width = 1 if self._builder.config.compute.fp8_format else self._builder.dtype.itemsize
        width = min(width, 2) if rounded else width  # a code's step is about as fine as bf16's
        for index, pair in enumerate(zip(found, expected)):
            replayed, eager = (each.nan_to_num(0, 0, 0) for each in pair)  # a step that overflows does so in both
            error, size = float((replayed - eager).norm()), float(eager.norm())
            if error > size * (GRADIENT_LIMITS[width] if index else LOSS_LIMIT):
                share = error / size if size else math.inf
                return f"a replay's {'gradient' if index else 'loss'} differs from an eager pass's by {share:.1e} of it"
        return None

    def _say(self, line: str) -> None:
        if line != self.verdict and self._mesh.rank == 0:
            print(line, file=sys.stderr, flush=True)
        self.verdict = line


@contextmanager
def _collected_only_on_demand() -> Iterator[None]:
    """Makes the moments at which cycles free their tensors repeatable, and a collection quick."""
    enabled = gc.isenabled()
    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        gc.unfreeze()
        if enabled:
            gc.enable()
