"""Linear layers whose backward serves the overlap.

Only the input's gradient is on the way to the next collective. The weight's gradient is deferred until a wait, which
it then fills, and it is added straight into `weight.grad`, which may be fp32 under a half-precision weight.

An `Operand` says what need not be stored: an input that was gathered is gathered again in backward, and cheap work
in front of the matmul, such as a norm, is done again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from domino.link import HALF, Link
from domino.pending import Pending
from domino.private import entry


class Matmuls:
    """The matmuls of a linear layer, on matrices. Subclasses use other kernels or number formats."""

    def prepare_input(self, x: Tensor, stored: bool) -> tuple[Any, Any]:
        """`x` as the matmuls take it, and, if it is `stored` for backward, anything to store in its place."""
        return x, None

    def prepare_grad(self, grad: Tensor) -> Any:
        """An output's gradient in the form that both of backward's matmuls take."""
        return grad

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(grad, weight)

    def add_weight_grad(self, into: Tensor, grad: Tensor, x: Tensor) -> None:
        if into.dtype == grad.dtype:
            into.addmm_(grad.t(), x)
        elif into.is_cuda and into.dtype == torch.float32:
            torch.addmm(into, grad.t(), x, out_dtype=torch.float32, out=into)
        else:
            into.add_(torch.mm(grad.t(), x))

    def bias_grad(self, grad: Tensor) -> Tensor:
        return grad.sum(0) if grad.dtype.itemsize >= 4 else grad.sum(0, dtype=torch.float32)


PLAIN = Matmuls()


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    rows: slice | None = None  # use only these outputs

    def used(self) -> tuple[Tensor, Tensor | None]:
        weight, bias, rows = self
        return (weight, bias) if rows is None else (weight[rows], None if bias is None else bias[rows])


class Operand(NamedTuple):
    """The input of a matmul: `before(tensor)`, a matrix."""

    tensor: Tensor
    before: Callable[[Tensor], Tensor] | None = None  # run again in backward, so its result is not stored
    shard: Tensor | None = None  # stored in place of `tensor`, which `gather(shard)` gives back
    gather: Callable[[Tensor], Pending] | None = None

    def value(self) -> Tensor:
        """For uses other than `linears`, which store it as usual."""
        return self.tensor if self.before is None else self.before(self.tensor)


def linears(
    x: Operand, layers: Sequence[Affine], link: Link | None = None, matmuls: Matmuls = PLAIN
) -> tuple[Tensor, ...]:
    """Several linear layers on one input, which is stored, or made again, once for all.

    Their gradients bypass autograd: they are added to each parameter's `.grad`, at a later wait if `link` defers.
    """
    anchor = None if x.tensor.requires_grad else layers[0].weight  # so that there is a backward at all
    return _linears(x.tensor, anchor, (x, layers, link, matmuls, torch.is_grad_enabled()))


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor | None, plan: tuple[Any, ...]) -> tuple[Tensor, ...]:
        (_, before, shard, gather), layers, link, matmuls, recorded = plan
        ctx.plan = before, gather, layers, link, matmuls, link.place if link else None
        if link is not None:
            link.clock += 1
        x = tensor if before is None else before(tensor)
        x, ctx.stored = matmuls.prepare_input(x, recorded and before is None and shard is None)
        if ctx.stored is None:
            ctx.save_for_backward(tensor if shard is None else shard.detach())
        return tuple([matmuls.forward(x, *layer.used()) for layer in layers])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        before, gather, layers, link, matmuls, place = ctx.plan
        x, ctx.stored = ctx.stored or ctx.saved_tensors[0], None
        if link is not None:
            link.resume(place)
            if link.partner is not None:
                link.partner.offer_turn()
        gathering = None if gather is None else gather(x)
        if link is not None:
            arrival = 0 if gather is None else link.book(HALF).arrival
            link.clock += 1

        prepared = [matmuls.prepare_grad(grad) for grad in grads]
        x_grad = matmuls.input_grad(prepared[0], layers[0].used()[0])
        for index in range(1, len(layers)):
            x_grad += matmuls.input_grad(prepared[index], layers[index].used()[0])
        if before is not None:
            if gathering is not None and link is not None:
                link.deferred.run_due()
            x, x_grad = _redo(before, x if gathering is None else gathering.wait(), x_grad)
            gathering = None

        add = partial(_add_grads, link, matmuls, layers, grads, prepared, gathering or x)
        if link is None:
            add()
            return x_grad, None, None
        if gathering is not None:  # it queues behind another slice's collective, so it is given one more turn
            link.deferred.add(gathering.wait, patience=1, arrival=arrival)
        link.deferred.add(add, unit=place[1], holds_tensors=True)
        return x_grad, None, None


_linears = entry(_Linears)


def _redo(before: Callable[[Tensor], Tensor], tensor: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Runs `before` and its backward. Returns its result and the gradient of its input."""
    leaf = tensor.detach().requires_grad_()
    with torch.enable_grad():
        x = before(leaf)
    torch.autograd.backward(x, grad)
    assert leaf.grad is not None
    return x.detach(), leaf.grad


def _add_grads(
    link: Link | None,
    matmuls: Matmuls,
    layers: Sequence[Affine],
    grads: Sequence[Tensor],
    prepared: Sequence[Any],
    x: Any,
) -> None:
    if link is not None:
        link.clock += 1
    if isinstance(x, Pending):
        x = x.wait()
    for (weight, bias, rows), grad, ready in zip(layers, grads, prepared):
        if weight.requires_grad:
            matmuls.add_weight_grad(_grad_of(weight, rows), ready, x)
        if bias is not None and bias.requires_grad:
            _grad_of(bias, rows).add_(matmuls.bias_grad(grad))


def _grad_of(parameter: Tensor, rows: slice | None) -> Tensor:
    grad = parameter.grad
    if grad is None:
        grad = parameter.grad = torch.zeros_like(parameter)
    return grad if rows is None else grad[rows]
