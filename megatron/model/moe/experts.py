"""This rank's experts: one gather into their order, grouped matmuls, and one sum back. The host reads nothing.

A choice's weight multiplies the activation. That is narrower than the output in most models, and is stored anyway.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from domino import Step
from domino.fp8 import Fp8Matmuls
from domino.linear import Operand, linears
from domino.recompute import remade
from domino.slices import share
from megatron.fused.expert_reference import Order, moved
from megatron.fused.grouped_linear import Grouped, GroupedFp8
from megatron.model.balance import Attach
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context
from megatron.model.mlp import MLP
from megatron.spec.mlp import MlpSpec

FP8_ROWS = 16  # an expert's rows start at a multiple of this, since a weight's gradient reads FP8 along them

Sums = Callable[[slice | None], Tensor]  # the last matmul: computes some columns of the result, or all


class Experts(MLP):
    def __init__(self, builder: ModelBuilder, spec: MlpSpec) -> None:
        super().__init__(builder, spec)
        self.own = share(spec.experts or 0, builder.mesh.position.ep, builder.mesh.position.ep_rank)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        choices: Tensor,
        weights: Tensor,
        counts: Tensor,
        most: int,
        context: Context,
        seed: Tensor | None,
    ) -> Step[Sums]:
        """The weighted sum of each token's outputs from these experts. They have `counts` choices, `most` in all."""
        builder, kernels, each = self._builder, self._builder.kernels.experts, self._builder.kernels.matmuls
        multiple = FP8_ROWS if isinstance(each, Fp8Matmuls) else 1
        rows = -(-(most + (multiple - 1) * len(self.own)) // multiple) * multiple
        order = kernels.sort(choices, self.own.start, counts, rows, multiple)
        matmuls = (
            GroupedFp8(order.ends, kernels, each) if isinstance(each, Fp8Matmuls) else Grouped(order.ends, kernels)
        )
        one_by_one = Order(order.sources, order.places.view(-1, 1), order.ends)
        factors = moved(weights.reshape(-1, 1), (one_by_one, kernels.gather, kernels.combine))
        x = moved(x, (order, kernels.gather, kernels.combine))

        context.module = "expert_fc1"
        (x,) = linears(Operand(x, seed=seed), [self.up.affine], builder.mesh.link, matmuls)
        context.module = "moe_act"
        hidden = remade(self._activated(x, factors)._replace(seed=seed))
        del x
        if builder.overlap.pauses_between_matmuls:
            yield

        def sums(outputs: slice | None) -> Tensor:
            used = matmuls if outputs is None else Grouped(order.ends, kernels, outputs)
            context.module = "expert_fc2" if hidden.before is None else "moe_act"
            down = [self.down.affine._replace(bias=None)]
            (x,) = linears(hidden, down, builder.mesh.link, used, unread=context.residual.unread)
            context.module = ""
            x = moved(x, (order, kernels.combine, kernels.gather))
            if (bias := self.down.affine.bias) is None:
                return x
            count = len(self.own)
            columns = (choices - self.own.start + 1).clamp(0, count + 1)  # the first and the last are other ranks'
            shares = weights.new_zeros(len(x), count + 2).scatter(1, columns, weights)[:, 1:-1]
            return torch.addmm(x, shares.to(x.dtype), bias.view(count, -1)[:, outputs or slice(None)])

        return sums

    def _activated(self, x: Tensor, factors: Tensor) -> Operand:
        weighted = partial(self._builder.kernels.weighted, self._activation)
        if not self._redoes_activation:
            return Operand(weighted(x, factors))
        leaf = factors.detach().requires_grad_()  # the matmul's backward fills its gradient, as it runs this again
        return Operand(Attach.apply(x, factors, lambda: leaf.grad), lambda x: weighted(x, leaf))
