"""What a kind of sublayer says of itself, for the modules, the planner and the checkpoints to read.

The flags name each sublayer's kind (`ModelConfig.kinds_of`). A kind is a file of that name in this package. Its
`describe` takes a `Site` and returns a `Sublayer`, which names the module that computes it. Names of layers and of
weights take no part in equality, so the planner works out equal layers once.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, Literal, NamedTuple, get_type_hints

from megatron.config import Config
from megatron.config.flag import quoted
from megatron.config.layout import Layout
from megatron.config.model import ModelConfig
from megatron.config.model.hybrid import KINDS
from megatron.config.moe import MoEConfig
from megatron.config.parallel import NORMS
from megatron.errors import UserError
from megatron.spec.weights import Cut, Layer, Stack, Weight
from megatron.spec.work import Work
from megatron.spec.workload import Workload

# Megatron's --recompute-modules for parts of layers that no model here has.
ABSENT = ("gdp_in_proj", "gdp_qkv", "mhc", "residual_stream", "shortcut_pre_mlp_layernorm")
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


class Redone(NamedTuple):
    """What a sublayer's rerun under --recompute-modules saves and costs."""

    freed: float = 0  # bytes of `stored` that exist only during the sublayer's backward
    matmuls: float = 0  # the shares of its forward pass that run again: of the matmuls,
    attention: float = 0  # of mixing tokens,
    between: float = 0  # of the other kernels,
    sent: float = 0  # and of `sent`
    modules: tuple[str, ...] = ()  # the entries of `stored_by_module` that lose the freed bytes, in order


@dataclass(frozen=True)
class Sublayer(Part):
    module: ClassVar[str]  # the class that computes it, as "package.file:Class"
    # Its name in `Block`, and the stem of its norms' names. Whatever mixes tokens takes attention's place.
    place: ClassVar[Literal["attention", "mlp"]] = "attention"
    recomputable: ClassVar[tuple[str, ...]] = ()  # the names in --recompute-modules that this kind answers to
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

    def last_matmul_share(self, hidden: int) -> float:
        """Returns its last matmul's share of its matrices' FLOPs."""
        return 6 * hidden * self.inner_width / self.flops(0, causal=False)

    def stored(self, workload: Workload) -> float:
        """Returns the bytes that it keeps for backward, besides its input, before `redone` has freed any."""
        raise NotImplementedError

    def keeps_input(self, workload: Workload) -> bool:
        """Says whether it stores its whole normed input, and so never gathers that again."""
        return False

    def reruns(self, config: Config) -> bool:
        """Says whether backward runs it again from its input."""
        return False

    def redone(self, workload: Workload) -> Redone:
        return Redone()

    def remembered(self, workload: Workload) -> float:
        """Returns the bytes that it keeps under full recompute, so that the rerun can skip mixing tokens."""
        return 0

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


def modules_of(sublayers: Iterable[Sublayer | type[Sublayer]]) -> list[str]:
    """Returns the names that these sublayers, or kinds of them, answer to."""
    return list(dict.fromkeys([NORMS, *(name for each in sublayers for name in each.recomputable)]))


@cache
def check_modules(names: tuple[str, ...]) -> None:
    """Raises unless some kind of sublayer answers to each name in --recompute-modules."""
    if not names:
        return
    kinds = (import_module(f"megatron.spec.{kind}").describe for kind in KINDS.values())
    known = modules_of(get_type_hints(describe)["return"] for describe in kinds)
    if unknown := [name for name in names if name.lower() not in (*known, *ABSENT)]:
        raise UserError(
            f"--recompute-modules has no {', '.join(map(quoted, unknown))}. Choose from {' '.join(sorted(known))}, "
            "with spaces between them."
        )


def absent_modules(config: Config, sublayers: Iterable[Sublayer]) -> list[str]:
    """Returns a start-up line for the names that this model has no part for."""
    flags, present = config.parallel, modules_of(sublayers)
    absent = [name for name in flags.recompute_modules if name.lower() not in present]
    if not absent or flags.recompute_granularity != "selective":
        return []
    return [f"Ignored in --recompute-modules: {' '.join(absent)}. This model has {' '.join(present)}."]
