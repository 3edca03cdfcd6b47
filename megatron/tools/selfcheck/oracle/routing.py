"""The oracle's routers: their choices, their losses and the experts' capacity."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron.batch import Batch
from megatron.config.moe import MoEConfig
from megatron.tools.selfcheck.oracle.examples import examples_of


@dataclass
class Routing:
    """What the routers saw in one global batch."""

    # A layer's mean over a micro-batch's tokens, without its coefficient, and the number of those tokens.
    terms: dict[str, list[tuple[Tensor, int]]] = field(default_factory=lambda: defaultdict(list))
    loads: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by the MoE layer's name


def route(moe: MoEConfig, name: str, logits: Tensor, bias: Tensor | None, batch: Batch, routing: Routing) -> Tensor:
    """Returns each token's weight for each expert, [batch, sequence, experts], and adds what it saw to `routing`."""
    k, experts = moe.moe_router_topk, logits.shape[-1]
    sigmoid = moe.moe_router_score_function == "sigmoid"
    scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
    ranking = scores if bias is None else scores + bias
    if moe.moe_router_num_groups and moe.moe_router_group_topk:
        ranking = ranking if sigmoid or moe.moe_router_pre_softmax or moe.moe_router_enable_expert_bias else logits
        best = moe.moe_router_group_score_topk or k // moe.moe_router_group_topk
        groups = ranking.chunk(moe.moe_router_num_groups, -1)
        totals = torch.stack([group.sort(descending=True).values[..., :best].sum(-1) for group in groups], -1)
        places = totals.argsort(descending=True, stable=True).argsort().repeat_interleave(experts // len(groups), -1)
        ranking = torch.where(places < moe.moe_router_group_topk, ranking, -math.inf)
    chosen = _best(ranking, k)
    weights = scores * chosen
    if k > 1 if sigmoid else not moe.moe_router_pre_softmax:
        weights = weights / weights.sum(-1, keepdim=True)
    weights = weights * (moe.moe_router_topk_scaling_factor or 1)

    examples = [[row * logits.shape[1] + position for position in at] for row, at in examples_of(batch)]
    real = sorted(place for example in examples for place in example)
    if moe.moe_aux_loss_coeff and moe.moe_router_load_balancing_type != "none" and real:
        # Equations 17 to 20 of the DeepSeek-V3 report. The counts know neither the bias nor the groups.
        top, shares = _best(scores, k).flatten(0, 1), (scores / scores.sum(-1, keepdim=True)).flatten(0, 1)
        by_example = moe.moe_router_load_balancing_type == "seq_aux_loss"
        pools = examples if by_example else [real]
        terms = [len(at) * experts / k * (top[at].mean(0) * shares[at].mean(0)).sum() for at in pools]
        key = "seq_load_balancing_loss" if by_example else "load_balancing_loss"
        routing.terms[key].append((torch.stack(terms).sum() / len(real), len(real)))
    if moe.moe_z_loss_coeff and real:
        routing.terms["z_loss"].append((logits.flatten(0, 1)[real].logsumexp(-1).square().mean(), len(real)))

    if moe.moe_expert_capacity_factor is not None:
        capacity, kept = math.ceil(len(real) * k / experts * moe.moe_expert_capacity_factor), chosen * 0
        for expert, column in enumerate(weights.flatten(0, 1).T.tolist()):
            kept.view(-1, experts)[_kept({at: column[at] for at in real if column[at]}, capacity), expert] = 1
        chosen, weights = kept, weights * kept
    routing.loads[name].append(chosen.flatten(0, 1)[real].sum(0))
    return weights


def _best(ranking: Tensor, k: int) -> Tensor:
    """1 for each token's k best experts, and 0 for the others. Of equal ones, the first is better."""
    return (ranking.argsort(descending=True, stable=True).argsort() < k).to(ranking.dtype)


def _kept(weights: dict[int, float], capacity: int) -> list[int]:
    """The tokens that an expert keeps. Weights within 2^-15 of the last that fits are equal, and go by their order."""
    if len(weights) <= capacity:
        return list(weights)
    last = sorted(weights.values())[-capacity]
    evened = {at: last if abs(weight - last) <= last * 2**-15 else weight for at, weight in weights.items()}
    return sorted(evened, key=lambda at: (-evened[at], at))[:capacity]
