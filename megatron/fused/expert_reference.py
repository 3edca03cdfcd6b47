"""The PyTorch definition of the experts' kernels, as reference.py has the others.

A *choice* is one of a token's k experts, and a *row* is a choice in the experts' order. An index one past the end
means none: a choice that was dropped or lies on another rank, or a row of padding.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from domino.linear import PLAIN
from domino.private import entry
from megatron.config.moe import MoEConfig

Scales = tuple[Tensor, Tensor] | None  # of two FP8 operands


class Rule(NamedTuple):
    """How logits become choices and weights."""

    topk: int
    scores: str  # sigmoid, softmax (of the chosen) or pre_softmax (of all)
    groups: tuple[int, int, int] | None  # how many, how many a token keeps, and the experts that make one's score
    factor: float

    @classmethod
    def of(cls, moe: MoEConfig) -> "Rule":
        early = moe.moe_router_pre_softmax and moe.moe_router_score_function == "softmax"
        scores = "pre_softmax" if early else moe.moe_router_score_function
        return cls(moe.moe_router_topk, scores, moe.expert_groups, moe.moe_router_topk_scaling_factor or 1.0)


class Order(NamedTuple):
    sources: Tensor  # [rows]: each one's choice, counted token by token
    places: Tensor  # [tokens, k]: each choice's row
    ends: Tensor  # int32: of each expert's rows. The last expert has the spare ones too.


def route(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's experts and their weights, [tokens, k], and each expert's count. `bias` only ranks the scores."""
    if rule.scores == "sigmoid":
        scores = logits.sigmoid()
        choices = _best(scores if bias is None else scores + bias, rule)[1]
        weights = scores.gather(1, choices)
        if rule.topk > 1:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    elif bias is not None:
        scores = logits.softmax(1)
        choices = _best(scores + bias, rule)[1]
        weights = scores.gather(1, choices) if rule.scores == "pre_softmax" else logits.gather(1, choices).softmax(1)
    elif rule.scores == "pre_softmax":
        weights, choices = _best(logits.softmax(1), rule)
    else:
        best, choices = _best(logits, rule)
        weights = best.softmax(1)
    return choices, weights if rule.factor == 1 else weights * rule.factor, count(choices, logits.shape[1])


def _best(ranks: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The top k, and their experts, within each token's best groups."""
    if rule.groups:
        groups, kept, scored = rule.groups
        grouped = ranks.unflatten(1, (groups, -1))
        scores = grouped.detach().topk(scored).values.sum(2)
        closed = torch.ones_like(scores, dtype=torch.bool).scatter_(1, _largest(scores, kept)[1], False)
        ranks = grouped.masked_fill(closed.unsqueeze(2), -math.inf).flatten(1)
    return _largest(ranks, rule.topk)


def _largest(ranks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns each row's `count` largest entries and their columns.

    Of equal entries it takes the first, as the kernel does. `topk` leaves that open, and bf16 logits often tie.
    """
    columns = ranks.detach().argsort(dim=1, descending=True, stable=True)[:, :count].clone()
    return ranks.gather(1, columns), columns


def count(keys: Tensor, bins: int) -> Tensor:
    """`bincount`, without its read of the largest value on the host. A key of `bins` is left out."""
    keys = keys.reshape(-1)
    return keys.new_zeros(bins + 1).scatter_add_(0, keys, torch.ones_like(keys))[:bins]


def sort(choices: Tensor, first: int, counts: Tensor, rows: int, multiple: int) -> Order:
    """A stable sort into `rows` rows, of the choices of the experts from `first` on, which have these `counts`.

    Each expert's rows start at a multiple of `multiple`. A count that is too high leaves rows of padding.
    """
    keys = choices.reshape(-1) - first
    keys, order = keys.masked_fill((keys < 0) | (keys > len(counts)), len(counts)).sort(stable=True)
    padding = -counts % multiple
    starts = F.pad((counts + padding).cumsum(0) - counts - padding, (0, 1), value=rows)
    at = (starts[keys] + torch.arange(len(keys), device=keys.device) - torch.searchsorted(keys, keys)).clamp(max=rows)
    sources = keys.new_full((rows + 1,), len(keys)).scatter_(0, at, order)[:rows]
    ends = F.pad((counts + padding).cumsum(0, dtype=torch.int32)[:-1], (0, 1), value=rows)
    return Order(sources, torch.empty_like(at).scatter_(0, order, at).view(choices.shape), ends)


def gather(x: Tensor, order: Order) -> Tensor:
    """Each row's token."""
    return F.pad(x, (0, 0, 0, 1)).index_select(0, order.sources // order.places.shape[1])


def combine(rows: Tensor, order: Order) -> Tensor:
    """The sum of each token's rows, which is the transpose of `gather`."""
    places = order.places.clamp(max=len(rows))
    return F.embedding_bag(places, F.pad(rows, (0, 0, 0, 1)), mode="sum", padding_idx=len(rows))


Move = Callable[[Tensor, Order], Tensor]


class _Moved(torch.autograd.Function):
    """Moves rows, and in backward moves their gradients back.

    PyTorch's own backward of a gather would add with atomics, and round bf16 after each term.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: tuple[Order, Move, Move]) -> Tensor:
        ctx.order, there, ctx.back = plan
        return there(x, ctx.order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.back(grad, ctx.order), None


moved = entry(_Moved)


def weighted(activation: Callable[..., Tensor], x: Tensor, weights: Tensor) -> Tensor:
    """The activation of each row, times its weight."""
    return activation(x) * weights.to(x.dtype)


def multiply(x: Tensor, weights: Tensor, ends: Tensor, bias: Tensor | None, scales: Scales, out: Tensor) -> Tensor:
    """Each expert's rows of `x`, times the transpose of its matrix, plus its bias. This reads `ends` on the host."""
    for expert, rows in _spans(ends):
        if scales:
            out[rows] = F.linear(x[rows].float(), weights[expert].float()) * (scales[0] * scales[1])
        else:
            torch.mm(x[rows], weights[expert].t(), out=out[rows])
        if bias is not None:
            out[rows] += bias[expert]
    return out


def add_products(into: Tensor, grad: Tensor, x: Tensor, ends: Tensor, scales: Scales) -> None:
    """Adds to each expert's matrix the transpose of its rows of `grad`, times its rows of `x`."""
    for expert, rows in _spans(ends):
        if scales:
            into[expert] += grad[rows].float().t() @ x[rows].float() * (scales[0] * scales[1])
        else:
            PLAIN.add_weight_grad(into[expert], grad[rows], x[rows])


def _spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    return ((expert, slice(*span)) for expert, span in enumerate(pairwise([0, *ends.tolist()])) if span[0] < span[1])


class ExpertKernels(NamedTuple):
    route: Callable[[Tensor, Tensor | None, Rule], tuple[Tensor, Tensor, Tensor]] = route
    sort: Callable[[Tensor, int, Tensor, int, int], Order] = sort
    gather: Move = gather
    combine: Move = combine
    multiply: Callable[[Tensor, Tensor, Tensor, Tensor | None, Scales, Tensor], Tensor] = multiply
    add_products: Callable[[Tensor, Tensor, Tensor, Tensor, Scales], None] = add_products
