"""A mixture of experts: its router, its experts and its shared one. It answers the questions of sublayers.py."""

import math
from collections import Counter
from dataclasses import dataclass

from domino.slices import cut
from megatron.spec.load import Load
from megatron.spec.sublayers import MlpSpec, Part
from megatron.spec.weights import Stack, Weight

LEAST_MARGIN = 1 / 32  # of the experts' buffers inside CUDA graphs, over the largest count that has been seen


def with_margin(count: float, margin: float = LEAST_MARGIN) -> int:
    """Returns the rows of a buffer for a largest `count`, with two standard deviations of a random router on top."""
    return 16 * max(math.ceil((count * (1 + margin) + 2 * math.sqrt(count)) / 16), 1)


@dataclass(frozen=True)
class MoeSpec(Part):
    experts: MlpSpec
    shared: MlpSpec | None
    count: int
    topk: int
    expert_bias: bool
    router_bias: bool
    gates_shared: bool

    keeps_input = True  # the router and the experts read the whole normed input, which is therefore stored

    def router(self) -> Weight:
        shape, std = (self.count, self.experts.hidden), self.experts.stds[0]
        return Weight(f"{self.name}.router.weight", shape, layer=self.layer, std=std)

    def biases(self) -> Stack:
        """Unlike other biases, the router's starts at random, as in Megatron."""
        bias = Weight(f"{self.name}.router.bias", (self.count,), layer=self.layer, role="bias", std=self.router().std)
        return (bias,) if self.router_bias else ()

    def shared_gate(self) -> Stack:
        shape, std = (1, self.experts.hidden), self.experts.stds[0]
        return (Weight(f"{self.name}.shared_gate.weight", shape, layer=self.layer, std=std),) * self.gates_shared

    def buffers(self) -> Stack:
        bias = Weight(f"{self.name}.router.expert_bias", (self.count,), layer=self.layer, role="buffer")
        return (bias,) * self.expert_bias

    def parameters(self) -> list[Stack]:
        mlps = [*self.experts.parameters(), *(self.shared.parameters() if self.shared else ())]
        return [(self.router(),), self.biases(), self.buffers(), *mlps, self.shared_gate()]

    def flops(self, length: int, causal: bool) -> float:
        return self.topk * self.experts.flops(length, causal) + (
            self.shared.flops(length, causal) if self.shared else 0
        )

    def stored(self, load: Load) -> float:
        """A routed token is stored on its way into an expert. Its weight is applied inside, so no output is."""
        routed, copies = _routing(load)
        visit = self.experts.hidden * load.operand_column * routed * copies + self.experts.stored(load)
        router = 3 * self.count * load.tokens * load.wide_element
        gated = self.gates_shared * self.experts.hidden * load.column
        return self.topk * visit + (router + gated) * routed + (self.shared.stored(load) if self.shared else 0)

    def working(self, load: Load) -> float:
        routed, copies = _routing(load)
        return self.topk * (self.experts.working(load) + self.experts.hidden * load.column * (routed * copies - 1))

    def sent(self, load: Load) -> Counter[str]:
        """A token goes once to each rank that has any of its experts, which are taken to be chosen at random."""
        ranks, (routed, copies) = load.layout.ep, _routing(load)
        held = Counter(len(part) for part in cut(self.count, ranks))
        missed = sum(count * math.comb(self.count - own, self.topk) for own, count in held.items())
        visited = ranks - missed / math.comb(self.count, self.topk)
        return Counter(EP=round(2 * visited * routed * copies * self.experts.hidden))


def _routing(load: Load) -> tuple[float, int]:
    """The share of the tokens that a rank routes, and the ranks that it sends each to for one expert."""
    return (1 / load.layout.tp, load.layout.etp) if load.layout.folded else (1, 1)
