"""A transformer layer, written once for every layout and split. Each `yield from` may pass the turn on."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

from domino import Step
from domino.linear import Operand
from megatron.model.attention import Attention
from megatron.model.context import Context
from megatron.model.latent import LatentAttention
from megatron.model.mlp import MLP
from megatron.model.moe import MoE
from megatron.model.parts import Norm, Parts, StreamNorm
from megatron.model.stream import Stream
from megatron.spec.experts import MoeSpec
from megatron.spec.latent import LatentSpec
from megatron.spec.sublayers import NormSpec

# While a user's block is built, this is told of each `Block` in it, and of its layer's name.
ON_BUILD: ContextVar[Callable[["Block", str], None] | None] = ContextVar("on_build", default=None)


class Block(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        spec = parts.spec.layers[layer]
        self._name, self._stock, self._skip_from_norm = spec.layer.name, parts.stock_blocks, spec.skip_from_norm
        self._scale = spec.branch_scale

        def norm(spec: NormSpec | None) -> Any:
            return (Norm if parts.stock_blocks else StreamNorm)(parts, spec) if spec else None

        self.attention_norm = norm(spec.before[0])
        self.attention: nn.Module
        if isinstance(spec.attention, LatentSpec):
            self.attention = LatentAttention(parts, spec.attention)
        else:
            self.attention = Attention(parts, spec.attention)
        self.attention_post_norm = norm(spec.after[0])
        self.mlp_norm = norm(spec.before[1])
        self.mlp: nn.Module
        if isinstance(spec.mlp, MoeSpec):
            self.mlp = MoE(parts, spec.mlp, parts.overlap.closing_chunks(layer))
        else:
            self.mlp = MLP(parts, spec.mlp, parts.overlap.closing_chunks(layer))
        self.mlp_post_norm = norm(spec.after[1])
        if on_build := ON_BUILD.get():
            on_build(self, self._name)

    def forward(self, x: Any, context: Context) -> Step[Any]:
        """Tensors go in and out of a user's block. Between stock blocks a `Stream` does, with its last sum open."""
        stream = context.stream(x)
        del x
        yield from self._add(
            stream, self.attention_norm, self.attention, self.attention_post_norm, "attention", context
        )
        yield from self._add(stream, self.mlp_norm, self.mlp, self.mlp_post_norm, "mlp", context)
        return stream if self._stock else stream.value()

    def _add(
        self, stream: Stream, before: Any, sublayer: nn.Module, after: Any, site: str, context: Context
    ) -> Step[None]:
        """x += dropout(scale * after(sublayer(before(x))))"""
        if not (self._stock or before is None or context.residual.norms_first):  # backward runs it again
            before = context.seeded(before, f"{self._name}.{site}.norm", across_tp=True)
        normed = yield from stream.normed(before, every_token=not (isinstance(sublayer, MoE) and sublayer.folded))
        if self._skip_from_norm:
            normed = Operand(normed.value())
            stream.replace(context.residual.own(normed.tensor))
        step = sublayer(normed, context)
        del normed  # a gathered input must not outlive its matmul
        branch = yield from step
        if after is not None:
            branch = yield from context.residual.apply(after, branch)
        if self._scale != 1:
            branch = branch * self._scale
        stream.add(branch, context.dropout_at(f"{self._name}.{site}.hidden"))
