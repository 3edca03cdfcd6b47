"""Full recompute, for all slices at once.

Forward keeps only each segment's input. Backward reruns a segment for every slice under the scheduler, collectives
included, so that the rerun and its backward overlap as the first run did.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from domino.link import Link
from domino.scheduler import Step, run, together

Segment = Callable[[Tensor, int], Step[Tensor]]
"""Takes a slice's activations and its index. Run twice, it must compute the same, dropout included."""

Keep = Callable[[Tensor, int], Callable[[], Tensor]]
"""Takes a tensor that backward needs, and its segment's index. The result gives the tensor back."""


def _in_place(x: Tensor, segment: int) -> Callable[[], Tensor]:
    return lambda: x


def recompute(
    segments: Sequence[Segment], xs: Sequence[Tensor], link: Link, stagger: bool, keep: Keep | None = None
) -> Step[list[Tensor]]:
    """Passes each slice of `xs` through the segments. In forward, slices do not wait for each other between them."""
    inputs: list[list[Callable[[], Tensor]]] = [[] for _ in segments]

    @torch.no_grad()  # for each of the generator's turns
    def flow(x: Tensor, index: int) -> Step[Tensor]:
        for number, segment in enumerate(segments):
            inputs[number].append((keep or _in_place)(x.detach(), number))
            x = yield from segment(x, index)
        return x

    outputs = yield from together([flow(x.detach(), index) for index, x in enumerate(xs)], link, stagger=stagger)
    return list(_Rerun.apply(outputs, (segments, inputs, link, stagger), *xs))


class _Rerun(torch.autograd.Function):
    """Joins the segments' outputs to their inputs in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], plan: tuple[Any, ...], *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.plan = plan
        return tuple(x.detach() for x in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        segments, inputs, link, stagger = ctx.plan
        for segment in reversed(segments):
            leaves = [kept().detach().requires_grad_() for kept in inputs.pop()]
            with torch.enable_grad():
                outputs = run([segment(x, index) for index, x in enumerate(leaves)], link, stagger=stagger)
            torch.autograd.backward(outputs, grads)
            grads = tuple(x.grad for x in leaves)
            del outputs
        return None, None, *grads
