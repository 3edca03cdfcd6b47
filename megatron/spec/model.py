"""The model as a list of units: the embedding, the layers and the head. `describe` is where flags become a model.

A unit answers the same questions as a sublayer (sublayers.py). Its `sent` includes the residual stream, in which an
all-reduce counts twice, as a gather and a scatter.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from importlib import import_module
from typing import NamedTuple

from megatron.config import Config
from megatron.config.model import ModelConfig
from megatron.config.model.lora import LoraConfig
from megatron.config.moe import MoEConfig
from megatron.config.parallel import SOFTMAX_BLOCK
from megatron.spec.adapters import check_targets, is_factor, with_adapters
from megatron.spec.sublayers import NORM_MODULES, NormSpec, Site, Sublayer, check_modules
from megatron.spec.weights import Cut, Layer, Stack, Weight
from megatron.spec.workload import Workload


def _normed_input(norm: NormSpec, workload: Workload, column: int, kept: bool) -> tuple[float, float]:
    """Returns the bytes that a norm of the stream stores, and those stored of its result.

    `kept`: the whole result is stored, not made again in backward.
    """
    own = norm.stored(workload, norm.size)
    if workload.sharding == "sequence":
        normed: float = workload.column if kept else column
        if workload.gathers_again and not kept:
            normed = 0 if workload.redoes_norms else workload.column * workload.stream_share
        return workload.stream + workload.stream_share * own, norm.size * normed
    if workload.redoes_norms and not kept:
        return workload.stream / workload.stream_share * workload.input_share, 0
    return workload.stream / workload.stream_share + own, norm.size * (workload.column if kept else column)


class Branch(NamedTuple):
    """A branch computes x + dropout(after(sublayer(before(x))))."""

    before: NormSpec | None
    sublayer: Sublayer
    after: NormSpec | None

    def parameters(self) -> list[Stack]:
        return [stack for part in self if part for stack in part.parameters()]

    def stored(self, workload: Workload) -> float:
        stored = sum(self._stored_input(workload)) + self.sublayer.stored(workload) + workload.dropout_mask
        stored -= self.sublayer.redone(workload).freed
        if self.after:  # its input; whole, unless the stream is cut by tokens
            share = workload.stream_share if workload.sharding == "sequence" else 1
            stored += share * (self.after.size * workload.column + self.after.stored(workload, self.after.size))
        return stored

    def stored_by_module(self, workload: Workload) -> dict[str, float]:
        """Returns the parts of `stored` that --offload-modules can name, in order."""
        (by_norm, normed), sublayer = self._stored_input(workload), self.sublayer
        stored = {NORM_MODULES[sublayer.place]: by_norm} if self.before else {}
        stored |= sublayer.stored_by_module(workload)
        freed, *_, modules = sublayer.redone(workload)
        for name in modules:
            stored[name], freed = max(stored[name] - freed, 0), max(freed - stored[name], 0)
        if sublayer.input_module:
            stored[sublayer.input_module] += normed
        return stored

    def _stored_input(self, workload: Workload) -> tuple[float, float]:
        """Returns the bytes that the norm stores, and those that the sublayer stores of its input."""
        sublayer, hidden = self.sublayer, workload.config.model.hidden_size
        kept = sublayer.keeps_input(workload)
        if sublayer.folds(workload.layout) and workload.sharding == "sequence":  # nothing is gathered
            own = hidden * workload.column * workload.stream_share
            if self.before is None:
                return 0, own
            if workload.redoes_norms:
                return workload.stream, 0
            return workload.stream + workload.stream_share * self.before.stored(workload, hidden), own
        if self.before is None:
            return 0, hidden * workload.column * (1 if kept else workload.input_share)
        column = workload.column if sublayer.reruns(workload.config) else workload.operand_column
        return _normed_input(self.before, workload, column, kept)

    def working(self, workload: Workload) -> float:
        return self.sublayer.working(workload) + self.sublayer.redone(workload).freed

    def sent(self, workload: Workload, backward: bool) -> Counter[str]:
        gathers = workload.sharding == "hidden" or not self.sublayer.folds(workload.layout)
        input_again = backward and gathers and workload.gathers_again and not self.sublayer.keeps_input(workload)
        whole_rows = self.after is not None and workload.sharding == "hidden"
        stream = (
            {"sequence": 0, "none": 1, "hidden": 2}[workload.sharding] if self.sublayer.folds(workload.layout) else 2
        )
        own = self.sublayer.sent(workload)
        if backward and (again := self.sublayer.redone(workload).sent):
            own = Counter({axis: round(numbers * (1 + again)) for axis, numbers in own.items()})
        return own + Counter(TP=(stream + input_again + whole_rows) * workload.config.model.hidden_size)

    def sent_last(self, workload: Workload) -> Counter[str]:
        """Returns the part of forward's `sent` that follows the last matmul, less a folded layer's gather."""
        back = Counter(EP=self.sublayer.sent(workload)["EP"] // 2)
        if self.sublayer.folds(workload.layout):
            return back
        return back + Counter(TP=workload.config.model.hidden_size * (2 if workload.sharding == "none" else 1))


@dataclass(frozen=True, eq=False)
class LayerSpec:
    layer: Layer
    branches: tuple[Branch, ...]  # in order, and each in a place of its own
    skip_from_norm: bool
    branch_scale: float
    own: tuple[Stack, ...] | None = None  # the parameters of a user's block
    lora: LoraConfig | None = None  # with it, a unit's weights are frozen, and its projections may have adapters

    @property
    def routes(self) -> bool:
        return any(branch.sublayer.routes for branch in self.branches)

    @property
    def unread(self) -> Branch | None:
        """The branch whose last matmul and collectives a rerun skips, unless a norm needs their result."""
        return None if self.branches[-1].after else self.branches[-1]

    def parameters(self) -> list[Stack]:
        if self.own is not None:
            return [*self.own]
        return with_adapters([stack for each in self.branches for stack in each.parameters()], self.lora)

    def flops(self, length: int, causal: bool) -> float:
        return sum(branch.sublayer.flops(length, causal) for branch in self.branches)

    def stored(self, workload: Workload) -> float:
        return sum(branch.stored(workload) for branch in self.branches)

    def working(self, workload: Workload) -> float:
        return max(branch.working(workload) for branch in self.branches)

    def remembered(self, workload: Workload) -> float:
        """Returns the bytes that it keeps under full recompute, besides its group's input."""
        return sum(branch.sublayer.remembered(workload) for branch in self.branches)

    def sent(self, workload: Workload, backward: bool) -> Counter[str]:
        return sum((branch.sent(workload, backward) for branch in self.branches), Counter())


