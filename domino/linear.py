"""Linear layers whose backward serves the overlap.

Only the input's gradient is on the way to the next collective. The weight's gradient is deferred until a wait, which
it then fills, and it is added straight into `weight.grad`, which may be fp32 under a half-precision weight.

An `Operand` says what need not be stored: an input that was gathered is gathered again in backward, and cheap work
in front of the matmul, such as a norm, is done again. A frozen weight has no gradient to compute, and needs no input.

An `Adapter` is LoRA's pair of narrow matmuls. They add to the layer's output and to its input's gradient in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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
        """`x` as the matmuls take it, and, if it is `stored` for backward, any FP8 form to store in its place."""
        return x, None

    def prepare_grad(self, grad: Tensor) -> Any:
        """An output's gradient in the form that both of backward's matmuls take."""
        return grad

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def outputs(self, weight: Tensor) -> int:
        """Returns the width of `forward`'s result."""
        return len(weight)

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

    def add_forward(self, into: Tensor, x: Tensor, weight: Tensor) -> None:
        into.addmm_(x, weight.t())

    def add_input_grad(self, into: Tensor, grad: Tensor, weight: Tensor) -> None:
        into.addmm_(grad, weight)

    def of_factors(self) -> tuple[Matmuls, Matmuls]:
        """Returns the matmuls for an adapter's A and for its B, which are never quantised."""
        return PLAIN, PLAIN


PLAIN = Matmuls()


