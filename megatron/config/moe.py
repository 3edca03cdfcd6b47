"""The experts of a model, and how tokens are routed to them."""

from dataclasses import dataclass, replace
from typing import Literal

from megatron.config.effects import NOTHING, TENSORS, Effect
from megatron.config.flag import LARGEST_FLOAT, flag
from megatron.config.model import WIDEST, parse_layer_pattern

EXPERTS = Effect("tensors", when=lambda m: m.num_experts)
EXPERT_WIDTH = replace(EXPERTS, meaning=lambda m: m.moe_ffn_hidden_size or m.mlp_width)
EXPERT_LAYERS = Effect(
    "tensors",
    lambda m: tuple(int(m.has_experts(i)) for i in range(m.num_layers)),
    when=lambda m: m.num_experts and not m.hybrid_layer_pattern,
)
ROUTING = replace(EXPERTS, on="logits")
ROUTER_SCALE = replace(ROUTING, meaning=lambda m: m.moe_router_topk_scaling_factor or 1)
GROUPS = replace(ROUTING, meaning=lambda m: m.expert_groups or False)
SHARED_GATE = replace(EXPERTS, when=lambda m: m.num_experts and m.moe_shared_expert_intermediate_size)
PRE_SOFTMAX = replace(ROUTING, when=lambda m: m.num_experts and m.moe_router_score_function == "softmax")


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """Mixture of experts"""

    num_experts: int | None = flag(None, "Experts in each MoE layer. 0 is a dense model.", TENSORS, least=0, most=2**14)
    moe_router_topk: int = flag(2, "Experts that each token visits.", ROUTING, least=1)
    moe_ffn_hidden_size: int | None = flag(
        None, "Width of an expert. Default: the MLP's.", EXPERT_WIDTH, least=1, most=WIDEST
    )
    moe_layer_freq: int | tuple[int, ...] = flag(
        1, "N: every Nth layer from 0 has experts. Or a list of 0 and 1.", EXPERT_LAYERS, parse=parse_layer_pattern
    )
    moe_shared_expert_intermediate_size: int | None = flag(
        None, "Width of an MLP that every token visits too.", EXPERTS, least=1, most=WIDEST
    )
    moe_shared_expert_gate: bool = flag(False, "Weight that MLP's output by a sigmoid of the token.", SHARED_GATE)
    moe_router_load_balancing_type: Literal["aux_loss", "seq_aux_loss", "none"] = flag(
        "aux_loss", "Balancing loss.", NOTHING
    )
    moe_aux_loss_coeff: float = flag(0.0, "Weight of the balancing loss.", NOTHING, least=0)
    moe_z_loss_coeff: float | None = flag(None, "Weight of the router's z-loss.", NOTHING, least=0)
    moe_router_pre_softmax: bool = flag(
        False, "Softmax over all experts, then the top k, not renormalised.", PRE_SOFTMAX
    )
    moe_router_score_function: Literal["softmax", "sigmoid"] = flag(
        "softmax", "Turns router logits into scores.", ROUTING
    )
    moe_router_topk_scaling_factor: float | None = flag(
        None, "Multiply the chosen experts' weights by this.", ROUTER_SCALE, above=0
    )
    moe_router_num_groups: int | None = flag(
        None, "Cut the experts into this many consecutive groups.", GROUPS, least=1
    )
    moe_router_group_topk: int | None = flag(None, "A token's experts come from its best N groups.", GROUPS, least=1)
    moe_router_group_score_topk: int | None = flag(
        None, "A group scores the sum of its best N experts. Default: top-k / group top-k.", GROUPS, least=1
    )
    moe_router_bias: bool = flag(
        False, "A trained bias on the router's logits. It is on unless --disable-bias-linear.", EXPERTS
    )
    moe_router_dtype: Literal["fp32", "fp64"] | None = flag(None, "Type of the router's matmul.", NOTHING)
    moe_router_enable_expert_bias: bool = flag(False, "Balance by a bias on the scores that pick experts.", EXPERTS)
    moe_router_bias_update_rate: float = flag(1e-3, "Step of that bias per iteration.", NOTHING, least=0)
    moe_router_force_load_balancing: bool = flag(False, "Route at random, and so evenly. For timing only.", NOTHING)
    moe_expert_capacity_factor: float | None = flag(
        None, "Drop tokens past this multiple of an expert's fair share.", NOTHING, above=0, most=LARGEST_FLOAT
    )

    @property
    def expert_groups(self) -> tuple[int, int, int] | None:
        """The groups, how many a token keeps, and how many experts make a group's score. None if it keeps all."""
        groups, kept = self.moe_router_num_groups, self.moe_router_group_topk
        if not groups or not kept or kept == groups:
            return None
        return groups, kept, self.moe_router_group_score_topk or self.moe_router_topk // kept

    @property
    def balancing_loss(self) -> str | None:
        """Returns "aux_loss" or "seq_aux_loss", or None if no such loss counts."""
        kind = self.moe_router_load_balancing_type
        return kind if self.moe_aux_loss_coeff and kind != "none" else None

    def has_experts(self, layer: int) -> bool:
        if not self.num_experts:
            return False
        every = self.moe_layer_freq
        return layer % every == 0 if isinstance(every, int) else bool(every[layer])

    def problems(self) -> list[str]:
        if self.num_experts is None:
            return []
        found = []
        softmax = self.moe_router_score_function == "softmax"
        if self.moe_router_topk > self.num_experts:
            found.append(
                f"--moe-router-topk {self.moe_router_topk} is above --num-experts {self.num_experts}; lower it."
            )
        if self.moe_router_topk == 1 and softmax and not self.moe_router_pre_softmax:
            found.append(
                "--moe-router-topk 1 needs --moe-router-pre-softmax: a softmax over one expert is always 1, "
                "so the router would not learn."
            )
        if isinstance(self.moe_layer_freq, tuple) and not any(self.moe_layer_freq):
            found.append("--moe-layer-freq gives no layer experts; put a 1 in it, or drop --num-experts.")
        return found + self._group_problems(self.num_experts)

    def _group_problems(self, experts: int) -> list[str]:
        groups, kept, topk = self.moe_router_num_groups, self.moe_router_group_topk, self.moe_router_topk
        if not kept:
            return []
        if not groups:
            return ["--moe-router-group-topk has no groups to choose from; give --moe-router-num-groups."]
        if experts % groups:
            return [f"--moe-router-num-groups {groups} must divide --num-experts {experts}; change one."]
        size = experts // groups
        if not topk / size <= kept <= groups:
            return [
                f"--moe-router-group-topk {kept} must be at most the {groups} groups, and leave --moe-router-topk "
                f"{topk} experts to choose from; use {-(-topk // size)} to {groups}."
            ]
        if self.expert_groups and not 1 <= (scored := self.expert_groups[2]) <= size:
            return [f"A group of {size} would score its best {scored}; give --moe-router-group-score-topk 1 to {size}."]
        return []
