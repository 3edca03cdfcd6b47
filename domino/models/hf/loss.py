"""Logits and cross-entropy from a vocabulary that is cut over the ranks.

Every rank goes on to compute the same loss, so it has the whole gradient of its own logits with no collective.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from domino.group import Group
from domino.models.layers import locate
from domino.private import entry
from domino.scheduler import Step


def gather(own: Tensor, group: Group, sizes: Sequence[int]) -> Step[Tensor]:
    """All ranks' `own`, joined along the last dim."""
    pending = group.all_gather(own.detach().flatten(0, -2), sizes, 1)
    yield
    return _gathered(own, pending.wait().unflatten(0, own.shape[:-1]), sum(sizes[: group.rank]))


def cross_entropy(logits: Tensor, labels: Tensor, group: Group, sizes: Sequence[int]) -> Step[Tensor]:
    """Each token's loss. Ranks exchange two numbers a token: their logits' log-sum-exp, and the label's logit."""
    own = _summary(logits, *locate(labels.unsqueeze(-1), sum(sizes[: group.rank]), sizes[group.rank]))
    del logits
    both = yield from gather(own, group, [2] * group.size)
    return both[..., 0::2].logsumexp(-1) - both[..., 1::2].sum(-1)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, whole: Tensor, start: int) -> Tensor:
        ctx.span = start, own.shape[-1]
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise ValueError("a parallel model has no second derivatives: leave out create_graph=True")
        return grad.narrow(-1, *ctx.span), None, None


class _Summary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, elsewhere: Tensor) -> Tensor:
        logs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        ctx.save_for_backward(logs, labels, elsewhere)
        target = logits.gather(-1, labels).to(logs.dtype)
        return torch.cat([target - logs.gather(-1, labels), target.masked_fill(elsewhere, 0)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logs, labels, elsewhere = ctx.saved_tensors
        of_sum, of_target = grad.split(1, -1)
        return logs.exp().mul_(of_sum).scatter_add_(-1, labels, of_target.masked_fill(elsewhere, 0)), None, None


_gathered, _summary = entry(_Gathered), entry(_Summary)
