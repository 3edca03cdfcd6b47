"""A transformer layer, written once for every layout and split. Each `yield from` may pass the turn on."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from domino import Step
from domino.linear import Operand
from megatron.fused.reference import Dropout
from megatron.model.adapters import adapt
from megatron.model.builder import ModelBuilder, Norm, StreamNorm
from megatron.model.context import Context
from megatron.model.residual_stream import ResidualStream
from megatron.model.sublayer import SublayerModule, module_of
from megatron.spec.sublayers import NORM_MODULES, NormSpec

# While a user's block is built, this is told of each `Block` in it, and of its layer's name.
ON_BUILD: ContextVar[Callable[["Block", str], None] | None] = ContextVar("on_build", default=None)


class Block(nn.Module):
    """A list of branches. A sublayer and its norms are attributes named after its place, and None in an empty place."""

    def __init__(self, builder: ModelBuilder, layer: int) -> None:
        super().__init__()
        spec = builder.spec.layers[layer]
        self._name, self._stock, self._skip_from_norm = spec.layer.name, builder.stock_blocks, spec.skip_from_norm
        self._scale, self._places = spec.branch_scale, [branch.sublayer.place for branch in spec.branches]
        self._unread_place = spec.unread and spec.unread.sublayer.place
        self.attention_norm = self.attention = self.attention_post_norm = None
        self.mlp_norm = self.mlp = self.mlp_post_norm = None

        def norm(spec: NormSpec | None) -> nn.Module | None:
            return (Norm if builder.stock_blocks else StreamNorm)(builder, spec) if spec else None

        for branch in spec.branches:
            before, sublayer, after = branch
            closing_chunks = builder.overlap.closing_chunks(layer) if branch is spec.branches[-1] else None
            setattr(self, f"{sublayer.place}_norm", norm(before))
            setattr(self, sublayer.place, module_of(sublayer)(builder, sublayer, closing_chunks))
            setattr(self, f"{sublayer.place}_post_norm", norm(after))
        if builder.config.lora.lora_rank:
            adapt(self, builder)
        if on_build := ON_BUILD.get():
            on_build(self, self._name)

    def forward(self, x: Any, context: Context, *, unread: bool = False) -> Step[Any]:
        """Tensors go in and out of a user's block. Stock blocks pass a `ResidualStream`, with its last sum open.

        `unread` says that the result's values do not matter, as at the end of a rerun.
        """
        x = context.stream(x)
        for place in self._places:
            x += yield from self._branch(place, x, context, unread and place == self._unread_place)
        return x if self._stock else x.value()

    def _branch(
        self, place: str, stream: ResidualStream, context: Context, unread: bool
    ) -> Step[tuple[Tensor, Dropout | None]]:
        """Returns scale * after(sublayer(before(x))), and the dropout that the sum applies to it."""
        before, sublayer, after = (getattr(self, place + end) for end in ("_norm", "", "_post_norm"))
        if not (self._stock or before is None or context.residual.norms_first):  # backward runs it again
            before = context.seeded(before, f"{self._name}.{place}.norm", across_tp=True)
        context.module = NORM_MODULES[place]
        normed = yield from stream.normed(before, not isinstance(sublayer, SublayerModule) or sublayer.every_token)
        if before and not context.residual.norms_first and context.shared.offload:  # the matmul stores its input
            context.shared.offload.assign(normed.tensor if normed.shard is None else normed.shard, context.module)
        context.module = ""
        if self._skip_from_norm:
            normed = Operand(normed.value())
            stream.replace(context.residual.own(normed.tensor))
        context.residual.unread = unread
        step = sublayer(normed._replace(seed=context.adapter_seed), context)
        del normed  # a gathered input must not outlive its matmul
        branch = yield from step
        context.residual.unread = False
        if after is not None:
            branch = yield from context.residual.apply(after, branch)
        if self._scale != 1:
            branch = branch * self._scale
        return branch, context.dropout_at(f"{self._name}.{place}.hidden")
