"""The MLP, with its width cut over TP. Experts are the same module, with several logical MLPs stacked in it."""

from collections.abc import Sequence

from torch import Tensor, nn

from domino import Step
from domino.linear import Operand, Products, linears
from megatron.model.context import Context
from megatron.model.parts import Parts
from megatron.parallel.layers import ColumnLinear, RowLinear


class MLP(nn.Module):
    def __init__(self, parts: Parts, names: Sequence[str], chunks: int = 1) -> None:
        super().__init__()
        self._parts = parts
        model, mesh = parts.model, parts.mesh
        own = parts.tp_share(parts.shapes[f"{names[0]}.up.weight"][0])
        first = ("gate", "up") if model.swiglu else ("up",)
        pieces = [parts.outputs(f"{name}.{part}", own) for name in names for part in first]
        self.up = ColumnLinear(pieces, model.bias, mesh, parts.dtype)
        pieces = [parts.inputs(f"{name}.down", own) for name in names]
        self.down = RowLinear(pieces, model.bias, mesh, parts.dtype, chunks)

    def forward(self, x: Operand, context: Context) -> Step[Tensor]:
        products = self._parts.kernels.products
        hidden = self.widen(x, products)
        del x
        if self._parts.pauses_between_products:
            yield
        return (yield from self.down(hidden, products, context.residual))

    def widen(self, x: Operand, products: Products) -> Operand:
        parts = self._parts
        (hidden,) = linears(x, [self.up.affine], parts.mesh.link, products)
        activation = parts.kernels.activation
        return Operand(hidden, activation) if parts.selective else Operand(activation(hidden))
