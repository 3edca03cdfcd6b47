"""Norms, attention and MLPs. Each says once what the modules, the planner and the checkpoints need to know.

    parameters()   its weights, stacked as they are in memory
    flops(...)     forward and backward, for a token
    stored(load)   the bytes that it keeps for backward, besides its input
    working(load)  the bytes of gradients that its backward holds at once
    sent(load)     the numbers for each token that it exchanges in a pass, by axis, besides the residual stream

Names take no part in equality.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from domino.slices import share
from megatron.config.layout import kv_heads_of
from megatron.config.model import GATED
from megatron.spec.load import Load
from megatron.spec.weights import Cut, Layer, Stack, Weight


class AffineSpec(NamedTuple):
    """The parameters of a linear layer or a norm."""

    weights: Stack
    biases: Stack = ()


@dataclass(frozen=True)
class Part:
    name: str = field(compare=False)
    layer: Layer = field(compare=False)

    def linear(
        self, shapes: dict[str, tuple[int, int]], bias: bool, cuts: Cut | list[Cut], **traits: Any
    ) -> AffineSpec:
        """Several matrices in one matmul. A bias is cut with its rows; under a cut by columns it is whole."""
        weights, biases = [], []
        for (stem, shape), cut in zip(shapes.items(), cuts if isinstance(cuts, list) else [cuts] * len(shapes)):
            weights.append(Weight(f"{self.name}.{stem}.weight", shape, layer=self.layer, cut=cut, **traits))
            own = {"name": f"{self.name}.{stem}.bias", "shape": shape[:1], "cut": None if cut.dim else cut}
            biases += [replace(weights[-1], **own, role="bias", std=0.0)] if bias else []  # type: ignore[arg-type]
        return AffineSpec(tuple(weights), tuple(biases))


@dataclass(frozen=True)
class NormSpec(Part):
    size: int
    centred: bool  # LayerNorm, which has a bias; else RMSNorm
    epsilon: float
    plus_one: bool  # the stored gain is the true one less 1
    zero_class: Any = "dense"
    cut: Cut | None = None

    def parameters(self) -> AffineSpec:
        traits: dict[str, Any] = {
            "shape": (self.size,),
            "layer": self.layer,
            "zero_class": self.zero_class,
            "cut": self.cut,
        }
        gain = Weight(f"{self.name}.weight", role="gain", fill=0.0 if self.plus_one else 1.0, **traits)
        return AffineSpec((gain,), (Weight(f"{self.name}.bias", role="bias", **traits),) * self.centred)

    def stored(self, load: Load, width: float) -> float:
        """For `width` numbers a token. A CPU's RMSNorm is several operators, in at least fp32."""
        return 0 if load.gpu or self.centred else width * load.tokens * (2 * load.wide_element - load.stream_element)


class Yarn(NamedTuple):
    factor: float
    context: int  # before the stretch
    turns: tuple[float, float]  # in that context, of the waves at which the ramp starts and ends
    rounded: bool


class LongRope(NamedTuple):
    context: int
    short: tuple[float, ...]  # divide the frequencies, for sequences that fit `context`
    long: tuple[float, ...]


class RopeSpec(NamedTuple):
    pairs: int  # of each head's leading entries
    base: float
    interleaved: bool
    interpolation: float = 1  # divides the positions
    llama3_factor: float | None = None
    stretch: Yarn | LongRope | None = None
    magnitude: float = 1


@dataclass(frozen=True)
class HeadsSpec(Part):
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

    keeps_input = False

    def output(self) -> AffineSpec:
        shapes, cut = {"out": (self.hidden, self.heads * self.value_width)}, Cut(1, self.value_width)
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
        matrices = sum(math.prod(w.shape) for stack in self.parameters() for w in stack if w.role == "matrix")
        return 6 * matrices + self.heads * self.head_flops(length, causal)

    def head_flops(self, length: int, causal: bool) -> float:
        """`causal` counts the keys that a query sees on average, and otherwise the most that one can see."""
        keys = length if self.window is None else min(length, self.window + 1)
        return 6 * (keys - keys**2 / (2 * length) if causal else keys) * (self.width + self.value_width)

    def working(self, load: Load) -> float:
        return 0


