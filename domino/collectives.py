"""Collectives that overlap in both passes.

Each is two autograd nodes with a yield between them. The first launches in forward and waits in backward; the
second waits in forward and launches in backward. Whatever other slices compute in between hides both. A sum of
8-bit codes may take two steps; a third node and a second yield then lie between them.

A collective's backward is its transpose: all-reduce for all-reduce, reduce-scatter for all-gather, the reverse
all-to-all. So the gradient of an activation that every rank holds is a *partial sum* on each rank. Two things follow:
a loss that every rank computes is seeded with 1 / ranks, and the gradients of parameters that every rank holds are
summed over the group before they are used.

`unread` says that a result's values do not matter, as at the end of a rerun. Only backward then sends anything.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from domino.group import Group
from domino.link import HALF, WHOLE, Booking, Link
from domino.pending import Pending, Unsent
from domino.private import entry
from domino.scheduler import Step

_Launcher = Callable[[Tensor], Pending]


class Timing(NamedTuple):
    """What the model clock knows of a collective."""

    duration: float = WHOLE
    scatters_in: Literal["forward", "backward"] | None = None


_USUAL = Timing()


def all_reduce(x: Tensor, group: Group, *, overwrite: bool = False, unread: bool = False) -> Step[Tensor]:
    """The sum of `x` over the group. `overwrite` saves a copy when nothing else needs `x`, backward included."""

    def of_a_copy(tensor: Tensor) -> Pending:
        if group.codec and (coded := group.coded(tensor)):
            return coded.all_reduce(tensor, tensor.new_empty(tensor.shape))
        return group.all_reduce(tensor.clone(memory_format=torch.contiguous_format))

    there: _Launcher = group.all_reduce if overwrite else of_a_copy
    if unread:
        coded = group.coded(x)
        there = partial(Unsent, link=group.link, two_steps=coded is not None and coded.sums_in_two_steps)
    # The gradient that arrives usually flows down the residual too, so it is not reduced in place.
    return overlapped(x, group, there, of_a_copy, group.all_reduce)


def donate_gradient(result: Tensor) -> bool:
    """Says whether `result` came straight from `all_reduce`, whose backward will then overwrite its gradient.

    The caller's backward must then return a gradient for `result` that it uses nowhere else.
    """
    flight = getattr(result.grad_fn, "flight", None)
    if not isinstance(flight, _Flight) or flight.back_in_place is None:
        return False
    flight.back = flight.back_in_place
    return True


def all_gather(x: Tensor, group: Group, sizes: Sequence[int] | None = None, dim: int = 0) -> Step[Tensor]:
    """Every rank's `x`, joined along `dim`: 0, or 1 for matrices. `sizes` are their lengths there, if they differ."""
    return overlapped(
        x,
        group,
        lambda t: group.all_gather(t, sizes, dim),
        lambda g: group.reduce_scatter(g, sizes, dim),
        timing=Timing(HALF, "backward"),
    )


def reduce_scatter(
    x: Tensor, group: Group, sizes: Sequence[int] | None = None, dim: int = 0, *, unread: bool = False
) -> Step[Tensor]:
    """Returns this rank's part, along `dim`, of the sum of `x` over the group."""

    def there(tensor: Tensor) -> Pending:
        if not unread:
            return group.reduce_scatter(tensor, sizes, dim)
        own = sizes[group.rank] if sizes else tensor.shape[dim] // group.size
        return Unsent(tensor.narrow(dim, 0, own).contiguous(), group.link)

    return overlapped(x, group, there, lambda g: group.all_gather(g, sizes, dim), timing=Timing(HALF, "forward"))


def all_to_all(x: Tensor, group: Group, send: Sequence[int], receive: Sequence[int]) -> Step[Tensor]:
    """Sends `send[r]` rows of `x` to each rank r, and joins the `receive[r]` rows that come from it."""
    return overlapped(
        x, group, lambda t: group.all_to_all(t, send, receive), lambda g: group.all_to_all(g, receive, send)
    )


class _Flight:
    """Links the two nodes of one collective."""

    __slots__ = ("back", "back_in_place", "booking", "link", "pending", "place", "there", "timing")

    def __init__(
        self, link: Link, there: _Launcher, back: _Launcher, back_in_place: _Launcher | None, timing: Timing
    ) -> None:
        self.link, self.place, self.there, self.back, self.back_in_place = link, link.place, there, back, back_in_place
        self.pending: Pending | None = None
        self.timing, self.booking = timing, Booking()

    def launch(self, pending: Pending) -> None:
        self.pending = pending
        if isinstance(pending, Unsent):
            return
        if pending.two_steps:
            self.timing = Timing(HALF)
        scatters = self.timing.scatters_in == ("backward" if self.link.backward else "forward")
        self.booking = self.link.book(self.timing.duration, pending.two_steps or scatters)

    def resume(self) -> None:
        """Backward has come to wait for it. The forward pass of a pair may compute first."""
        self.link.resume(self.place)
        if self.link.partner is not None:
            self.link.partner.offer_turn(self.booking)

    def relay(self) -> None:
        assert self.pending is not None
        self.link.deferred.run_due()
        self.launch(self.pending.advance())

    def land(self) -> Tensor:
        assert self.pending is not None
        pending, self.pending = self.pending, None
        if not isinstance(pending, Unsent):
            self.link.deferred.run_due()
        return pending.wait()


def overlapped(
    x: Tensor,
    group: Group,
    there: _Launcher,
    back: _Launcher,
    back_in_place: _Launcher | None = None,
    *,
    timing: Timing = _USUAL,
) -> Step[Tensor]:
    """A linear operation on the group, which `there` launches, and whose transpose `back` launches."""
    if group.size == 1:
        return x
    flight = _Flight(group.link, there, back, back_in_place, timing)
    # The token is on x's device: autograd keeps its order only among the nodes of one device.
    token = _start(x, flight)
    del x
    yield
    if flight.pending is not None and flight.pending.two_steps:
        token = _relay(token, flight)
        yield
    return _finish(token, flight)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        flight.launch(flight.there(x.detach()))
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        ctx.flight.resume()
        return ctx.flight.land(), None


class _Relay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        flight.relay()
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor, None]:
        ctx.flight.resume()
        ctx.flight.relay()
        return token, None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, flight: _Flight) -> Tensor:
        ctx.flight, ctx.meanwhile, flight.link.meanwhile = flight, flight.link.meanwhile, None
        return flight.land()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        flight = ctx.flight
        flight.link.resume(flight.place)
        flight.launch(flight.back(grad))
        if ctx.meanwhile is not None:
            ctx.meanwhile()
        return grad.new_empty(0), None


_start, _relay, _finish = entry(_Start), entry(_Relay), entry(_Finish)
