"""What a kind of sublayer says of itself, for the modules, the planner and the checkpoints to read.

The flags name each sublayer's kind (`ModelConfig.kinds_of`). A kind is a file of that name in this package. Its
`describe` takes a `Site` and returns a `Sublayer`, which names the module that computes it. Names of layers and of
weights take no part in equality, so the planner works out equal layers once.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from megatron.config.layout import Layout
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.spec.weights import Cut, Layer, Stack, Weight
from megatron.spec.work import Work
from megatron.spec.workload import Workload

NORM_MODULES = {"attention": "attn_norm", "mlp": "mlp_norm"}  # Megatron's names for the norm in front of each place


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
        return AffineSpec((gain,), (Weight(f"{self.name}.bias", role="bias", **traits),) if self.centred else ())

    def stored(self, workload: Workload, width: float) -> float:
        """Returns the bytes stored for `width` numbers a token.

        A CPU's RMSNorm is several operators, in at least fp32.
        """
        return (
            0
            if workload.gpu or self.centred
            else width * workload.tokens * (2 * workload.wide_element - workload.stream_element)
        )


class Site(NamedTuple):
    """The flags, and the layer for which a part is described."""

    model: ModelConfig
    moe: MoEConfig
    layer: Layer
    one_qkv_matmul: bool = True

    @property
    def pattern_index(self) -> int:
        """The layer's place in the patterns of windows and RoPE, which start again for multi-token prediction."""
        depth, count = self.layer.depth, self.model.num_layers
        return depth if depth < count else depth - count

    @property
    def stds(self) -> tuple[float, float]:
        """The deviations of the initial weights, for matrices into a sublayer and for those out of it."""
        std = self.model.init_method_std
        return std, std / math.sqrt(self.model.branch_count)

    def name(self, stem: str) -> str:
        return f"{self.layer.name}.{stem}"

    def norm(self, name: str, size: int, **traits: Any) -> NormSpec:
        """Returns a norm of the model's usual kind, except in `traits`."""
        model, centred = self.model, self.model.normalization == "LayerNorm"
        usual = NormSpec(name, self.layer, size, centred, model.norm_epsilon, model.apply_layernorm_1p)
        return replace(usual, **traits)


@dataclass(frozen=True)
class Sublayer(Part):
    module: ClassVar[str]  # the class that computes it, as "package.file:Class"
    # Its name in `Block`, and the stem of its norms' names. Whatever mixes tokens takes attention's place.
    place: ClassVar[Literal["attention", "mlp"]] = "attention"
    keeps_input: ClassVar[bool] = False  # it stores its whole normed input, and so never gathers that again
    routes: ClassVar[bool] = False  # it sends tokens to experts
    input_module: ClassVar[str] = ""  # Megatron's name for the matmul that stores its input, if there is one

    @property
    def inner_width(self) -> int:
        """The inputs of its last matmul, on all TP ranks together."""
        raise NotImplementedError

    def parameters(self) -> list[Stack]:
        """Returns its weights, stacked as they are in memory. Each says how it is cut."""
        raise NotImplementedError

    def flops(self, length: int, causal: bool) -> float:
        """Returns the FLOPs for one token, forward and backward. These are its matrices'."""
        return 6 * sum(math.prod(w.shape) for stack in self.parameters() for w in stack if w.role == "matrix")

    def stored(self, workload: Workload) -> float:
        """Returns the bytes that it keeps for backward, besides its input."""
        raise NotImplementedError

    def stored_by_module(self, workload: Workload) -> dict[str, float]:
        """Returns the parts of `stored` that --offload-modules can name, in order. Its module sets `Context.module`."""
        return {}

    def working(self, workload: Workload) -> float:
        """Returns the bytes that its backward holds at once, on top of those."""
        return 0

    def sent(self, workload: Workload) -> Counter[str]:
        """Returns, by axis, the numbers that it exchanges for each token in a pass, besides the residual stream."""
        return Counter()

    def add_work(self, work: Work) -> None:
        """Adds its kernels, apart from the matmuls of its dense matrices."""
        raise NotImplementedError

    def folds(self, layout: Layout) -> bool:
        """Says whether each TP rank takes only its own part of the tokens."""
        return self.routes and layout.folded

    def tokens(self, workload: Workload) -> float:
        """Returns the number of tokens that a rank takes."""
        return workload.tokens / workload.layout.tp if self.folds(workload.layout) else workload.tokens
