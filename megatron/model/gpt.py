"""The GPT, as a list of units: the embedding, the layers, the head and any depths of multi-token prediction.

A rank builds only its own stages' units.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from domino import Step
from domino.recompute import recompute
from domino.scheduler import together
from megatron.batch import Batch
from megatron.config import Config, fit
from megatron.errors import UserError
from megatron.model.adapters import freeze
from megatron.model.balance import Routers
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context
from megatron.model.embedding import Embedding
from megatron.model.head import Head
from megatron.model.moe import Router
from megatron.model.own import OwnCode
from megatron.model.prediction import Prediction, Predictions
from megatron.model.recipe import Recipe, run_own
from megatron.model.residual_stream import ResidualStream, newest, value
from megatron.parallel.mesh import Mesh
from megatron.parallel.shards import Records, Shard, declared, ordinary, untrained
from megatron.parallel.store import WeightPrefetch
from megatron.spec.model import ModelSpec, PredictionSpec
from megatron.spec.schedule import recompute_groups
from megatron.spec.weights import Layer, Stack, Weight, stacked_shape


class Auxiliary(Protocol):
    """Losses beside the language model's. The engine sums `size` numbers for them over micro-batches and ranks."""

    size: int

    def open(self, layers: range, batch: Batch, scale: Tensor) -> Any:
        """Returns this loss's part in a stage's forward pass, or None.

        The part ends with `close(totals)`, and one TP rank gets the totals.
        """

    def after_update(self, totals: Tensor, skip: Tensor) -> None: ...

    def report(self, totals: list[float], micro_batches: int) -> tuple[dict[str, float], dict[str, Any]]:
        """Returns the losses by name, without their coefficients, and any other fields of the step's record."""


