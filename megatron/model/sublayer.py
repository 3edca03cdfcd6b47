"""What the module of every kind of sublayer has."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from torch import nn

from megatron.spec.sublayers import Sublayer

if TYPE_CHECKING:  # these import this file
    from megatron.model.builder import ModelBuilder
    from megatron.model.context import Context
    from megatron.model.kernel_check import Inputs, Results
    from megatron.model.kernels import Kernels


class SublayerModule(nn.Module):
    """A sublayer, such as attention or an MLP.

    Its forward takes a slice's normed stream and its `Context`, and returns the branch in the stream's layout.
    Whatever a later part of the sequence needs of this one, it leaves with `Context.carry`. That is also its cache for
    sampling, in which each new token is one more slice.
    """

    def __init__(self, builder: ModelBuilder, spec: Sublayer, closing_chunks: int | None = None) -> None:
        """`closing_chunks` is given to a layer's last sublayer (`Overlap.closing_chunks`)."""
        super().__init__()
        self._builder, self._closing_chunks = builder, closing_chunks
        self.every_token = not spec.folds(builder.mesh.layout)
        # The norms in it that a user's block may replace, and the shape of a token in each.
        self.norm_inputs: dict[str, tuple[int, ...]] = {}

    def chunks(self, context: Context, usual: int | None = None) -> int:
        """Returns the number of chunks in which this slice computes and sends the last matmul."""
        if self._closing_chunks and context.slice.closes:
            return self._closing_chunks
        return usual or self._builder.overlap.chunks

    @classmethod
    def try_kernels(cls, spec: Any, kernels: Kernels, inputs: Inputs) -> Results:
        """Runs the kernels that only this kind uses, for start-up to compare with their definitions."""
        yield from ()


def module_of(spec: Sublayer) -> type[SublayerModule]:
    return resolve_name(spec.module)
