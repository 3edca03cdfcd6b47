"""xIELU (Huang and Schlag, 2024): a parabola above 0 and an integral of ELU below it, each with a trained factor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.parallel.layers import Parameters
from megatron.spec.mlp import XIELU_EDGE, XIELU_SLOPE


class Xielu(Parameters):
    """The xIELU activation, whose weight is its two factors before a softplus.

    Each TP rank finds its own columns' part of the gradient.
    """

    def forward(self, x: Tensor) -> Tensor:
        return _Xielu.apply(x, F.softplus(self.weight.to(torch.promote_types(x.dtype, torch.float32))))


class _Xielu(torch.autograd.Function):
    """Works in the factors' type, and stores only its input, where autograd would store five tensors of that size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(x, factors)
        wide = x.to(factors.dtype)
        below = wide.clamp(max=XIELU_EDGE).expm1_().sub_(wide).mul_(factors[1] + XIELU_SLOPE)
        return torch.where(x > 0, wide.square().mul_(factors[0]), below).add_(wide, alpha=XIELU_SLOPE).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, factors = ctx.saved_tensors
        wide, positive = x.to(factors.dtype), x > 0
        above, curve = wide.relu(), wide.clamp(max=XIELU_EDGE).expm1_()
        sums = [above.square().mul_(grad).sum(), (curve - wide).masked_fill_(positive, 0).mul_(grad).sum()]
        below = curve.masked_fill_(wide > XIELU_EDGE, -1).mul_(factors[1] + XIELU_SLOPE)
        slope = torch.where(positive, above.mul_(2 * factors[0]), below).add_(XIELU_SLOPE)
        return slope.mul_(grad).to(x.dtype), torch.stack(sums)