@dataclass(frozen=True, eq=False)
class EmbeddingSpec:
    words: Weight
    positions: Weight | None  # cut by columns, so that it joins the words' sum and its gradient needs none of its own
    lora: LoraConfig | None = None

    def parameters(self) -> list[Stack]:
        return with_adapters([(weight,) for weight in (self.words, self.positions) if weight], self.lora)

    def stored(self, workload: Workload) -> float:
        return workload.dropout_mask

    def sent(self, workload: Workload, backward: bool) -> Counter[str]:
        return Counter(TP=self.words.shape[1] * (2 if workload.sharding == "none" else 1))


@dataclass(frozen=True)
class HeadSpec:
    norm: NormSpec
    words: Weight  # the embedding's, if they are tied
    holds_table: bool = True  # false on a rank where the embedding does
    lora: LoraConfig | None = None

    def parameters(self) -> list[Stack]:
        return with_adapters([*self.norm.parameters(), (self.words,) if self.holds_table else ()], self.lora)

    def chunk_tokens(self, limit: int, tp: int) -> int:
        """The tokens whose logits fit `limit`, by the largest share, so that all ranks choose alike."""
        return max(1, limit // math.ceil(self.words.shape[0] / tp))

    def stored(self, workload: Workload) -> float:
        row, chunk = workload.part(self.words.shape[0]), self.chunk(workload)
        logits = self.norm.size * workload.column + chunk * row * workload.element if chunk else row * workload.column
        return (
            sum(_normed_input(self.norm, workload, workload.column, kept=bool(chunk)))
            + logits
            + self.softmax_block(workload)
        )

    def softmax_block(self, workload: Workload) -> float:
        """The unfused softmax of one block of logits, and its widened copy."""
        if workload.fused:
            return 0
        row = workload.part(self.words.shape[0])
        tokens = min(self.chunk(workload) or workload.tokens / workload.slices, max(1, SOFTMAX_BLOCK // row))
        return tokens * row * workload.wide_element * (2 if workload.element < workload.wide_element else 1)

    def sent(self, workload: Workload, backward: bool) -> Counter[str]:
        again = backward and workload.gathers_again and not self.chunk(workload)
        return Counter(TP=self.norm.size * ((workload.sharding != "none") + again))

    def chunk(self, workload: Workload) -> int:
        """Returns the tokens in a chunk of the logits, or 0 if a slice's logits are computed at once."""
        tokens = self.chunk_tokens(workload.config.compute.logits_chunk_size, workload.layout.tp)
        return tokens if workload.tokens / workload.slices > tokens else 0


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionSpec(LayerSpec):
    """A depth of multi-token prediction: a layer that follows the head, and has the head's table score its output."""

    norms: tuple[NormSpec, ...]  # of the next token's embedding, of the depth before, and of the output
    join: Weight  # takes those two, side by side, to the layer's input
    head: HeadSpec
    table: Stack = ()  # the embedding, on a rank where no other unit holds it

    def parameters(self) -> list[Stack]:
        first, second, last = (norm.parameters() for norm in self.norms)
        table, *before = with_adapters([self.table, *first, *second, (self.join,)], self.lora)
        stock = [*before, *super().parameters(), *with_adapters(last, self.lora)]
        return [table, *(stock if self.own is None else self.own)]

    def flops(self, length: int, causal: bool) -> float:
        return super().flops(length, causal) + 6 * (math.prod(self.join.shape) + math.prod(self.head.words.shape))

    def stored(self, workload: Workload) -> float:
        hidden = self.norms[0].size
        inputs = 2 * (hidden * workload.column + self.norms[0].stored(workload, hidden)) + workload.dropout_mask
        head = self.head.stored(workload) - self.head.softmax_block(workload)
        return super().stored(workload) + inputs + workload.part(2 * hidden) * workload.operand_column + head

    def sent(self, workload: Workload, backward: bool) -> Counter[str]:
        return super().sent(workload, backward) + Counter(TP=4 * self.norms[0].size)


Unit = EmbeddingSpec | LayerSpec | HeadSpec


@dataclass(frozen=True)
class ModelSpec:
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]  # those of multi-token prediction come last
    head: HeadSpec

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Returns the weights by name, in the order of the forward pass."""
        units: list[Unit] = [self.embedding, *self.layers, self.head]
        return {weight.name: weight for unit in units for stack in unit.parameters() for weight in stack}

    @cached_property
    def kinds(self) -> list[LayerSpec]:
        """Returns, for each layer, the first that differs from it only in its names.

        The planner works each out once.
        """
        first: dict[object, LayerSpec] = {}
        return [first.setdefault(tuple((vars(each) | {"layer": None}).values()), each) for each in self.layers]

    @cached_property
    def sublayers(self) -> list[Sublayer]:
        """The first of each set of sublayers that differ only in their names."""
        return list(dict.fromkeys(branch.sublayer for layer in self.layers for branch in layer.branches))

    def with_weights(self, own: Mapping[int, tuple[Stack, ...]]) -> "ModelSpec":
        """Returns this spec with the parameters of a user's blocks, which `own` has by layer."""
        return replace(self, layers=tuple(replace(each, own=own[i]) for i, each in enumerate(self.layers)))


@lru_cache(maxsize=8)
def describe(model: ModelConfig, moe: MoEConfig, *, one_qkv_matmul: bool = True) -> ModelSpec:
    hidden, std = model.hidden_size, model.init_method_std

    def norm(name: str, at: Layer) -> NormSpec:
        return Site(model, moe, at).norm(name, hidden)

    def branch(kind: str, at: Layer, placement: str) -> Branch:
        sublayer: Sublayer = import_module(f"megatron.spec.{kind}").describe(Site(model, moe, at, one_qkv_matmul))
        before, after = (norm(f"{at.name}.{sublayer.place}_{stem}", at) for stem in ("norm", "post_norm"))
        return Branch(None if placement == "post" else before, sublayer, None if placement == "pre" else after)

    def layer(index: int) -> LayerSpec:
        at = Layer(index, f"layers.{index}")
        kinds = model.kinds_of(index, moe.has_experts(min(index, model.num_layers - 1)))
        residual = model.apply_residual_connection_post_layernorm, model.residual_multiplier
        return LayerSpec(at, tuple(branch(kind, at, model.norm_placement_of(kinds)) for kind in kinds), *residual)

    def prediction(index: int) -> PredictionSpec:
        at = (spec := layer(index)).layer
        norms = tuple(norm(f"{at.name}.{stem}_norm", at) for stem in ("embedding", "hidden", "final"))
        join = Weight(f"{at.name}.join.weight", (hidden, 2 * hidden), layer=at, std=std, cut=Cut(1))
        return PredictionSpec(**vars(spec), norms=norms, join=join, head=head)

    def table(depth: int, name: str, rows: int, std: float, dim: int = 0) -> Weight:
        shape, at = (rows, hidden), Layer(depth, name)
        return Weight(f"{name}.weight", shape, layer=at, role="table", std=std, cut=Cut(dim), vocabulary=dim == 0)

    words = table(-2, "embedding", model.vocab_size, model.embedding_init_method_std or std)
    learned = model.position_embedding_type == "learned_absolute"
    positions = table(-1, "positions", model.max_position_embeddings, words.std, dim=1) if learned else None
    depth = model.num_layers + (model.mtp_num_layers or 0)
    output = words if model.tied else table(depth + 1, "output", model.vocab_size, std)
    head = HeadSpec(norm("final_norm", Layer(depth, "final_norm")), output)
    layers = *map(layer, range(model.num_layers)), *map(prediction, range(model.num_layers, depth))
    return ModelSpec(EmbeddingSpec(words, positions), layers, head)


@lru_cache(maxsize=8)
def describe_adapted(model: ModelConfig, moe: MoEConfig, lora: LoraConfig, *, one_qkv_matmul: bool = True) -> ModelSpec:
    """Returns the model frozen and with its adapters, if `lora` has a rank."""
    spec = describe(model, moe, one_qkv_matmul=one_qkv_matmul)
    if not lora.lora_rank:
        return spec
    check_targets(spec.weights.values(), lora)
    layers = tuple(replace(layer, lora=lora) for layer in spec.layers)
    return ModelSpec(replace(spec.embedding, lora=lora), layers, replace(spec.head, lora=lora))


def spec_of(config: Config) -> ModelSpec:
    check_modules(config.parallel.recompute_modules)
    return describe_adapted(config.model, config.moe, config.lora, one_qkv_matmul=not config.compute.no_fused_qkv)


def flops_per_token(model: ModelConfig, moe: MoEConfig, *, causal: bool, lora: LoraConfig | None = None) -> float:
    """Returns what the model needs, whatever is recomputed or padded. Megatron's log line is `causal`, and MFU is not.

    With LoRA, only the adapters have weight gradients.
    """
    if lora and lora.lora_rank:
        # At length 1 nearly all the work is the matrices'.
        weight_gradients = flops_per_token(replace(model, seq_length=1), moe, causal=True) / 3
        routed = moe.moe_router_topk / (moe.num_experts or 1)
        factors = (each for each in describe_adapted(model, moe, lora).weights.values() if is_factor(each.name))
        adapters = sum(6 * math.prod(each.shape) * (routed if each.expert else 1) for each in factors)
        return flops_per_token(model, moe, causal=causal) - weight_gradients + adapters
    spec = describe(model, moe)
    return sum(layer.flops(model.seq_length, causal) for layer in spec.layers) + 6 * math.prod(spec.head.words.shape)
