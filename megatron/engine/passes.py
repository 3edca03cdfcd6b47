"""Takes micro-batches through this rank's stages, forward and back, and totals what they measure."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import domino
from megatron.batch import Batch
from megatron.model.context import Context, Shared
from megatron.model.gpt import GPT
from megatron.model.parts import Parts
from megatron.parallel.initial import seed_from
from megatron.parallel.pipeline import Task, run_pipeline
from megatron.parallel.store import Store, WeightPrefetch
from megatron.spec.schedule import Split


@dataclass(frozen=True)
class MicroBatch:
    """A batch and what else differs from one to the next. Evaluation has no `scale` and no `seed`."""

    batch: Batch
    scale: Tensor | None = None  # the gradient that its mean loss is seeded with
    seed: Tensor | None = None  # of hidden dropout
    counters: tuple[int, ...] | None = None  # what `seed` and any other random numbers are made from
    final: bool = False  # the step's last, whose backward sends the gradients off

    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.batch.tensors(), self.scale, self.seed) if each is not None]

    def blank(self) -> "MicroBatch":
        """Room for the tensors of any micro-batch like this one."""
        tokens, labels, mask, positions, scale, seed = map(torch.zeros_like, self.tensors())
        return MicroBatch(Batch(tokens, labels, mask, positions, None, self.batch.own_positions), scale, seed)


def for_training(parts: Parts, batches: Sequence[Batch], iteration: int, loss_scale: float) -> list[MicroBatch]:
    dp, device, found = parts.mesh.dp, parts.mesh.device, []
    scale = torch.full((), loss_scale / (len(batches) * dp.size), dtype=torch.float64, device=device)
    for index, batch in enumerate(batches):
        counters = parts.config.run.seed, iteration, index * dp.size + dp.rank
        seed = torch.full((), seed_from(counters), dtype=torch.int64, device=device)
        found.append(MicroBatch(batch, scale, seed, counters, final=index == len(batches) - 1))
    return found


class Totals:
    """Sums that one all-reduce over all ranks completes. Of ranks that compute the same number, one adds it."""

    def __init__(self, model: GPT, device: torch.device) -> None:
        sizes = [each.size for each in model.auxiliary.values()]
        self.all = torch.zeros(3 + sum(sizes), dtype=torch.float64, device=device)
        self.loss, self.tokens, self.squared_norm = self.all[:3].unbind()
        self.auxiliary = dict(zip(model.auxiliary, self.all[3:].split(sizes)))


@dataclass
class _Open:
    """A forward pass that waits for its backward."""

    received: Tensor | None
    outputs: list[Tensor]
    prefetch: WeightPrefetch


class Passes:
    """Runs once. It trains if its micro-batches have a `scale`."""

    def __init__(
        self,
        parts: Parts,
        model: GPT,
        store: Store,
        micro_batches: Sequence[MicroBatch],
        split: Split,
        totals: Totals,
    ) -> None:
        self._parts, self._model, self._store, self._mesh = parts, model, store, parts.mesh
        self._micro_batches, self._split, self._totals = micro_batches, split, totals
        self._training = micro_batches[0].scale is not None
        self._last_stage = self._mesh.pp.size * self._mesh.layout.chunks - 1
        self._open: dict[tuple[int, int], _Open] = {}

    def run(self) -> Totals:
        with torch.set_grad_enabled(self._training):
            run_pipeline(self._mesh, len(self._micro_batches), self._work, self._buffer, training=self._training)
        return self._totals

    def contexts(self, shared: Shared) -> list[Context]:
        rows, length = shared.batch.tokens.shape
        return [Context(self._parts, shared, each) for each in domino.split(rows, length, *self._split)]

    def _buffer(self, microbatch: int) -> Tensor:
        """Room for all slices' residual streams, one under another."""
        shapes = [context.residual.shape for context in self.contexts(Shared(self._micro_batches[microbatch].batch))]
        rows = sum(shape[0] for shape in shapes)
        return torch.empty(rows, shapes[0][1], dtype=self._parts.stream_dtype, device=self._mesh.device)

    def _work(self, task: Task, received: Tensor | None) -> Tensor | None:
        return self._backward(task, received) if task.backward else self._forward(task, received)

    def _forward(self, task: Task, received: Tensor | None) -> Tensor | None:
        micro_batch, training = self._micro_batches[task.microbatch], self._training
        batch, last = micro_batch.batch, task.stage == self._last_stage
        shared = Shared(batch, micro_batch.seed, micro_batch.counters)
        for name, auxiliary in self._model.auxiliary.items():
            scale, layers = micro_batch.scale, self._model.layers[task.stage]
            if scale is not None and (opened := auxiliary.open(layers, batch, scale)):
                shared.auxiliary[name] = opened
        contexts = self.contexts(shared)
        if received is None:
            xs = [context.tokens_of(batch.tokens) for context in contexts]
        else:
            xs = list(received.requires_grad_(training).split([context.residual.shape[0] for context in contexts]))

        prefetch = WeightPrefetch(self._store, self._model.stages[task.stage], final=micro_batch.final, turns_back=last)
        outputs = self._model(task.stage, xs, contexts, prefetch)
        for name, opened in shared.auxiliary.items():
            opened.close(self._totals.auxiliary[name] if self._mesh.tp.rank == 0 else None)
        if last:
            outputs = [self._count_loss(torch.stack(outputs).sum(), batch, micro_batch.scale)]
        if training:
            self._open[task.microbatch, task.stage] = _Open(received, outputs, prefetch)
        return None if last else torch.cat([x.detach() for x in outputs])

    def _backward(self, task: Task, received: Tensor | None) -> Tensor | None:
        opened = self._open.pop((task.microbatch, task.stage))
        opened.prefetch.turn_back()
        grads = None if received is None else received.split([len(x) for x in opened.outputs])
        torch.autograd.backward(opened.outputs, grads)
        opened.prefetch.finish()
        self._mesh.link.turn(None)
        return None if opened.received is None else opened.received.grad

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
        per_token = self._parts.config.optimizer.calculate_per_token_loss
        return loss_sum * (scale / (batch.tokens.numel() if per_token else tokens.clamp(min=1))).to(loss_sum.dtype)
