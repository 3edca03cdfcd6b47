"""Full recompute, for all slices at once.

Forward keeps only each segment's input. Backward reruns a segment for every slice under the scheduler, collectives
included, so that the rerun and its backward overlap as the first run did.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from domino.scheduler import Step

Segment = Callable[[Tensor, int], Step[Tensor]]
"""Takes a slice's activations and its index. Run twice, it must compute the same, dropout included."""

Run = Callable[[Sequence[Step[Tensor]]], list[Tensor]]


def recompute(segments: Sequence[Segment], xs: Sequence[Tensor], run: Run) -> list[Tensor]:
    """Passes each slice of `xs` through the segments. In forward, slices do not wait for each other between them."""
    return list(_Recompute.apply(segments, run, *xs))


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segments: Sequence[Segment], run: Run, *xs: Tensor) -> tuple[Tensor, ...]:
        inputs: list[list[Tensor]] = [[] for _ in segments]

        def flow(x: Tensor, index: int) -> Step[Tensor]:
            for segment, kept in zip(segments, inputs):
                kept.append(x.detach())
                x = yield from segment(x, index)
            return x

        ctx.plan = segments, run, inputs
        return tuple(run([flow(x, index) for index, x in enumerate(xs)]))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        segments, run, inputs = ctx.plan
        for segment in reversed(segments):
            leaves = [x.requires_grad_() for x in inputs.pop()]
            with torch.enable_grad():
                outputs = run([segment(x, index) for index, x in enumerate(leaves)])
            torch.autograd.backward(outputs, grads)
            grads = tuple(x.grad for x in leaves)
            del outputs
        return None, None, *grads