class GPT(nn.Module):
    def __init__(self, builder: ModelBuilder, recipe: Recipe) -> None:
        super().__init__()
        self._builder, self._own = builder, OwnCode(builder, recipe)
        self.units: dict[str, nn.Module] = {}
        self.stages: dict[int, list[str]] = {}  # the names of each own stage's units, in order
        self.layers: dict[int, range] = {}
        self._trunk: dict[int, int] = {}  # how many of those come before the head
        pp, every_stage = builder.mesh.pp, builder.mesh.layout.stage_layers()
        embedding = None
        for stage in range(pp.rank, len(every_stage), pp.size):
            units: dict[str, nn.Module] = {}
            if stage == 0:
                units["embedding"] = embedding = Embedding(builder)
            units |= {f"layers.{layer}": self._own.build(layer) for layer in every_stage[stage]}
            self.layers[stage] = every_stage[stage]
            if stage == len(every_stage) - 1:
                head = Head(builder, embedding.words if embedding and builder.model.tied else None, recipe.loss)
                units |= {"head": head, **self._predictions(embedding, head)}
                self.layers[stage] = range(every_stage[stage].start, len(builder.spec.layers))
            self.units |= units
            self.stages[stage], self._trunk[stage] = list(units), len(every_stage[stage])
        self._registered = nn.ModuleList(self.units.values())
        if builder.config.lora.lora_rank:
            freeze(self)
        self.places = {"embedding": builder.spec.embedding.words.layer, "head": Layer(len(builder.spec.layers), "head")}
        self.places |= {layer.layer.name: layer.layer for layer in builder.spec.layers}
        self.auxiliary: dict[str, Auxiliary] = {}
        if any(layer.routes for layer in builder.spec.layers):
            self.auxiliary["routers"] = Routers(builder, [each for each in self.modules() if isinstance(each, Router)])
        if builder.model.mtp_num_layers:
            self.auxiliary["predictions"] = Predictions(builder)
        self._trains = {parameter: parameter.requires_grad for parameter in self.parameters()}
        self._own.check_at_start()
        stacks = [stack for stack in declared(self).values() if stack and stack[0].role == "matrix"]
        builder.kernels.reserve(map(stacked_shape, stacks), builder.mesh.device, builder.overlap.chunks)

    def layer_names(self, stage: int) -> set[str]:
        """Returns a stage's units, less the embedding and the head."""
        return set(self.stages[stage]) - {"embedding", "head"}

    def records(self) -> dict[str, Records]:
        found = {name: declared(unit) | ordinary(unit, self.places[name]) for name, unit in self.units.items()}
        if not self._builder.stock_blocks:
            held = {parameter: stack for records in found.values() for parameter, stack in records.items()}
            names = Counter(name for stack in held.values() for name in {each.name for each in stack})
            names.update(shard.name for shard in self.untrained(primary=True))
            if twice := [name for name, count in names.items() if count > 1]:
                raise UserError(
                    f"Two tensors of your block would be saved as {twice[0]}. Build at most one Block for each layer, "
                    "with that layer's number, and give your own modules other names than its parts have."
                )
        return found

    def untrained(self, primary: bool) -> list[Shard]:
        """The buffers and frozen parameters that a user's blocks have added."""
        units = [(unit, self.places[name]) for name, unit in self.units.items() if name != "head"]
        return [shard for unit, layer in units for shard in untrained(unit, layer, primary)]

    def check_parameters(self) -> None:
        """The buckets and the optimizer hold only what a user's blocks had when they were built."""
        if self._builder.stock_blocks:
            return
        self._own.check_stock_parts()
        for name, unit in self.units.items():
            for key, parameter in unit.named_parameters(name):
                if self._trains.get(parameter, False) != parameter.requires_grad:
                    raise UserError(f"{key} was made, frozen or unfrozen during the run. Do that in __init__.")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards, a part that a user's block had put in eval mode for good is still in it."""
        modes = [(module, module.training) for module in self.modules()] if self._builder.config.own_code else []
        if modes:
            self.eval()
        try:
            yield
        finally:
            for module, mode in modes:
                if module.training != mode:
                    module.train(mode)

    def own_weights(self) -> dict[int, tuple[Stack, ...]]:
        """The parameters of this rank's layers as a user's blocks have built them, without their values."""
        records, found = self.records(), {}
        for spec in (spec for spec in self._builder.spec.layers if spec.layer.name in records):
            held = {each.name: each for stack in records[spec.layer.name].values() for each in stack}
            stock = [s for s in spec.parameters() if any(w.name in held or w.role == "buffer" for w in s)]
            frozen = {name for name, each in held.items() if each.frozen}
            stock = [
                tuple(replace(w, frozen=True) for w in s) if any(w.name in frozen for w in s) else s for s in stock
            ]
            added = [each for name, each in held.items() if name not in self._builder.spec.weights]
            found[spec.layer.depth] = (*stock, *((Weight(w.name, w.shape, role=w.role, cut=w.cut),) for w in added))
        return found

    def _predictions(self, embedding: Embedding | None, head: Head) -> dict[str, nn.Module]:
        builder, units = self._builder, dict[str, nn.Module]()
        for spec in (each for each in builder.spec.layers if isinstance(each, PredictionSpec)):
            embedding = embedding or Embedding(builder, head.words if builder.model.tied else None)
            units[spec.layer.name] = Prediction(builder, spec, embedding, self._own.build(spec.layer.depth), head)
        return units

    def forward(
        self,
        stage: int,
        xs: Sequence[Tensor],
        contexts: Sequence[Context],
        prefetch: WeightPrefetch,
        *,
        logits: bool = False,
    ) -> Step[list[Tensor]]:
        """Takes each slice through a stage: from token ids or the residual stream, to that stream or its loss."""
        builder, names, link = self._builder, self.stages[stage], self._builder.mesh.link
        stagger, offload = builder.overlap.staggered, contexts[0].shared.offload
        layers = range(stage == 0, (stage == 0) + self._trunk[stage])  # as units

        def through(units: range, start: Tensor, index: int, recomputed: bool = False) -> Step[Tensor]:
            # A leaf's hook would not wait for the unit's earliest nodes.
            x: Tensor | ResidualStream = start.view_as(start) if start.is_leaf and start.requires_grad else start
            del start
            for unit in units:
                link.enter(names[unit])
                if index == 0:
                    prefetch.enter(unit, newest(x))
                module, context = self.units[names[unit]], contexts[index]
                if unit in layers and not builder.stock_blocks:
                    step = run_own(module, names[unit], value(x), context)
                elif recomputed and torch.is_grad_enabled() and unit == units[-1]:
                    step = module(x, context, unread=True)
                else:
                    step = (module.logits if logits and isinstance(module, Head) else module)(x, context)
                x = yield from offload.watching(step, unit, lambda: contexts[index].module) if offload else step
                if index == len(contexts) - 1:
                    prefetch.leave(unit, newest(x))
                    if offload:
                        offload.unit_ended()
                if builder.overlap.pauses_between_units:
                    yield
            return value(x)

        def plain(units: range, xs: Sequence[Tensor]) -> Step[list[Tensor]]:
            return together([through(units, x, index) for index, x in enumerate(xs)], link, stagger=stagger)

        groups = recompute_groups(builder.config, layers) if torch.is_grad_enabled() else []
        if not groups:
            return (yield from plain(range(len(names)), xs))
        xs = yield from plain(range(groups[0].start), xs)
        keep = (lambda x, number: offload.keep(x, groups[number].start)) if offload else None
        segments = [partial(through, group, recomputed=True) for group in groups]
        attends_once = builder.config.parallel.keep_attention_output
        xs = yield from recompute(segments, xs, link, stagger, keep, keeps_results=attends_once)
        return (yield from plain(range(groups[-1].stop, len(names)), xs))


def described_alone(config: Config, recipe: Recipe) -> ModelSpec:
    """The spec with a user's own parameters. The blocks are built once to find them, with no memory for weights."""
    config = config.replace(
        **dict.fromkeys((*fit.AXES, fit.ETP), 1), fsdp_size=None, nccl_communicator_config_path=None
    )
    with torch.device("meta") as meta:
        builder = ModelBuilder(config, Mesh(config, meta, alone=True), stock_blocks=False)
        return builder.spec.with_weights(GPT(builder, recipe).own_weights())
