"""A mixture of experts: its router, its experts and its shared one."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from domino.slices import cut, share
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.spec.mlp import MlpSpec
from megatron.spec.mlp import describe as describe_mlp
from megatron.spec.sublayers import Redone, Site, Sublayer
from megatron.spec.weights import Stack, Weight
from megatron.spec.work import EXPERT_OPERATORS, ROUTER, SORTING, STALLED_OPERATORS, Work
from megatron.spec.workload import Workload

LEAST_MARGIN = 1 / 32  # of the experts' buffers inside CUDA graphs, over the largest count that has been seen


def with_margin(count: float, margin: float = LEAST_MARGIN) -> int:
    """Returns the rows of a buffer for a largest `count`, with two standard deviations of a random router on top."""
    return 16 * max(math.ceil((count * (1 + margin) + 2 * math.sqrt(count)) / 16), 1)


@dataclass(frozen=True)
class MoeSpec(Sublayer):
    experts: MlpSpec
    shared: MlpSpec | None
    count: int
    topk: int
    expert_bias: bool
    router_bias: bool
    gates_shared: bool

    module = "megatron.model.moe:MoE"
    place = "mlp"
    routes = True
    recomputable = "moe", "moe_act", "shared_experts"

    @property
    def inner_width(self) -> int:
        return self.experts.width

    def router(self) -> Weight:
        shape, std = (self.count, self.experts.hidden), self.experts.stds[0]
        return Weight(f"{self.name}.router.weight", shape, layer=self.layer, std=std)

    def biases(self) -> Stack:
        """Unlike other biases, the router's starts at random, as in Megatron."""
        bias = Weight(f"{self.name}.router.bias", (self.count,), layer=self.layer, role="bias", std=self.router().std)
        return (bias,) if self.router_bias else ()

    def shared_gate(self) -> Stack:
        if not self.gates_shared:
            return ()
        shape, std = (1, self.experts.hidden), self.experts.stds[0]
        return (Weight(f"{self.name}.shared_gate.weight", shape, layer=self.layer, std=std),)

    def buffers(self) -> Stack:
        bias = Weight(f"{self.name}.router.expert_bias", (self.count,), layer=self.layer, role="buffer")
        return (bias,) if self.expert_bias else ()

    def parameters(self) -> list[Stack]:
        mlps = [*self.experts.parameters(), *(self.shared.parameters() if self.shared else ())]
        return [(self.router(),), self.biases(), self.buffers(), *mlps, self.shared_gate()]

    def flops(self, length: int, causal: bool) -> float:
        return self.topk * self.experts.flops(length, causal) + (
            self.shared.flops(length, causal) if self.shared else 0
        )

    def stored(self, workload: Workload) -> float:
        """A routed token is stored on its way into an expert. Its weight is applied inside, so no output is."""
        routed, copies = _routing(workload)
        visit = self.experts.hidden * workload.operand_column * routed * copies + self.experts.stored(workload)
        return self._rows(workload) * visit + self._stored_by_router(workload) + self._stored_by_shared(workload)

    def _stored_by_router(self, workload: Workload) -> float:
        return 3 * self.count * self.tokens(workload) * workload.wide_element

    def _stored_by_shared(self, workload: Workload) -> float:
        gated = self.experts.hidden * self.tokens(workload) * workload.element if self.gates_shared else 0
        return self.shared.stored(workload) + gated if self.shared else 0

    def keeps_input(self, workload: Workload) -> bool:
        """The router reads the whole normed input, which is therefore stored unless the router runs again."""
        return not (self.reruns(workload.config) or self.reruns_router(workload.config, workload.layout))

    def reruns(self, config: Config) -> bool:
        return config.parallel.recomputes("moe")

    def reruns_router(self, config: Config, layout: Layout) -> bool:
        """A recomputed norm takes the router with it, except where that would cost one more gather."""
        sharding = config.parallel.activation_sharding if layout.tp > 1 else "none"
        return config.parallel.recomputes_norms and (sharding == "none" or (sharding == "sequence" and layout.folded))

    def reruns_shared(self, config: Config) -> bool:
        return self.shared is not None and config.parallel.recomputes("shared_experts")

    def redone(self, workload: Workload) -> Redone:
        """A rerun of the whole ends before the experts' last matmul, so tokens travel to them but not back."""
        config, gated = workload.config, self.experts.gated
        shared = self.shared.width / (self.shared.width + self.topk * self.experts.width) if self.shared else 0
        if self.reruns(config):
            matmuls, modules = shared + (1 - shared) * (1 + gated) / (2 + gated), (*self.stored_by_module(workload),)
            return Redone(self.stored(workload), matmuls, between=0.5, sent=0.5, modules=modules)
        router = self._stored_by_router(workload) if self.reruns_router(config, workload.layout) else 0
        if self.reruns_shared(config):
            return Redone(router + self._stored_by_shared(workload), shared, between=0.2)
        return Redone(router, between=0.1 if router else 0)

    def stored_by_module(self, workload: Workload) -> dict[str, float]:
        (routed, copies), rows, mlp = _routing(workload), self._rows(workload), self.experts
        activated = 0 if mlp.redoes_activation(workload.config) else workload.part(mlp.width) * workload.operand_column
        return {
            "expert_fc1": rows * mlp.hidden * workload.operand_column * routed * copies,
            "moe_act": rows * (mlp.stored(workload) - activated),
            "expert_fc2": rows * activated,
        }

    def working(self, workload: Workload) -> float:
        routed, copies = _routing(workload)
        return self._rows(workload) * (
            self.experts.working(workload) + self.experts.hidden * workload.column * (routed * copies - 1)
        )

    def last_matmul_share(self, hidden: int) -> float:
        return self.topk * super().last_matmul_share(hidden)

    def sent(self, workload: Workload) -> Counter[str]:
        """A token goes once to each rank that has any of its experts, which are taken to be chosen at random."""
        ranks, (routed, copies) = workload.layout.ep, _routing(workload)
        held = Counter(len(part) for part in cut(self.count, ranks))
        missed = sum(count * math.comb(self.count - own, self.topk) for own, count in held.items())
        each = min(_padded(1 - missed / ranks / math.comb(self.count, self.topk), workload), 1)
        return Counter(EP=round(2 * each * ranks * routed * copies * self.experts.hidden))

    def _rows(self, workload: Workload) -> float:
        """Returns the rows of the experts' buffers for each token. Only the matmuls skip their padding."""
        copies = _routing(workload)[1]
        return _padded(self.topk * copies, workload) / copies

    def expert_tokens(self, workload: Workload) -> float:
        """Returns the number of tokens that each expert gets, if all are evenly loaded."""
        senders = workload.layout.size(workload.layout.dispatch_axes)
        return self.tokens(workload) * senders * self.topk / self.count

    def add_work(self, work: Work) -> None:
        workload, layout, mlp = work.workload, work.workload.layout, self.experts
        tokens, senders, fp8 = (
            self.tokens(workload),
            layout.size(layout.dispatch_axes),
            bool(workload.config.compute.fp8_format),
        )
        held, width = len(share(self.count, layout.ep, 0)), len(share(mlp.width, layout.etp, 0))
        for rows, columns in (((1 + mlp.gated) * width, mlp.hidden), (mlp.hidden, width)):
            work.multiply(held * rows, columns, self.expert_tokens(workload), fp8=fp8, stacked=held)
            if not workload.fused:
                # A matmul then takes one expert at a time. A GPU has a grouped one for all but the weights' gradients.
                work.operators += EXPERT_OPERATORS * (1 if workload.gpu else 3) * held * workload.slices
        work.run(ROUTER, self.count * tokens * workload.wide_element)
        work.run(SORTING, tokens * senders / layout.ep * self._rows(workload) * mlp.hidden * workload.element, times=2)
        if senders > 1:
            work.run(SORTING, self.sent(workload)["EP"] / 2 * workload.column, times=2)
        if not workload.fused or (
            senders > 1 and workload.slices == 1 and not workload.replayed
        ):  # a graph reads no counts
            work.stalled = STALLED_OPERATORS * workload.slices
        mlp.add_work(work, self._rows(workload))
        if self.shared:
            self.shared.add_work(work)


