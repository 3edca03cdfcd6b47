"""The embedding, cut over TP by vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domino import Step
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context
from megatron.parallel.layers import Table


class Embedding(nn.Module):
    def __init__(self, builder: ModelBuilder, words: Table | None = None) -> None:
        super().__init__()
        self._builder, spec, mesh = builder, builder.spec.embedding, builder.mesh
        self.words, self.positions = words or Table(mesh.position.place([spec.words])[0], mesh, builder.dtype), None
        if spec.positions is not None:
            (own,) = mesh.position.place([spec.positions])
            assert own.columns is not None
            self._margins = own.columns.start, own.shape[1] - own.columns.stop
            self.positions = Table(own, mesh, builder.dtype)

    def forward(self, tokens: Tensor, context: Context, site: str = "embedding") -> Step[Tensor]:
        x = self.words(tokens)
        if (scale := self._builder.model.embedding_multiplier) != 1:
            x = x * scale
        if self.positions is not None:
            x = x + F.pad(self.positions(context.tokens_of(context.shared.batch.position_ids)), self._margins)
        x = yield from context.residual.collect(x)
        x = context.dropout(x.to(self._builder.stream_dtype), site)
        if torch.is_grad_enabled() and not x.requires_grad:
            return _BackwardEnds.apply(x, x.new_empty(0).requires_grad_())
        return x


class _BackwardEnds(torch.autograd.Function):
    """Makes a frozen embedding's output ask for a gradient, and drops that.

    Recompute and ZeRO find their places in backward by the stream's gradients, so the stream must always have one.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None
