"""Column-, row- and vocabulary-parallel layers. They compute this rank's part; `Residual` does the communication."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domino import Step
from domino.compression.codec import rotated_width
from domino.linear import Affine, Matmuls, Operand, linears
from domino.scheduler import together
from domino.slices import cut
from megatron.parallel.mesh import Mesh
from megatron.parallel.residual import Residual
from megatron.parallel.shards import ShardedModule
from megatron.spec.sublayers import AffineSpec
from megatron.spec.weights import Rectangle


class Parameters(ShardedModule):
    """This rank's part of a weight and a bias. As it is, it serves as a column-parallel linear layer."""

    def __init__(self, spec: AffineSpec, mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__()
        self.spec = spec
        self.weight = self.declare(mesh.position.place(spec.weights), dtype, mesh.device)
        self.bias = self.declare(mesh.position.place(spec.biases), dtype, mesh.device) if spec.biases else None
        self.affine = Affine(self.weight, self.bias)


class RowLinear(Parameters):
    """Holds some inputs of one or more logical layers, so its output is a partial sum over the TP group.

    The first rank adds the bias, inside its matmul. It alone gets the bias's gradient, which the group then sums.
    """

    def __init__(self, spec: AffineSpec, mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__(spec, mesh, dtype)
        columns = self.records[self.weight][0].columns
        self._mesh, self.link = mesh, mesh.link
        self.affine = Affine(self.weight, None if columns and columns.start else self.bias)

    def matmul(self, x: Operand, matmuls: Matmuls, outputs: slice | None = None, unread: bool = False) -> Tensor:
        return linears(x, [self.affine._replace(rows=outputs)], self.link, matmuls, unread=unread)[0]

    def forward(self, x: Operand, matmuls: Matmuls, residual: Residual, chunks: int) -> Step[Tensor]:
        """The matmul, summed over the group. A chunk's collective starts while the next chunk is multiplied."""
        matmul = partial(self.matmul, x, matmuls, unread=residual.unread)
        if chunks == 1:
            return residual.collect(matmul())
        return in_chunks(matmul, residual.collect, len(self.weight), chunks, self._mesh)


def in_chunks(
    compute: Callable[[slice], Tensor], send: Callable[[Tensor], Step[Tensor]], width: int, chunks: int, mesh: Mesh
) -> Step[Tensor]:
    """Computes a matrix's columns in chunks, and sends each while it computes the next."""
    # The 8-bit codec's rotations divide a row, so a chunk keeps them whole.
    unit = rotated_width(width) if mesh.compression.activations else 1

    def chunk(units: range) -> Step[Tensor]:
        return (yield from send(compute(slice(units.start * unit, units.stop * unit))))

    return torch.cat((yield from together([chunk(units) for units in cut(width // unit, chunks) if units])), 1)


class Table(ShardedModule):
    """Some rows of an embedding table. Ids outside them give zeros, so the output is a partial sum."""

    def __init__(self, own: Rectangle, mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__()
        self.rows, self._whole = own.rows, len(own.rows) == own.shape[0]
        self.weight = self.declare([own], dtype, mesh.device)

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each id's local row, and a column that is true where another rank has it."""
        if self._whole:
            return ids, None
        local = ids - self.rows.start
        clamped = local.clamp(0, len(self.rows) - 1)
        return clamped, (clamped != local).unsqueeze(1)

    def forward(self, ids: Tensor) -> Tensor:
        return _Lookup.apply(self.weight, *self.locate(ids))


class _Lookup(torch.autograd.Function):
    """An embedding lookup. PyTorch's embedding would make a dense gradient of the whole table for every slice."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, elsewhere: Tensor | None) -> Tensor:
        ctx.plan = weight, ids, elsewhere
        rows = F.embedding(ids, weight)
        return rows if elsewhere is None else rows.masked_fill_(elsewhere, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        weight, ids, elsewhere = ctx.plan
        grad = grad if elsewhere is None else grad.masked_fill(elsewhere, 0)
        if weight.grad.dtype == torch.bfloat16:
            # Added one by one in bf16, a frequent token's sum would stall. So each id's rows are first summed in fp32.
            ordered = ids.sort().values
            sums = torch.zeros_like(grad, dtype=torch.float32)
            ids, grad = ordered, sums.index_add_(0, torch.searchsorted(ordered, ids.contiguous()), grad.float())
        weight.grad.index_add_(0, ids, grad.to(weight.grad.dtype))
        return None, None, None
