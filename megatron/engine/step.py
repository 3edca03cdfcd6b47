"""One rank's model, optimizer and training step. The step reads the device once, when all its work is queued."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

import domino
from domino import private
from domino.scheduler import finish
from domino.slices import cut
from megatron.batch import Batch
from megatron.config import Config
from megatron.engine.graphs import Graphs
from megatron.engine.passes import MicroBatch, Passes, Totals, for_training
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context, Shared
from megatron.model.gpt import GPT
from megatron.model.recipe import Recipe
from megatron.optim.loss_scale import LossScale
from megatron.optim.optimizer import Optimizer, Rates
from megatron.parallel.mesh import Mesh
from megatron.parallel.shards import Shard, ShardedModule
from megatron.parallel.store import Store, WeightPrefetch
from megatron.planner.memory import schedule_of
from megatron.spec.program import Task

__all__ = ["Engine", "Recipe", "StepResult"]


@dataclass(frozen=True)
class StepResult:
    """The same on all ranks, except `exposed_comm_s`."""

    loss: float
    grad_norm: float  # before clipping
    skipped: bool  # nothing was updated: a value was not finite, or the norm was above --skip-grad-norm
    finite: bool
    loss_scale: float  # for the next step
    exposed_comm_s: float
    slices: int  # of a micro-batch that is sliced
    paired: bool
    extra: dict[str, float]  # the auxiliary losses, without their coefficients
    figures: dict[str, Any]  # what else they add to the step's record


class Engine:
    def __init__(self, config: Config, mesh: Mesh, recipe: Recipe | None = None, *, draw: bool = True) -> None:
        """Without `draw`, the weights are zeros until they are loaded."""
        recipe = recipe or Recipe()
        config = config.replace(**recipe.names)
        self.config, self.mesh = config, mesh
        self.builder = builder = ModelBuilder(config, mesh, stock_blocks=config.own_block is None)
        self.model = GPT(builder, recipe)
        grad_dtype = torch.bfloat16 if config.compute.main_grads_dtype == "bf16" else builder.wide_dtype
        self.store = Store(
            self.model.records(), mesh, grad_dtype if config.run.runs_backward else None, config.optimizer
        )
        if draw:
            self.store.draw(config.run.seed)
        self.optimizer = Optimizer(config, self.store, builder.kernels.adamw, builder.kernels.joins_spans)
        self.loss_scale = LossScale(config.optimizer, config.compute.fp16)
        self.split = builder.overlap.split
        self.graphs = Graphs(builder, self.model, self.store)
        mesh.link.deferred.enabled, mesh.link.timed = builder.overlap.communicates, True

        self._counted = [shard.tensor for shard in self.stored_gradients() if shard.primary]
        self.to_raw = torch.ones((), dtype=torch.float64, device=mesh.device)  # stored gradients to true ones

    @property
    def params_held(self) -> int:
        return sum(bucket.params_held for bucket in self.store.every_bucket)

    def pair(self, paired: bool) -> None:
        """Sets whether later steps pair their micro-batches."""
        config = self.config.replace(pair_micro_batches="on" if paired else "off")
        self.builder.schedule = schedule_of(config, self.mesh.layout, self.mesh.device.type != "cpu")

    def step(self, batches: Sequence[Batch], iteration: int, rates: Rates) -> StepResult:
        """One update from this rank's micro-batches."""
        flags = self.config.optimizer
        self.optimizer.prefetch()
        totals = self._backward(batches, iteration)
        self.model.check_parameters()
        overflowed = totals.overflows > 0
        loss, norm = totals.loss / totals.tokens.clamp(min=1), totals.squared_norm.sqrt() * self.to_raw
        skip = overflowed | ~((loss + norm).isfinite() & (norm <= (flags.skip_grad_norm or math.inf)))
        factor = self.to_raw * ((flags.clip_grad / (norm + 1e-6)).clamp(max=1) if flags.clip_grad > 0 else 1)
        factor = torch.where(skip, 1, factor)  # gradients that are not finite stay as they are, to be examined
        if self.optimizer.update(rates, factor.to(self.builder.wide_dtype), skip.to(torch.float32)):
            self.to_raw = self.to_raw / factor
        for name, each in self.model.auxiliary.items():
            each.after_update(totals.auxiliary[name], skip)
        self.builder.kernels.weights_changed()
        again, *values = torch.cat([torch.stack([overflowed, loss, norm, skip]), totals.others]).tolist()
        if again:
            self.graphs.overflowed()
            return self.step(batches, iteration, rates)
        result = self._read(values, batches)
        self.graphs.end_step()
        return result

    def backward(self, batches: Sequence[Batch], iteration: int) -> Tensor:
        """The loss, and in `gradients` all its gradients. Nothing that a later step depends on changes."""
        totals = self._backward(batches, iteration)
        if self.builder.dispatch_limits.watching and totals.overflows.item():
            self.graphs.overflowed()
            with self.graphs.paused():
                totals = self._backward(batches, iteration)
            self.builder.dispatch_limits.resume()
        return totals.loss / totals.tokens.clamp(min=1)

    def _backward(self, batches: Sequence[Batch], iteration: int) -> Totals:
        replays = self.graphs.ready(batches, self.split)
        self.mesh.link.forget_exposed()
        self.store.zero_grads()
        scale = self.loss_scale.value
        micro_batches = for_training(self.builder, batches, iteration, scale)
        totals = self.graphs.replay(micro_batches, self.split) if replays else self.run(micro_batches)
        self.store.finish_grads()
        if self._counted:
            norms = private.foreach_norm(self._counted, 2, dtype=self.builder.wide_dtype)
            totals.squared_norm.add_(torch.stack(norms).double().square().sum())
        self.mesh.world.all_reduce(totals.all).wait()
        self.to_raw = torch.full_like(totals.loss, 1 / scale)
        if self.config.optimizer.calculate_per_token_loss:
            positions = sum(batch.tokens.numel() for batch in batches) * self.mesh.dp.size
            self.to_raw *= positions / totals.tokens.clamp(min=1)
        return totals

    def run(self, micro_batches: Sequence[MicroBatch], totals: Totals | None = None) -> Totals:
        """The passes alone, eagerly."""
        totals = totals or Totals(self.model, self.mesh.device)
        return Passes(self.builder, self.model, self.store, self.split, totals).run(micro_batches)

    def _read(self, values: list[float], batches: Sequence[Batch]) -> StepResult:
        loss, norm, skip, *rest = values
        finite = math.isfinite(loss + norm)
        self.loss_scale.update(overflowed=not finite)
        self.optimizer.steps += not skip

        extra: dict[str, float] = {}
        figures: dict[str, Any] = {}
        for each in self.model.auxiliary.values():
            losses, others = each.report(rest[: each.size], len(batches) * self.mesh.dp.size)
            extra, figures, rest = extra | losses, figures | others, rest[each.size :]
        rows, length = batches[0].tokens.shape
        slices, exposed = len(domino.split(rows, length, *self.split)), self.mesh.link.take_exposed_seconds()
        paired, scale = self.builder.schedule.paired and len(batches) > 1, self.loss_scale.value
        return StepResult(loss, norm, bool(skip), finite, scale, exposed, slices, paired, extra, figures)

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss over the unmasked tokens of all data-parallel ranks' micro-batches. NaN if there are none."""
        return self.score(batches)[0]

    def score(self, batches: Iterable[Batch]) -> tuple[float, float]:
        """Returns the mean cross-entropy of the unmasked tokens, whatever loss is trained, and their number."""
        totals, seed, dp = Totals(self.model, self.mesh.device), self.config.run.seed, self.mesh.dp
        remaining = (MicroBatch(batch, counters=(seed, -1, i * dp.size + dp.rank)) for i, batch in enumerate(batches))
        with self.model.evaluating():
            while some := list(islice(remaining, 8 * self.mesh.pp.size)):  # enough to keep a pipeline full
                self.run(some, totals)
        self.mesh.world.all_reduce(totals.all).wait()
        return (totals.loss / totals.tokens).item(), totals.tokens.item()

    @torch.no_grad()
    def logits(self, tokens: Tensor, cache: dict[Any, Any] | None = None, done: int = 0) -> Tensor:
        """Whole logits for [batch, length] ids, for generation and checks. It needs a pipeline of one stage.

        A `cache` holds what the layers have kept of the first `done` positions. Only the others are then computed and
        returned, and the cache takes them in.
        """
        mesh, (rows, length), vocabulary = self.mesh, tokens.shape, self.config.model.vocab_size
        assert mesh.pp.size == 1
        positions = torch.arange(length, device=tokens.device).expand(rows, length)
        batch = Batch(tokens, tokens, torch.ones_like(tokens), positions)
        if cache is None:
            shared, slices = Shared(batch), domino.split(rows, length, *self.split)
        else:
            shared = Shared(batch, carried=cache, goes_on=True)
            slices = [domino.Slice(0, 1, range(rows), range(done, length))]
        contexts = [Context(self.builder, shared, each) for each in slices]
        prefetch = WeightPrefetch(self.store, self.model.stages[0], Task("forward", 0, 0), self.builder.schedule)
        with self.model.evaluating():
            ids = [each.tokens_of(tokens) for each in contexts]
            outputs = finish(self.model(0, ids, contexts, prefetch, logits=True))
        mesh.link.turn(None)
        self.builder.kernels.pass_ended()
        whole = outputs[0].new_empty(rows, length - done, vocabulary)
        for context, own in zip(contexts, outputs):
            own = mesh.tp.all_gather(own, [len(part) for part in cut(vocabulary, mesh.tp.size)], 1).wait()
            own = mesh.cp.all_gather(own, context.token_counts).wait()
            place = context.slice.of(whole) if cache is None else whole
            place.copy_(own.view(*context.slice.shape, vocabulary))
        return whole

    def gradients(self) -> list[Shard]:
        """Copies of the last step's gradients: averaged, without the loss scale, and not clipped."""
        dtype = self.builder.wide_dtype
        return [replace(shard, tensor=shard.tensor.to(dtype) * self.to_raw) for shard in self.stored_gradients()]

    def stored_gradients(self) -> list[Shard]:
        """Returns views of the gradients as they are stored. `to_raw` times these are those of `gradients`."""
        return self.store.shards(lambda bucket: bucket.grad_shard) if self.config.run.runs_backward else []

    def state(self, *, untrained: bool = False) -> dict[str, list[Shard]]:
        """Live views of the master weights and the optimizer's moments. After writing, call `weights_changed`.

        Use `Shard.read` and `Shard.write`, since a master weight may be kept in two parts.
        Offloaded ones are on the host, and hold a later step's values only after another call.
        `untrained` adds a user's buffers and frozen parameters, which may be infinite or differ between ranks.
        """
        weights = self.store.weights()
        stage = self.mesh.tp, self.mesh.cp, self.mesh.dp
        kept = [each for module in self.model.modules() if isinstance(module, ShardedModule) for each in module.kept]
        weights += [Shard.of(buffer, buffer.rows, values, stage) for buffer, values in kept]
        weights += self.model.untrained(not any(axis.rank for axis in stage)) if untrained else []
        return {"weight": weights, **self.optimizer.state()}

    def weights_changed(self) -> None:
        self.optimizer.finish()
        self.store.master_changed()
        self.builder.kernels.weights_changed()

    def counters(self) -> dict[str, Any]:
        return {"steps": self.optimizer.steps, "loss_scale": self.loss_scale.state()}

    def load_counters(self, counters: dict[str, Any]) -> None:
        self.optimizer.steps = counters.get("steps", self.optimizer.steps)
        self.loss_scale.load(counters.get("loss_scale", {}))
