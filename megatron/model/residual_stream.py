"""One slice's residual stream, whose last sum waits for the next norm, so that one kernel does both."""

from collections.abc import Callable

from torch import Tensor

from domino import Step
from domino.linear import Operand
from megatron.fused.reference import Dropout
from megatron.model.builder import ModelBuilder, Norm
from megatron.parallel.residual import Residual


class ResidualStream:
    __slots__ = ("_branch", "_builder", "_dropout", "_residual", "_x")

    def __init__(self, x: Tensor, builder: ModelBuilder, residual: Residual) -> None:
        self._x, self._builder, self._residual = x, builder, residual
        self._branch: Tensor | None = None
        self._dropout: Dropout | None = None

    def __iadd__(self, branch: tuple[Tensor, Dropout | None]) -> "ResidualStream":
        assert self._branch is None
        self._branch, self._dropout = branch
        return self

    def replace(self, x: Tensor) -> None:
        self._x = x.to(self._x.dtype)

    def normed(self, norm: Callable[[Tensor], Tensor] | None, every_token: bool = True) -> Step[Operand]:
        """The norm of the stream, whole on every rank, as the input of column-parallel matmuls."""
        if norm is None:
            return self._residual.spread(self.value().to(self._builder.dtype), None, every_token)
        if self._branch is None or not (self._builder.stock_blocks and self._residual.norms_first):
            return self._residual.spread(self.value(), norm, every_token)
        assert isinstance(norm, Norm)
        self._x, normed = self._builder.kernels.add_norm(self._x, self._branch, self._dropout, norm.weights)
        self._branch = None
        return self._residual.spread(normed, None, every_token)

    def value(self) -> Tensor:
        if self._branch is not None:
            self._x, self._branch = self._builder.kernels.add(self._x, self._branch, self._dropout), None
        return self._x


def value(x: Tensor | ResidualStream) -> Tensor:
    return x.value() if isinstance(x, ResidualStream) else x


def newest(x: Tensor | ResidualStream) -> Tensor:
    """The tensor that was computed last. Its gradient's hook marks this place in backward."""
    if isinstance(x, ResidualStream):
        return x._x if x._branch is None else x._branch
    return x