@dataclass(frozen=True)
class AttentionSpec(HeadsSpec):
    kv_heads: int
    one_matmul: bool  # for queries, keys and values
    norms: tuple[NormSpec, NormSpec] | None  # of queries and keys
    clip: float | None
    gated: bool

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
            for stems in [*(["qkv"] if self.one_matmul else "qkv"), *[["gate"]] * self.gated]
        ]

    def inputs(self) -> list[AffineSpec]:
        return [*self.projections(), *(norm.parameters() for norm in self.norms or ())]

    def stored(self, load: Load) -> float:
        own = share(self.heads, load.layout.tp, load.tp_rank)
        queries, keys = (count * load.layout.cp * self.width for count in self._attending(load)[0])
        stored: float = (2 * queries + 2 * keys) * load.column
        if load.layout.cp > 1 or load.config.compute.fp8_format:  # the output is stored a second time
            stored += len(own) * self.width * load.operand_column
        if self.norms_all_heads and load.layout.tp > 1:
            stored += (2 * queries + 3 * keys) * load.column
        elif self.norms:
            stored += (queries + 2 * keys) * load.column + self.norms[0].stored(load, queries + keys)
        stored += 2 * self.gated * len(own) * self.width * load.column
        if self.clip:
            stored += (len(own) + 2 * len(kv_heads_of(own, self.per_kv))) * self.width * load.column
        return stored

    def sent(self, load: Load) -> Counter[str]:
        return Counter(CP=sum(2 * queries + 2 * keys for queries, keys in self._attending(load)) * self.width)

    def _attending(self, load: Load) -> list[tuple[int, int]]:
        """The numbers of query and key-value heads that each CP rank attends with."""
        own, cp = share(self.heads, load.layout.tp, load.tp_rank), load.layout.cp
        parts = [share(len(own), cp, rank) for rank in range(cp)]
        return [(len(part), len(kv_heads_of(own[part.start : part.stop], self.per_kv))) for part in parts]


@dataclass(frozen=True)
class MlpSpec(Part):
    hidden: int
    width: int
    activation: str
    bias: bool
    stds: tuple[float, float]  # of the matrices in and out
    experts: int | None = None  # that many MLPs, dealt over EP and stacked in the same parameters
    limit: float | None = None  # of a gated MLP: it clamps the gate from above, and the linear half on both sides
    offset: float = 0.0  # added to the linear half
    shared_expert: bool = False

    keeps_input = False

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    def up(self) -> AffineSpec:
        stems = ("gate", "up") if self.gated else ("up",)
        return self._stacked(dict.fromkeys(stems, (self.width, self.hidden)), Cut(0), self.stds[0])

    def down(self) -> AffineSpec:
        return self._stacked({"down": (self.hidden, self.width)}, Cut(1), self.stds[1])

    def _stacked(self, shapes: dict[str, tuple[int, int]], cut: Cut, std: float) -> AffineSpec:
        def one(prefix: str, **traits: Any) -> AffineSpec:
            whole = f"{self.name}.{prefix}{'+'.join(shapes)}"  # Megatron holds gate and up as one matrix
            named = {prefix + stem: shape for stem, shape in shapes.items()}
            return self.linear(named, self.bias, cut, std=std, part_of=whole, **traits)

        if self.experts is None:
            return one("", shared_expert=self.shared_expert)
        each = [one(f"{e}.", expert=(e, self.experts), zero_class="expert") for e in range(self.experts)]
        return AffineSpec(*(tuple(weight for stack in side for weight in stack) for side in zip(*each)))

    def parameters(self) -> list[Stack]:
        return [*self.up(), *self.down()]

    def flops(self, length: int, causal: bool) -> float:
        return 6 * (2 + self.gated) * self.width * self.hidden

    def stored(self, load: Load) -> float:
        """The activation's input and its result. Unfused, a gated one also stores the steps between.

        Folded experts get other tokens and other widths, but as many numbers.
        """
        steps = self.gated + (self.activation == "quick_geglu") + (2 if self.limit else bool(self.offset))
        steps += bool(self.experts)  # the token's weight multiplies the result
        made = load.operand_column + load.column * steps * (not load.fused)
        return load.part(self.width) * ((1 + self.gated) * load.column + made * (not load.selective))

    def working(self, load: Load) -> float:
        wide = 1 + self.gated + load.selective * (1 + 2 * self.gated)
        return (load.part(self.width) * wide / load.slices + self.hidden) * load.column

    def sent(self, load: Load) -> Counter[str]:
        return Counter()
