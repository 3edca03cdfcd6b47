"""An RMSNorm of each group of columns together with its SiLU gate, in one pass each way.

A program takes one group of some tokens, in several steps, and so adds up its own part of the gain's gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from domino.fused.common import blocks, launch, load, power_of_2, program
from domino.private import entry

TILE = 2048  # elements of a step
BAND = 16  # the fewest tokens of a program


@triton.jit
def _gated_norm(
    X: tl.tensor,
    GATE: tl.tensor,
    GAIN: tl.tensor,
    GRAD: tl.tensor,
    OUT: tl.tensor,
    GATE_GRAD: tl.tensor,
    PARTIAL: tl.tensor,
    tokens: tl.int64,
    EPSILON: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    GROUPS: tl.constexpr,
    GAINS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Forward, or with `GRAD`, backward."""
    group, column = program(1), tl.arange(0, BLOCK)[None, :]
    gain = load(GAIN + group % GAINS * WIDTH + column, column < WIDTH)
    gain_grad = tl.zeros((TOKENS, BLOCK), tl.float32)
    for step in range(STEPS):
        token = ((program(0) * STEPS + step) * TOKENS + tl.arange(0, TOKENS))[:, None]
        at, inside = (token * GROUPS + group) * WIDTH + column, (token < tokens) & (column < WIDTH)
        x, z = load(X + at, inside), load(GATE + at, inside)
        sigmoid = tl.sigmoid(z)
        before, after = z * sigmoid if GATE_FIRST else 1.0, 1.0 if GATE_FIRST else z * sigmoid
        gated = x * before
        scale = 1 / tl.sqrt(tl.sum(gated * gated, 1)[:, None] / WIDTH + EPSILON)
        normed = gated * scale
        if GRAD is None:
            tl.store(OUT + at, normed * gain * after, inside)
        else:
            grad = load(GRAD + at, inside)
            gain_grad += grad * after * normed
            normed_grad = grad * after * gain
            gated_grad = scale * (normed_grad - normed * (tl.sum(normed_grad * normed, 1)[:, None] / WIDTH))
            silu_grad = gated_grad * x if GATE_FIRST else grad * normed * gain
            tl.store(OUT + at, gated_grad * before, inside)
            tl.store(GATE_GRAD + at, silu_grad * sigmoid * (1 + z * (1 - sigmoid)), inside)
    if GRAD is not None:
        own = PARTIAL + (program(0) * GROUPS + group) * WIDTH + column
        tl.store(own, tl.sum(gain_grad, 0)[None, :], column < WIDTH)


def _pass(x: Tensor, gate: Tensor, gain: Tensor, grad: Tensor | None, plan: tuple[int, float, bool]) -> list[Any]:
    width, *settings = plan
    block, groups = power_of_2(plan[0]), x.shape[1] // plan[0]
    rows = max(1, TILE // block)
    steps = max(1, BAND // rows)
    grid = blocks(len(x), rows * steps), groups
    results: list[Any] = [torch.empty_like(x), None, None]
    if grad is not None:
        results[1:] = torch.empty_like(gate), x.new_empty(grid[0], x.shape[1], dtype=torch.float32)
    sizes = groups, len(gain) // plan[0], width, rows, steps, block
    warps = min(max(block // 512, 4), 16)
    launch(_gated_norm, grid, x, gate, gain, grad, *results, len(x), *settings, *sizes, num_warps=warps)
    return results


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, gain: Tensor, width: int, epsilon: float, first: bool) -> Tensor:
        x, gate, ctx.plan = x.contiguous(), gate.contiguous(), (width, epsilon, first)
        ctx.save_for_backward(x, gate, gain)
        return _pass(x, gate, gain, None, ctx.plan)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, gain = ctx.saved_tensors
        x_grad, gate_grad, partial = _pass(x, gate, gain, grad.contiguous(), ctx.plan)
        return x_grad, gate_grad, partial.view(-1, len(gain)).sum(0), None, None, None


gated_norm = entry(_GatedNorm)
