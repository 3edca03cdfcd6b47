"""A router's scores, groups, top k, weights and counts in one launch, and one more for backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from domino.fused.common import blocks, launch, load, power_of_2, program
from domino.private import entry
from megatron.fused import expert_reference
from megatron.fused.expert_reference import Rule

TILE = 1024  # logits of a program


@triton.jit
def _softmax(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.where(inside, x, float("-inf"))
    powers = tl.exp(x - tl.max(x, 1, keep_dims=True))
    return powers / tl.sum(powers, 1, keep_dims=True)


@triton.jit
def _best(ranks: tl.tensor, left: tl.tensor, column: tl.tensor) -> Any:
    """The largest of those `left`, and the first column that has it. NaN ranks highest, so there always is one."""
    ranks = tl.where(left, tl.where(ranks == ranks, ranks, float("inf")), float("-inf"))
    best = tl.max(ranks, 1, keep_dims=True)
    return best, tl.min(tl.where(left & (ranks == best), column, 2**30), 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    ranks: tl.tensor, left: tl.tensor, column: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """`GROUPS` is a `Rule`'s."""
    group, totals = column // (EXPERTS // GROUPS[0]), tl.zeros_like(ranks)
    for each in range(GROUPS[0]):
        members = left & (group == each)
        for _ in range(GROUPS[2]):
            best, index = _best(ranks, members, column)
            totals, members = tl.where(group == each, totals + best, totals), members & (column != index)
    closed = left
    for _ in range(GROUPS[1]):
        closed &= group != _best(totals, closed, column)[1] // (EXPERTS // GROUPS[0])
    return left & ~closed


@triton.jit(do_not_specialize=["tokens"])
def _route(
    LOGITS: tl.tensor,
    BIAS: tl.tensor,
    CHOICES: tl.tensor,
    WEIGHTS: tl.tensor,
    COUNTS: tl.tensor,
    tokens: tl.int64,
    K: tl.constexpr,
    SCORES: tl.constexpr,
    GROUPS: tl.constexpr,
    FACTOR: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    row, column = program(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    slot, left = tl.arange(0, SLOTS)[None, :], tl.broadcast_to(column < EXPERTS, (ROWS, COLUMNS))
    scores = load(LOGITS + row * EXPERTS + column, left & (row < tokens))
    if SCORES == "sigmoid":
        scores = tl.sigmoid(scores)
    elif SCORES == "pre_softmax":
        scores = _softmax(scores, left)
    ranks = scores
    if BIAS is not None:
        if SCORES == "softmax":  # the bias is added to probabilities, and these scores are still logits
            ranks = _softmax(scores, left)
        ranks += load(BIAS + column, column < EXPERTS)
    if GROUPS is not None:
        left = _in_best_groups(ranks, left, column, EXPERTS, GROUPS)

    before, choices, weights = left, tl.zeros((ROWS, SLOTS), tl.int32), tl.zeros((ROWS, SLOTS), tl.float32)
    for each in range(K):
        index = _best(ranks, left, column)[1]
        score = tl.sum(tl.where(column == index, scores, 0.0), 1, keep_dims=True)
        choices, weights = tl.where(slot == each, index, choices), tl.where(slot == each, score, weights)
        left &= column != index
    if SCORES == "softmax":
        weights = _softmax(weights, slot < K)
    elif SCORES == "sigmoid" and K > 1:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    tl.store(CHOICES + row * K + slot, choices, (row < tokens) & (slot < K))
    tl.store(WEIGHTS + row * K + slot, weights * FACTOR, (row < tokens) & (slot < K))
    counts = tl.sum((before & ~left & (row < tokens)).to(tl.int64), 0, keep_dims=True)
    tl.atomic_add(COUNTS + column, counts, column < EXPERTS, sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def _route_back(
    LOGITS: tl.tensor,
    CHOICES: tl.tensor,
    WEIGHTS: tl.tensor,
    GRAD: tl.tensor,
    OUT: tl.tensor,
    tokens: tl.int64,
    K: tl.constexpr,
    SCORES: tl.constexpr,
    FACTOR: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = program(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < EXPERTS)
    shares, terms = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for each in range(K):
        at = row * K + each
        chosen, weight = column == tl.load(CHOICES + at, row < tokens, 0), load(WEIGHTS + at, row < tokens)
        shares = tl.where(chosen, weight / FACTOR, shares)
        terms = tl.where(chosen, weight * load(GRAD + at, row < tokens), terms)
    if SCORES == "pre_softmax":
        shares = _softmax(load(LOGITS + row * EXPERTS + column, inside), column < EXPERTS)
    if SCORES != "sigmoid" or K > 1:  # the shares add up to 1
        terms -= shares * tl.sum(terms, 1, keep_dims=True)
    if SCORES == "sigmoid":
        terms *= tl.sigmoid(-load(LOGITS + row * EXPERTS + column, inside))
    tl.store(OUT + row * EXPERTS + column, terms, inside)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, ...]:
        logits, (tokens, experts), columns = logits.contiguous(), logits.shape, power_of_2(logits.shape[1])
        choices, weights = logits.new_empty(tokens, rule.topk, dtype=torch.int64), logits.new_empty(tokens, rule.topk)
        counts, sizes = choices.new_zeros(experts), (experts, max(1, TILE // columns), columns)
        grid = (blocks(tokens, sizes[1]),)
        launch(_route, grid, logits, bias, choices, weights, counts, tokens, *rule, *sizes, power_of_2(rule.topk))
        ctx.plan = grid, (tokens, rule.topk, rule.scores, rule.factor, *sizes)
        ctx.save_for_backward(logits, choices, weights)
        ctx.set_materialize_grads(False)
        return choices, weights, counts

    @staticmethod
    def backward(ctx: Any, _: None, grad: Tensor, __: None) -> tuple[Tensor, None, None]:
        (grid, rest), saved = ctx.plan, ctx.saved_tensors
        launch(_route_back, grid, *saved, grad.contiguous(), out := torch.empty_like(saved[0]), *rest)
        return out, None, None


_routed = entry(_Route)


def route(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor, Tensor]:
    """A router that was asked for float64 keeps it."""
    return (_routed if logits.dtype == torch.float32 else expert_reference.route)(logits, bias, rule)
