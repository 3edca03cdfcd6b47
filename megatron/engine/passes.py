"""Performs a program's tasks: takes micro-batches through this rank's stages, and totals what they measure."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

import domino
from domino import Step
from domino.offload import Offload
from domino.pairs import Layers, run_pairs
from domino.scheduler import finish
from megatron.batch import Batch
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context, Shared
from megatron.model.draws import Draws
from megatron.model.gpt import GPT
from megatron.parallel.initial import seed_from
from megatron.parallel.pipeline import Streams, follow
from megatron.parallel.store import Store, WeightPrefetch
from megatron.spec.program import Pair, Round, Schedule, Sum, Task, program_of
from megatron.spec.schedule import Split


@dataclass(frozen=True)
class MicroBatch:
    """A batch and what else differs from one to the next. Evaluation has no `scale` and no `seed`."""

    batch: Batch
    scale: Tensor | None = None  # the gradient that its mean loss is seeded with
    seed: Tensor | None = None  # of hidden dropout
    counters: tuple[int, ...] | None = None  # what `seed` and any other random numbers are made from
    draws: Draws | None = None  # a CUDA graph's generators of attention dropout, in place of `counters`

    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.batch.tensors(), self.scale, self.seed) if each is not None]

    def copy(self) -> "MicroBatch":
        """Returns one with contiguous tensors of its own, and no counters."""
        assert self.scale is not None and self.seed is not None
        batch = self.batch.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        return MicroBatch(batch, self.scale.clone(), self.seed.clone())


def for_training(
    builder: ModelBuilder, batches: Sequence[Batch], iteration: int, loss_scale: float
) -> list[MicroBatch]:
    dp, device, found = builder.mesh.dp, builder.mesh.device, []
    scale = torch.full((), loss_scale / (len(batches) * dp.size), dtype=torch.float64, device=device)
    for index, batch in enumerate(batches):
        counters = builder.config.run.seed, iteration, index * dp.size + dp.rank
        seed = torch.full((), seed_from(counters), dtype=torch.int64, device=device)
        found.append(MicroBatch(batch, scale, seed, counters))
    return found


class Totals:
    """Sums that one all-reduce over all ranks completes. Of ranks that compute the same number, one adds it."""

    def __init__(self, model: GPT, device: torch.device) -> None:
        sizes = [each.size for each in model.auxiliary.values()]
        self.all = torch.zeros(4 + sum(sizes), dtype=torch.float64, device=device)
        self.loss, self.tokens, self.squared_norm, self.overflows = self.all[:4]  # the last, of the experts' buffers
        self.others = self.all[4:]
        self.auxiliary = dict(zip(model.auxiliary, self.others.split(sizes)))


@dataclass
class _Open:
    """What a slot holds between a micro-batch's tasks."""

    prefetch: WeightPrefetch
    received: Tensor | None
    outputs: list[Tensor]
    postponed: list[Any] = field(default_factory=list)
    offload: Offload | None = None


Perform = Callable[[Round, Mapping[int, MicroBatch], Streams], Streams]
"""Takes a round, the micro-batch of each slot that it fills, and what other stages have sent for it."""