class Adapter(NamedTuple):
    """LoRA for some of the projections that one weight holds. Each adds scale (drop(x) Aᵀ) Bᵀ to its outputs."""

    a: Tensor  # all their A's, one under another
    b: Sequence[Tensor]
    outputs: Sequence[slice | None]  # each one's columns of the layer's output; None: all
    scale: float
    drop: Callable[[Tensor, Tensor], Tensor] | None = None  # takes a matrix and a seed, which alone decides the mask

    def dropped(self, x: Tensor, seed: Tensor | None) -> Tensor:
        return x if self.drop is None or seed is None else self.drop(x, seed)

    def forward(self, out: Tensor, x: Tensor, seed: Tensor | None, rows: slice | None, matmuls: Matmuls) -> Tensor:
        """Adds to `out`, and returns the narrow input of the B's."""
        of_a, of_b = matmuls.of_factors()
        narrow = self._scaled(of_a.forward(self.dropped(x, seed), self.a, None))
        for b, outputs, own in zip(self.b, self.outputs, narrow.chunk(len(self.b), 1)):
            of_b.add_forward(_columns(out, outputs), own, b if rows is None else b[rows])
        return narrow

    def backward(
        self, x_grad: Tensor, grad: Tensor, seed: Tensor | None, rows: slice | None, matmuls: Matmuls
    ) -> Tensor:
        """Adds to `x_grad`, and returns the gradient of the A's narrow output."""
        of_a, of_b = matmuls.of_factors()
        parts = [
            of_b.input_grad(_columns(grad, outputs), b if rows is None else b[rows])
            for b, outputs in zip(self.b, self.outputs)
        ]
        narrow_grad = self._scaled(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
        if self.drop is None or seed is None:
            of_a.add_input_grad(x_grad, narrow_grad, self.a)
        else:
            x_grad += self.drop(of_a.input_grad(narrow_grad, self.a), seed)
        return narrow_grad

    def add_grads(
        self, x: Tensor, narrow: Tensor, narrow_grad: Tensor, grad: Tensor, rows: slice | None, matmuls: Matmuls
    ) -> None:
        """Adds to the factors' gradients. `x` is the input after dropout."""
        of_a, of_b = matmuls.of_factors()
        if self.a.requires_grad:
            of_a.add_weight_grad(_grad_of(self.a, None), narrow_grad, x)
        for b, outputs, own in zip(self.b, self.outputs, narrow.chunk(len(self.b), 1)):
            if b.requires_grad:
                of_b.add_weight_grad(_grad_of(b, rows), _columns(grad, outputs), own)

    def _scaled(self, narrow: Tensor) -> Tensor:
        return narrow if self.scale == 1 else narrow.mul_(self.scale)


def _columns(x: Tensor, columns: slice | None) -> Tensor:
    return x if columns is None else x[:, columns]


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    rows: slice | None = None  # use only these outputs
    adapters: tuple[Adapter, ...] = ()

    def used(self) -> tuple[Tensor, Tensor | None]:
        weight, bias, rows, _ = self
        return (weight, bias) if rows is None else (weight[rows], None if bias is None else bias[rows])


class Operand(NamedTuple):
    """The input of a matmul: `before(tensor)`, a matrix."""

    tensor: Tensor
    before: Callable[[Tensor], Tensor] | None = None  # run again in backward, so its result is not stored
    shard: Tensor | None = None  # stored in place of `tensor`, which `gather(shard)` gives back
    gather: Callable[[Tensor], Pending] | None = None
    seed: Tensor | None = None  # of the adapters' dropout; without it they drop nothing
    remake: Callable[[], Tensor] | None = None  # gives `tensor` back in backward, so nothing is stored

    def value(self) -> Tensor:
        """Returns the tensor for uses other than `linears`, which store it as usual."""
        return self.tensor if self.before is None else self.before(self.tensor)


def linears(
    x: Operand, layers: Sequence[Affine], link: Link | None = None, matmuls: Matmuls = PLAIN, *, unread: bool = False
) -> tuple[Tensor, ...]:
    """Several linear layers on one input, which is stored, or made again, once for all.

    Their gradients bypass autograd: they are added to each parameter's `.grad`, at a later wait if `link` defers.
    `unread` says that the results' values do not matter, as at the end of a rerun. Forward then skips its matmuls.
    """
    anchor = None
    if not x.tensor.requires_grad:  # a trained parameter makes sure that there is a backward at all
        anchor = next((each for each in _parameters(layers) if each.requires_grad), None)
    return _linears(x.tensor, anchor, (x, layers, link, matmuls, torch.is_grad_enabled(), unread))


def _parameters(layers: Sequence[Affine]) -> Iterator[Tensor]:
    for weight, bias, _, adapters in layers:
        yield from (weight,) if bias is None else (weight, bias)
        for adapter in adapters:
            yield from (adapter.a, *adapter.b)


def _adapters(layers: Sequence[Affine], tensors: Sequence[Tensor]) -> list[tuple[Adapter, slice | None, Tensor]]:
    """Returns each adapter, with its layer's rows and its layer's entry of `tensors`."""
    return [(adapter, layer.rows, tensor) for layer, tensor in zip(layers, tensors) for adapter in layer.adapters]


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor | None, plan: tuple[Any, ...]) -> tuple[Tensor, ...]:
        (_, before, shard, gather, seed, ctx.remake), layers, link, matmuls, recorded, unread = plan
        adapted = any(layer.adapters for layer in layers)
        trains = adapted or any(layer.weight.requires_grad for layer in layers)
        ctx.plan = before, gather, seed, layers, link, matmuls, link.place if link else None, trains
        if link is not None and not unread:
            link.clock += 1
        x = tensor if before is None else before(tensor)
        stores = recorded and trains and not adapted and before is None and shard is None and not ctx.remake
        ready, ctx.stored = matmuls.prepare_input(x, stores)
        if unread:
            outputs = tuple([x.new_zeros(len(x), matmuls.outputs(layer.used()[0])) for layer in layers])
        else:
            outputs = tuple([matmuls.forward(ready, *layer.used()) for layer in layers])
        narrows = [adapter.forward(out, x, seed, rows, matmuls) for adapter, rows, out in _adapters(layers, outputs)]
        if ctx.stored is not None:  # its large part is saved as any other activation, so that hooks see it
            ctx.save_for_backward(ctx.stored.by_column)
            ctx.stored = ctx.stored._replace(by_column=None)
        elif ctx.remake is not None:
            ctx.save_for_backward(None, *narrows)
        elif trains or before is not None:
            ctx.save_for_backward(tensor if shard is None else shard.detach(), *narrows)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        before, gather, seed, layers, link, matmuls, place, trains = ctx.plan
        saved: Sequence[Any] = ctx.saved_tensors or (None,)
        x, *narrows = saved
        if ctx.stored is not None:
            x, ctx.stored = ctx.stored._replace(by_column=x), None
        if ctx.remake is not None:
            x, ctx.remake = ctx.remake(), None
        if x is None:
            gather = None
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
        factors = [
            (adapter, narrow, adapter.backward(x_grad, grad, seed, rows, matmuls), grad, rows)
            for (adapter, rows, grad), narrow in zip(_adapters(layers, grads), narrows)
        ]
        if before is not None:
            if gathering is not None and link is not None:
                link.deferred.run_due()
            x, x_grad = _redo(before, x if gathering is None else gathering.wait(), x_grad)
            gathering = None

        add = partial(_add_grads, link, matmuls, layers, grads, prepared, gathering or x, factors, seed)
        if link is None or not trains:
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
    factors: Sequence[tuple[Adapter, Tensor, Tensor, Tensor, slice | None]],
    seed: Tensor | None,
) -> None:
    if link is not None and any(layer.weight.requires_grad for layer in layers):  # adapters are too narrow to count
        link.clock += 1
    if isinstance(x, Pending):
        x = x.wait()
    for adapter, narrow, narrow_grad, grad, rows in factors:
        adapter.add_grads(adapter.dropped(x, seed), narrow, narrow_grad, grad, rows, matmuls)
    for (weight, bias, rows, _), grad, ready in zip(layers, grads, prepared):
        if weight.requires_grad:
            matmuls.add_weight_grad(_grad_of(weight, rows), ready, x)
        if bias is not None and bias.requires_grad:
            _grad_of(bias, rows).add_(matmuls.bias_grad(grad))


def _grad_of(parameter: Tensor, rows: slice | None) -> Tensor:
    grad = parameter.grad
    if grad is None:
        grad = parameter.grad = torch.zeros_like(parameter)
    return grad if rows is None else grad[rows]
