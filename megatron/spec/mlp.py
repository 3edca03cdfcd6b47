"""The MLP, of which experts are made too."""

import math
from dataclasses import dataclass, replace
from typing import Any

from megatron.config import Config
from megatron.config import model as flags
from megatron.spec.sublayers import AffineSpec, Redone, Site, Sublayer
from megatron.spec.weights import Cut, Stack, Weight
from megatron.spec.work import ACTIVATION, GATED, Work
from megatron.spec.workload import Workload

XIELU_SLOPE = 0.5  # at 0. The factor below 0 is this plus a softplus.
XIELU_EDGE = -1e-6  # its exponential takes no larger input
XIELU_START = 0.8  # of both factors
XIELU_PASSES = 7  # its operators read and write about this many times what one kernel would


@dataclass(frozen=True)
class MlpSpec(Sublayer):
    hidden: int
    width: int
    activation: str
    bias: bool
    stds: tuple[float, float]  # of the matrices in and out
    experts: int | None = None  # that many MLPs, dealt over EP and stacked in the same parameters
    limit: float | None = None  # of a gated MLP: it clamps the gate from above, and the linear half on both sides
    offset: float = 0.0  # added to the linear half
    shared_expert: bool = False

    module = "megatron.model.mlp:MLP"
    place = "mlp"
    recomputable = "mlp", "mlp_act"

    @property
    def inner_width(self) -> int:
        return self.width

    @property
    def gated(self) -> bool:
        return self.activation in flags.GATED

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

    def factors(self) -> AffineSpec:
        """Returns xIELU's trained factors, which are stored before their softplus. Other activations have none."""
        starts = {"positive": XIELU_START, "negative": XIELU_START - XIELU_SLOPE} if self.activation == "xielu" else {}
        fills = {f"{self.name}.xielu_{side}.weight": math.log(math.expm1(start)) for side, start in starts.items()}
        return AffineSpec(tuple(Weight(name, (1,), layer=self.layer, role="bias", fill=fills[name]) for name in fills))

    def parameters(self) -> list[Stack]:
        return [*self.up(), *self.down(), *filter(None, self.factors())]

    def flops(self, length: int, causal: bool) -> float:
        return 6 * (2 + self.gated) * self.width * self.hidden

    def reruns(self, config: Config) -> bool:
        return self.experts is None and not self.shared_expert and config.parallel.recomputes("mlp")

    def redoes_activation(self, config: Config) -> bool:
        """Says whether the last matmul's backward runs the activation again, so that its result is not stored."""
        recomputes = config.parallel.recomputes
        if self.experts:
            return recomputes("moe_act", usually=True) or recomputes("moe")
        return recomputes("mlp_act", usually=True) or self.reruns(config)

    def redone(self, workload: Workload) -> Redone:
        if not self.reruns(workload.config):
            return Redone()
        return Redone(self.stored(workload), matmuls=(1 + self.gated) / (2 + self.gated))

    def stored(self, workload: Workload) -> float:
        """The activation's input and its result. Unfused, a gated one also stores the steps between.

        Folded experts get other tokens and other widths, but as many numbers.
        """
        steps = self.gated + (self.activation == "quick_geglu") + (2 if self.limit else bool(self.offset))
        steps += bool(self.experts)  # the token's weight multiplies the result
        made = workload.operand_column + (0 if workload.fused else workload.column * steps)
        return workload.part(self.width) * (
            (2 if self.gated else 1) * workload.column + (0 if self.redoes_activation(workload.config) else made)
        )

    def working(self, workload: Workload) -> float:
        wide = 2 if self.gated else 1
        if self.redoes_activation(workload.config):
            wide += 3 if self.gated else 1
        return (workload.part(self.width) * wide / workload.slices + self.hidden) * workload.column

    def add_work(self, work: Work, visits: float = 1) -> None:
        size = visits * work.workload.part(self.width) * work.workload.column
        if self.activation == "xielu":
            size *= XIELU_PASSES
        times = 1.4 if self.redoes_activation(work.workload.config) else 1
        work.run(GATED if self.gated else ACTIVATION, size, times=times)


def describe(site: Site) -> MlpSpec:
    model = site.model
    mlp = MlpSpec(
        site.name("mlp"), site.layer, model.hidden_size, model.mlp_width, model.activation, model.bias, site.stds
    )
    if model.gated:
        return replace(mlp, limit=model.activation_func_clamp_value, offset=model.glu_linear_offset)
    return mlp
