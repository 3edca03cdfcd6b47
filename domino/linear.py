"""Linear layers whose backward serves the overlap.

Only the input's gradient is on the way to the next collective. The weight's gradient is put off until a wait, which
it then fills, and it is added straight into `weight.grad`, which may be fp32 under a half-precision weight.

An `Operand` says what need not be stored: an input that was gathered is gathered again in backward, and cheap work
in front of the product, such as a norm, is done again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from domino.group import Pending
from domino.link import Link


class Products:
    """The products of a linear layer, on matrices. Subclasses use other kernels or number formats."""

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
        return grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32))


PLAIN = Products()


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    rows: slice | None = None  # use only these outputs


class Operand(NamedTuple):
    """The input of a product: `before(tensor)`, a matrix."""

    tensor: Tensor
    before: Callable[[Tensor], Tensor] | None = None  # run again in backward, so its result is not stored
    shard: Tensor | None = None  # stored in place of `tensor`, which `gather(shard)` gives back
    gather: Callable[[Tensor], Pending] | None = None

    def value(self) -> Tensor:
        """For uses other than `linears`, which store it as usual."""
        return self.tensor if self.before is None else self.before(self.tensor)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, link: Link | None = None) -> Tensor:
    """`F.linear`. Once `weight.grad` exists, backward adds to it in place, at a later wait if `link` defers."""
    (out,) = linears(Operand(x.reshape(-1, x.shape[-1])), [Affine(weight, bias)], link)
    return out.view(*x.shape[:-1], len(weight))


def linears(
    x: Operand, layers: Sequence[Affine], link: Link | None = None, products: Products = PLAIN
) -> tuple[Tensor, ...]:
    """Several linear layers on one input, which is stored, or made again, once for all."""
    return _Linears.apply(x.tensor, (x, layers, link, products), *[t for layer in layers for t in layer[:2]])


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, plan: tuple[Any, ...], *parameters: Tensor | None) -> tuple[Tensor, ...]:
        operand, layers, link, products = plan
        ctx.save_for_backward(tensor if operand.shard is None else operand.shard.detach())
        ctx.plan = operand.before, operand.gather, layers, link, products, link.place if link else None
        x = operand.value()
        return tuple(products.forward(x, _part(weight, rows), _part(bias, rows)) for weight, bias, rows in layers)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        before, gather, layers, link, products, place = ctx.plan
        (x,) = ctx.saved_tensors
        if link is not None:
            link.resume(place)
        gathering = None if gather is None else gather(x)

        x_grad = products.input_grad(grads[0], _part(layers[0].weight, layers[0].rows))
        for grad, (weight, _, rows) in zip(grads[1:], layers[1:]):
            x_grad += products.input_grad(grad, _part(weight, rows))
        if before is not None:
            if gathering is not None and link is not None:
                link.fill()
            x, x_grad = _redo(before, x if gathering is None else gathering.wait(), x_grad)
            gathering = None

        results: list[Tensor | None] = [x_grad, None]
        for grad, (weight, bias, rows) in zip(grads, layers):
            weight_grad = None
            if weight.requires_grad:
                in_place = weight.is_leaf and weight.grad is not None
                weight_grad = None if in_place else torch.zeros_like(weight)
                into = _part(weight.grad if in_place else weight_grad, rows)
                add = partial(_add_weight_grad, products, into, grad, x if gathering is None else gathering)
                if in_place and link is not None:
                    # A second gather queues behind another slice's collective, so it is given one more turn.
                    link.put_off(add, patience=0 if gathering is None else 1)
                else:
                    add()
            results += [weight_grad, None if bias is None else _whole(products.bias_grad(grad), bias, rows)]
        return tuple(results)


def _redo(before: Callable[[Tensor], Tensor], tensor: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Runs `before` and its backward. Returns its result and the gradient of its input."""
    leaf = tensor.detach().requires_grad_()
    with torch.enable_grad():
        x = before(leaf)
    torch.autograd.backward(x, grad)
    assert leaf.grad is not None
    return x.detach(), leaf.grad


def _add_weight_grad(products: Products, into: Tensor, grad: Tensor, x: Tensor | Pending) -> None:
    products.add_weight_grad(into, grad, x.wait() if isinstance(x, Pending) else x)


def _part(tensor: Any, rows: slice | None) -> Any:
    return tensor if rows is None or tensor is None else tensor[rows]


def _whole(part: Tensor, like: Tensor, rows: slice | None) -> Tensor:
    return part if rows is None else F.pad(part, (rows.start, len(like) - rows.stop))