def describe(site: Site) -> MoeSpec:
    moe, name, mlp, shared = site.moe, site.name("moe"), describe_mlp(site), None
    assert moe.num_experts
    experts = replace(mlp, name=f"{name}.experts", width=moe.moe_ffn_hidden_size or mlp.width, experts=moe.num_experts)
    if width := moe.moe_shared_expert_intermediate_size:
        shared = replace(mlp, name=f"{name}.shared", width=width, shared_expert=True)
    routing = moe.num_experts, moe.moe_router_topk, moe.moe_router_enable_expert_bias, moe.moe_router_bias
    return MoeSpec(name, site.layer, experts, shared, *routing, moe.moe_shared_expert_gate and shared is not None)


def _padded(rows: float, workload: Workload) -> float:
    """Takes rows for each token that a rank routes, and adds the margin that a CUDA graph's fixed buffers have."""
    if not workload.replayed or workload.layout.size(workload.layout.dispatch_axes) == 1:
        return rows
    tokens = workload.tokens * _routing(workload)[0] / workload.slices
    return with_margin(rows * tokens) / tokens


def _routing(workload: Workload) -> tuple[float, int]:
    """The share of the tokens that a rank routes, and the ranks that it sends each to for one expert."""
    return (1 / workload.layout.tp, workload.layout.etp) if workload.layout.folded else (1, 1)
