"""Attention, and what every kind of it has from its heads on."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar

from domino.slices import share
from megatron.config import Config
from megatron.config.layout import kv_heads_of
from megatron.spec.rope import RopeSpec, rope_of
from megatron.spec.sublayers import AffineSpec, NormSpec, Redone, Site, Sublayer
from megatron.spec.weights import Cut, Stack, Weight
from megatron.spec.work import ATTENTION, HEAD_NORM, MERGE, ROPE, SHUFFLE, Work
from megatron.spec.workload import Workload


@dataclass(frozen=True)
class HeadsSpec(Sublayer):
    """What every kind of attention has, from its heads on."""

    hidden: int
    heads: int
    width: int  # of queries and keys
    value_width: int
    biases: tuple[bool, bool]  # of the projections in and out
    stds: tuple[float, float]  # likewise
    rope: RopeSpec | None
    window: int | None  # keys before itself that a query sees
    scale: float  # of the scores
    softmax: str
    query_scale: tuple[float, int] | None  # how fast queries grow with their position, and the tokens in each step

    input_module = "qkv_linear"
    recomputable: ClassVar[tuple[str, ...]] = ("core_attn",)

    @property
    def inner_width(self) -> int:
        return self.heads * self.value_width

    @property
    def per_kv(self) -> int:
        """The query heads that read one key-value head."""
        return 1

    def output(self) -> AffineSpec:
        shapes, cut = {"out": (self.hidden, self.inner_width)}, Cut(1, self.value_width)
        return self.linear(shapes, self.biases[1], cut, std=self.stds[1], zero_class="attention")

    def sinks(self) -> AffineSpec:
        traits: dict[str, Any] = {"layer": self.layer, "cut": Cut(0), "zero_class": "attention"}
        logits = Weight(f"{self.name}.sinks.weight", (self.heads,), role="bias", std=self.stds[0], **traits)
        return AffineSpec((logits,) if self.softmax == "learnable" else ())

    def inputs(self) -> list[AffineSpec]:
        """The matmuls and norms that lead to the heads."""
        raise NotImplementedError

    def parameters(self) -> list[Stack]:
        return [stack for affine in (*self.inputs(), self.output(), self.sinks()) for stack in affine]

    def flops(self, length: int, causal: bool) -> float:
        return super().flops(length, causal) + self.heads * self.head_flops(length, causal)

    def head_flops(self, length: int, causal: bool) -> float:
        """`causal` counts the keys that a query sees on average, and otherwise the most that one can see."""
        keys = length if self.window is None else min(length, self.window + 1)
        return 6 * (keys - keys**2 / (2 * length) if causal else keys) * (self.width + self.value_width)

    def reruns_kernel(self, config: Config) -> bool:
        """The kernels store no scores, and mostly share their output with the next matmul. So running one again frees
        memory only where that matmul stores another copy.
        """
        copied = config.parallel.context_parallel_size > 1 or config.compute.fp8_format is not None
        return config.parallel.recomputes("core_attn") and copied

    def redone(self, workload: Workload) -> Redone:
        if not self.reruns_kernel(workload.config):
            return Redone()
        return Redone(self.stored_output(workload), attention=1, modules=("core_attn",))

    def remembered(self, workload: Workload) -> float:
        if not workload.config.parallel.keep_attention_output:
            return 0
        return self.stored_output(workload) + self.attending(workload) * workload.tokens * workload.wide_element

    def attending(self, workload: Workload) -> int:
        """Returns the fullest CP rank's heads, counted once for each rank whose tokens it has."""
        return -(-workload.part(self.heads) // workload.layout.cp) * workload.layout.cp

    def stored_output(self, workload: Workload) -> float:
        """Returns the bytes of the kernel's output."""
        return self.attending(workload) * self.value_width * workload.column

    def stored_by_module(self, workload: Workload) -> dict[str, float]:
        before, after = self.stored_before_heads(workload), self.stored_after_heads(workload)
        return {"qkv_linear": before, "core_attn": max(self.stored(workload) - before - after, 0), "attn_proj": after}

    def stored_before_heads(self, workload: Workload) -> float:
        """Returns the bytes stored on the way from its input to queries, keys and values."""
        raise NotImplementedError

    def stored_after_heads(self, workload: Workload) -> float:
        """Returns the bytes stored on the way from the heads' outputs to its own. Attention may share them."""
        return workload.part(self.heads) * self.value_width * workload.operand_column

    def add_work(self, work: Work) -> None:
        workload, cp, config = work.workload, work.workload.layout.cp, work.workload.config
        heads, head = -(-workload.part(self.heads) // cp), cp * self.width * workload.column  # of the fullest CP rank
        work.attention = heads * cp * workload.tokens * self.head_flops(config.model.seq_length, causal=True)
        work.run(ATTENTION, 0)
        if self.rope:
            work.run(ROPE, self._queries_and_keys(workload))
        if cp > 1:
            work.run(SHUFFLE, self._queries_and_keys(workload), times=2)
        if workload.splits_sequence:
            work.run(MERGE, heads * head, times=1 - 1 / workload.slices)

    def _queries_and_keys(self, workload: Workload) -> float:
        """Returns their bytes on the fullest CP rank, which has them for all tokens."""
        heads = -(-workload.part(self.heads) // workload.layout.cp)
        return (heads + -(-heads // self.per_kv)) * workload.layout.cp * self.width * workload.column


@dataclass(frozen=True)
class AttentionSpec(HeadsSpec):
    kv_heads: int
    one_matmul: bool  # for queries, keys and values
    norms: tuple[NormSpec, NormSpec] | None  # of queries and keys
    clip: float | None
    gated: bool

    module = "megatron.model.attention:Attention"

    @property
    def norms_all_heads(self) -> bool:
        return self.norms is not None and self.norms[0].cut is not None

    @property
    def per_kv(self) -> int:
        return self.heads // self.kv_heads

    def projections(self) -> list[AffineSpec]:
        cuts = {
            **dict.fromkeys(("q", "gate"), Cut(0, self.width)),
            **dict.fromkeys("kv", Cut(0, self.width, self.per_kv)),
        }
        shapes = {stem: (self.heads // cut.readers * self.width, self.hidden) for stem, cut in cuts.items()}
        traits: dict[str, Any] = {"std": self.stds[0], "zero_class": "attention", "part_of": f"{self.name}.qkv"}
        return [
            self.linear({stem: shapes[stem] for stem in stems}, self.biases[0], [cuts[s] for s in stems], **traits)
            for stems in [*(["qkv"] if self.one_matmul else "qkv"), *([["gate"]] if self.gated else [])]
        ]

    def inputs(self) -> list[AffineSpec]:
        return [*self.projections(), *(norm.parameters() for norm in self.norms or ())]

    def stored(self, workload: Workload) -> float:
        own = share(self.heads, workload.layout.tp, workload.tp_rank)
        queries, keys = (count * workload.layout.cp * self.width for count in self._attending(workload)[0])
        stored: float = (2 * queries + 2 * keys) * workload.column
        if workload.layout.cp > 1 or workload.config.compute.fp8_format:  # the output is stored a second time
            stored += len(own) * self.width * workload.operand_column
        return self.stored_before_heads(workload) + stored + self._stored_by_gate(workload)

    def stored_before_heads(self, workload: Workload) -> float:
        own, stored = share(self.heads, workload.layout.tp, workload.tp_rank), 0.0
        queries, keys = (count * workload.layout.cp * self.width for count in self._attending(workload)[0])
        if self.norms_all_heads and workload.layout.tp > 1:
            stored += (2 * queries + 3 * keys) * workload.column
        elif self.norms:
            stored += (queries + 2 * keys) * workload.column + self.norms[0].stored(workload, queries + keys)
        if self.clip:
            stored += (len(own) + 2 * len(kv_heads_of(own, self.per_kv))) * self.width * workload.column
        return stored

    def stored_after_heads(self, workload: Workload) -> float:
        return super().stored_after_heads(workload) + self._stored_by_gate(workload)

    def _stored_by_gate(self, workload: Workload) -> float:
        return 2 * workload.part(self.heads) * self.width * workload.column if self.gated else 0

    def sent(self, workload: Workload) -> Counter[str]:
        return Counter(CP=sum(2 * queries + 2 * keys for queries, keys in self._attending(workload)) * self.width)

    def add_work(self, work: Work) -> None:
        super().add_work(work)
        if self.norms and (self.norms_all_heads or not work.workload.fused):
            work.run(HEAD_NORM, self._queries_and_keys(work.workload))

    def _attending(self, workload: Workload) -> list[tuple[int, int]]:
        """The numbers of query and key-value heads that each CP rank attends with."""
        own, cp = share(self.heads, workload.layout.tp, workload.tp_rank), workload.layout.cp
        parts = [share(len(own), cp, rank) for rank in range(cp)]
        return [(len(part), len(kv_heads_of(own[part.start : part.stop], self.per_kv))) for part in parts]


def heads_at(site: Site) -> HeadsSpec:
    model, window = site.model, site.model.window_of(site.pattern_index)
    rope = rope_of(model, windowed=window is not None) if model.rotates(site.pattern_index) else None
    sizes = model.hidden_size, model.num_attention_heads, model.head_width, model.value_width
    query_scale = (model.query_scale_beta, model.query_scale_interval) if model.query_scale_beta else None
    scores = window, model.score_scale, model.softmax_type, query_scale
    return HeadsSpec(site.name("attention"), site.layer, *sizes, (model.qkv_bias, model.bias), site.stds, rope, *scores)


def describe(site: Site) -> AttentionSpec:
    model, common = site.model, heads_at(site)
    heads, width = common.heads, common.width

    def norm(stem: str, size: int, cut: Cut | None = None) -> NormSpec:
        return site.norm(f"{common.name}.{stem}_norm", size, zero_class="attention", cut=cut)

    norms = norm("q", width), norm("k", width)
    if model.qk_layernorm_scope == "projection":
        by_readers = Cut(0, width, heads // model.kv_heads)
        norms = norm("q", heads * width, Cut(0, width)), norm("k", model.kv_heads * width, by_readers)
    return AttentionSpec(
        **vars(common),
        kv_heads=model.kv_heads,
        one_matmul=site.one_qkv_matmul,
        norms=norms if model.qk_layernorm else None,
        clip=model.clip_qkv,
        gated=model.attention_output_gate,
    )