class Passes:
    """A micro-batch is trained on if it has a `scale`."""

    def __init__(self, builder: ModelBuilder, model: GPT, store: Store, split: Split, totals: Totals) -> None:
        self._builder, self._model, self._store, self._mesh = builder, model, store, builder.mesh
        self._split, self._totals, self._schedule = split, totals, builder.schedule
        self._open: dict[int, _Open] = {}
        self._running: Task | list[Pair] | None = None
        self.draws: dict[tuple[int, bool], Draws] = {}  # the latest forward's, by stage and by whether it was sliced

    def run(self, micro_batches: Sequence[MicroBatch], perform: Perform | None = None) -> Totals:
        """Follows the whole program. `perform` stands in for the method of that name."""
        training, mesh, performer = micro_batches[0].scale is not None, self._mesh, perform or self.perform

        def in_slots(current: Round, received: Streams) -> Streams:
            forwards = (task for task in current.tasks if task.kind == "forward")
            return performer(current, {task.slot: micro_batches[task.microbatch] for task in forwards}, received)

        program = program_of(self._schedule, mesh.pp.rank, len(micro_batches), training)
        with torch.set_grad_enabled(training), mesh.compressing(training):
            follow(program, mesh, in_slots, self._start_sum, partial(self.new_stream, micro_batches[0].batch))
        return self._totals

    def perform(self, current: Round, micro_batches: Mapping[int, MicroBatch], received: Streams) -> Streams:
        """Runs a round's tasks, and returns what other stages need of them."""
        results: dict[Task, Tensor | None] = {}
        for item in _with_chains(current, self._schedule):
            self._running = item
            if isinstance(item, list):
                results |= self._pairs(item, micro_batches, received)
            elif item.kind == "forward":
                step = self._forward(item, micro_batches[item.slot], received.pop(item.name, None))
                results[item.name] = finish(step)
            elif item.kind == "backward":
                results[item.name] = self._backward(item, received.pop(item.name, None))
            else:
                self._mesh.link.deferred.run(self._open.pop(item.slot).postponed)
            self._mesh.link.turn(None)
            self._builder.kernels.pass_ended()
        return {name: result for name, result in results.items() if result is not None}

    @property
    def running(self) -> Task:
        """The task that computes at this moment."""
        item, partner = self._running, self._mesh.link.partner
        assert item is not None
        if not isinstance(item, list):
            return item
        if partner is None:
            return item[-1].backward
        return item[partner.index].forward if partner.running else item[partner.index].backward

    def close_slots(self) -> None:
        """Forgets the open micro-batches."""
        self._open.clear()

    def new_stream(self, batch: Batch) -> Tensor:
        """Returns room for all slices' residual streams, one under another."""
        shapes = [context.residual.shape for context in self._contexts(Shared(batch), sliced=True)]
        rows = sum(shape[0] for shape in shapes)
        return torch.empty(rows, shapes[0][1], dtype=self._builder.stream_dtype, device=self._mesh.device)

    def _contexts(self, shared: Shared, sliced: bool) -> list[Context]:
        rows, length = shared.batch.tokens.shape
        slices = domino.split(rows, length, *self._split) if sliced else domino.split(rows, length, "none")
        return [Context(self._builder, shared, each) for each in slices]

    def _start_sum(self, action: Sum) -> None:
        for unit in reversed(action.units):
            self._store.reduce(self._model.stages[action.stage][unit], final=True)

    def _pairs(
        self, pairs: list[Pair], micro_batches: Mapping[int, MicroBatch], received: Streams
    ) -> dict[Task, Tensor | None]:
        forwards, backwards = zip(*pairs)
        outputs, grads = run_pairs(
            [self._forward(task, micro_batches[task.slot], received.pop(task.name, None)) for task in forwards],
            [partial(self._backward, task, received.pop(task.name, None)) for task in backwards],
            self._mesh.link,
            Layers(
                self._model.layer_names(forwards[0].stage),
                self._model.layer_names(backwards[0].stage),
                lag=1 if self._builder.config.parallel.ep_overlap_early_attn_memory_release else 0,
            ),
        )
        return {task.name: result for task, result in zip(forwards + backwards, outputs + grads)}

    def _forward(self, task: Task, micro_batch: MicroBatch, received: Tensor | None) -> Step[Tensor | None]:
        batch, scale, last = micro_batch.batch, micro_batch.scale, task.stage == len(self._schedule.units) - 1
        shared = Shared(batch, micro_batch.seed, micro_batch.counters, micro_batch.draws or Draws())
        self.draws[task.stage, task.sliced] = shared.draws
        for name, auxiliary in self._model.auxiliary.items():
            layers = self._model.layers[task.stage]
            if scale is not None and (opened := auxiliary.open(layers, batch, scale)):
                shared.auxiliary[name] = opened
        contexts = self._contexts(shared, task.sliced)
        if received is None:
            xs = [context.tokens_of(batch.tokens) for context in contexts]
        else:
            received = received.detach().requires_grad_(scale is not None)
            xs = list(received.split([context.residual.shape[0] for context in contexts]))

        prefetch = WeightPrefetch(self._store, self._model.stages[task.stage], task, self._schedule)
        if scale is not None:
            shared.offload = self._builder.offloading.open(task, len(contexts))
        with shared.offload or nullcontext():
            outputs = yield from self._model(task.stage, xs, contexts, prefetch)
        if shared.offload:
            self._builder.offloading.note(task, shared.offload)
        for name, opened in shared.auxiliary.items():
            opened.close(self._totals.auxiliary[name] if self._mesh.tp.rank == 0 else None)
        if last:
            outputs = [self._count_loss(torch.stack(outputs).sum(), batch, scale)]
        if scale is not None:
            self._open[task.slot] = _Open(prefetch, received, outputs, offload=shared.offload)
        return None if last else torch.cat([x.detach() for x in outputs])

    def _backward(self, task: Task, received: Tensor | None) -> Tensor | None:
        opened = self._open.pop(task.slot)
        opened.prefetch.turn_back(task)
        grads = None if received is None else received.split([len(x) for x in opened.outputs])
        with self._mesh.link.deferred.postponing(self._model.stages[task.stage][: task.postponed]) as postponed:
            with opened.offload or nullcontext():
                torch.autograd.backward(opened.outputs, grads)
            opened.prefetch.finish()
            if not (self._schedule.chains_pairs and self._mesh.link.partner):  # a chain's last backward has no partner
                self._mesh.link.deferred.run_all()
        if task.postponed:
            self._open[task.slot] = _Open(opened.prefetch, None, [], postponed)
        if opened.received is None:
            return None
        grad, opened.received.grad = opened.received.grad, None
        return grad

    def _count_loss(self, loss_sum: Tensor, batch: Batch, scale: Tensor | None) -> Tensor:
        """Adds to the totals, and returns the number whose gradient is this micro-batch's share of the step's."""
        tokens = batch.loss_mask.sum(dtype=loss_sum.dtype)
        if self._mesh.tp.rank == 0:
            self._totals.loss.add_(loss_sum.detach())
            if self._mesh.cp.rank == 0:
                self._totals.tokens.add_(tokens)
        if scale is None:
            return loss_sum
        # The global count of a per-token loss is known only at the step's end, which corrects for it.
        per_token = self._builder.config.optimizer.calculate_per_token_loss
        return loss_sum * (scale / (batch.tokens.numel() if per_token else tokens.clamp(min=1))).to(loss_sum.dtype)


def _with_chains(current: Round, schedule: Schedule) -> Iterator[Task | list[Pair]]:
    """Yields a round's items, with the pairs that run as one chain in a list."""
    for paired, items in groupby(current.items, lambda item: isinstance(item, Pair)):
        if paired and schedule.chains_pairs:
            yield [item for item in items if isinstance(item, Pair)]
        else:
            yield from ([item] if isinstance(item, Pair) else item for item in items)
