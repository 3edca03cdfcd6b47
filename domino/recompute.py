"""Runs parts of a forward pass again in backward, so that they store only their inputs.

*Whole layers* (`recompute`). Forward keeps each segment's input and builds no graph. Backward reruns a segment for
every slice under the scheduler, collectives included, so that the rerun and its backward overlap as the first run did.

*A part of a layer* (`Rerun`). Forward builds its graph as usual, but the graph holds an empty slot for each tensor that
the part saves. The rerun only fills those slots. So backward keeps its order, nothing is differentiated twice, and the
rerun can end before the part's last matmul. Its turns come while the collectives that follow the part travel backward.

Either kind can keep a result that is costly to make again, with `remember` and `recall`. Work that lies right in front
of a matmul needs neither: `Operand.before` runs it again inside that matmul's backward.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from domino.linear import Operand
from domino.link import HALF, Booking, Link
from domino.modes import Modes
from domino.scheduler import Step, finish, in_turns, run, together

T = TypeVar("T")

Segment = Callable[[Tensor, int], Step[Tensor]]
"""Takes a slice's activations and its index. Run twice, it must compute the same, dropout included."""

Keep = Callable[[Tensor, int], Callable[[], Tensor]]
"""Takes a tensor that backward needs, and its segment's index. The result gives the tensor back."""


class _Results:
    """What one slice's first run leaves for its rerun."""

    def __init__(self, keep: Callable[[Tensor], Callable[[], Tensor]]) -> None:
        self.keep, self.rerunning = keep, False
        self.waiting: deque[list[Callable[[], Any]]] = deque()


# These are set for one turn at a time.
_RESULTS: ContextVar[_Results | None] = ContextVar("results", default=None)
_RERUN: ContextVar[Rerun | None] = ContextVar("rerun", default=None)


def keeps_results() -> bool:
    """Says whether the running code is recomputed with `remember` and `recall` at work."""
    return _RESULTS.get() is not None


def remember(*values: Any) -> tuple[Any, ...]:
    """Returns the values. In a first run that keeps results, it also stores them for the rerun's `recall`."""
    if (results := _RESULTS.get()) is not None:
        results.waiting.append([results.keep(x.detach()) if isinstance(x, Tensor) else _constant(x) for x in values])
    return values


def recall() -> tuple[Any, ...] | None:
    """In a rerun that keeps results, returns what `remember` got at this point. Else it returns None."""
    if (results := _RESULTS.get()) is None or not results.rerunning:
        return None
    return tuple(kept() for kept in results.waiting.popleft())


def recompute(
    segments: Sequence[Segment],
    xs: Sequence[Tensor],
    link: Link,
    stagger: bool,
    keep: Keep | None = None,
    *,
    keeps_results: bool = False,
) -> Step[list[Tensor]]:
    """Passes each slice of `xs` through the segments. In forward, slices do not wait for each other between them."""
    inputs: list[list[tuple[Callable[[], Tensor], _Results | None]]] = [[] for _ in segments]

    def kept(number: int, x: Tensor) -> Callable[[], Tensor]:
        return _constant(x) if keep is None else keep(x, number)

    @torch.no_grad()  # for each of the generator's turns
    def flow(x: Tensor, index: int) -> Step[Tensor]:
        for number, segment in enumerate(segments):
            results = _Results(partial(kept, number)) if keeps_results else None
            inputs[number].append((kept(number, x.detach()), results))
            x = yield from _with_results(segment(x, index), results)
        return x

    outputs = yield from together([flow(x.detach(), index) for index, x in enumerate(xs)], link, stagger=stagger)
    return list(_Segments.apply(outputs, (segments, inputs, link, stagger), *xs))


class _Segments(torch.autograd.Function):
    """Joins the segments' outputs to their inputs in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], plan: tuple[Any, ...], *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.plan = plan
        return tuple(x.detach() for x in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        segments, inputs, link, stagger = ctx.plan
        for segment in reversed(segments):
            leaves, steps = [], []
            for index, (kept, results) in enumerate(inputs.pop()):
                if results is not None:
                    results.rerunning = True
                leaves.append(kept().detach().requires_grad_())
                steps.append(_with_results(segment(leaves[-1], index), results))
            with torch.enable_grad():
                outputs = run(steps, link, stagger=stagger)
            torch.autograd.backward(outputs, grads)
            grads = tuple(x.grad for x in leaves)
            del outputs
        return None, None, *grads


class Rerun:
    """One slice's way through a part of a layer, which stores only its inputs if that is `wanted`.

    Inside another such part it changes nothing. A part that reads what an earlier slice has left in it names that
    slice's rerun as `after`, which then stays a turn ahead.
    """

    def __init__(self, link: Link, wanted: bool, after: Rerun | None = None, *, keeps_results: bool = True) -> None:
        self.active = wanted and torch.is_grad_enabled() and _RERUN.get() is None
        self._link, self._place, self._after, self._keeps_results = link, link.place, after, keeps_results
        self._slots: deque[weakref.ref[_Slot]] = deque()  # the graph owns them, and frees each with its node
        self._results: _Results | None = None
        self._again: Step[None] | None = None  # until the rerun has ended
        self._turns, self._awaited = 0, Booking()

    def record(self, part: Callable[..., Step[T]], *inputs: Operand | Tensor | None) -> Step[T]:
        """Runs `part(*inputs)`. Run twice, it must compute the same, and it must read no other activation."""
        if not self.active:
            return part(*inputs)
        modes = Modes.now()
        keep = partial(_through_hooks, modes.hooks[-1]) if modes.hooks else _constant
        self._results = _Results(keep) if self._keeps_results else None
        self._modes = modes._replace(hooks=[(self._slot, _Slot.tensor)])
        self._again = _again(part, [_stored(x, keep, self._link) for x in inputs])
        return self._first_run(part(*map(_as_it_is, inputs)))

    def call(self, function: Callable[..., T], *inputs: Operand | Tensor | None) -> T:
        """Is `record` for a function that never yields."""
        if not self.active:
            return function(*inputs)

        def part(*inputs: Any) -> Step[T]:
            yield from ()
            return function(*inputs)

        return finish(self.record(part, *inputs))

    def ahead(self, rest: Step[T]) -> Step[T]:
        """Runs what follows the part. Whenever backward launches a collective of that, the rerun gets a turn."""
        return in_turns(rest, self._offering) if self.active else rest

    def finish(self) -> None:
        while self._again is not None:
            self._take_turn()

    def _first_run(self, step: Step[T]) -> Step[T]:
        result = yield from in_turns(step, self._running)
        if isinstance(result, Tensor) and result.requires_grad:
            result.register_hook(lambda _: self.finish())  # also on a rank whose last kernels save nothing
        return result

    @contextmanager
    def _running(self) -> Iterator[None]:
        outside = Modes.now()
        self._modes.set()
        try:
            with _setting(_RERUN, self), _setting(_RESULTS, self._results):
                yield
        finally:
            outside.set()

    @contextmanager
    def _offering(self) -> Iterator[None]:
        self._link.meanwhile = self._take_turn
        try:
            yield
        finally:
            self._link.meanwhile = None

    def _take_turn(self) -> None:
        if self._again is None:
            return
        link, self._turns = self._link, self._turns + 1
        if self._after is not None and self._after._turns < self._turns:
            self._after._take_turn()
        if link.partner is not None and self._awaited.arrival:
            link.partner.offer_turn(self._awaited)
        if self._results is not None:
            self._results.rerunning = True
        place, backward, booked = link.place, link.backward, link.booked
        link.resume(self._place, backward=False)
        try:
            with self._running():
                next(self._again)
        except StopIteration:
            if self._slots:
                raise RuntimeError(_DIFFERS) from None
            self._again = self._after = self._results = None
            del self._modes  # its hooks refer to this object
        self._awaited = Booking() if link.booked is booked else link.booked
        link.resume(place, backward=backward)

    def _slot(self, x: Tensor) -> _Slot:
        """Returns the slot of a tensor that the part saves. The first run makes it, and the rerun fills it."""
        if not self._turns:
            slot = _Slot(self, x.shape)
            self._slots.append(weakref.ref(slot))
            return slot
        if not self._slots:
            raise RuntimeError(_DIFFERS)
        if (found := self._slots.popleft()()) is not None:
            found.fill(x)
        return _Slot(self, x.shape)  # the rerun's own graph is never used, and must keep nothing alive


_DIFFERS = "A recomputed part of a layer saved other tensors in backward than in forward."


class _Slot:
    """What the graph holds in place of a saved tensor."""

    def __init__(self, rerun: Rerun, shape: torch.Size) -> None:
        self._rerun, self._shape = rerun, shape

    def fill(self, x: Tensor) -> None:
        if x.shape != self._shape:
            raise RuntimeError(_DIFFERS)
        self._tensor = x.detach()

    def tensor(self) -> Tensor:
        self._rerun.finish()
        return self._tensor


def remade(x: Operand) -> Operand:
    """Returns a result of the running part in a form that a later matmul takes from the rerun, and does not store."""
    rerun = _RERUN.get()
    return x if rerun is None else x._replace(remake=rerun._slot(x.tensor).tensor)


def _again(part: Callable[..., Step[Any]], inputs: list[Step[Any]]) -> Step[None]:
    values = []
    for each in inputs:
        values.append((yield from each))
    step = part(*values)
    del values
    yield from step


def _as_it_is(x: Operand | Tensor | None) -> Operand | Tensor | None:
    """The rerun gathers a part's input once, so the matmuls in the part need not."""
    return Operand(x.tensor, x.before, seed=x.seed) if isinstance(x, Operand) else x


def _stored(x: Operand | Tensor | None, keep: Callable[[Tensor], Callable[[], Tensor]], link: Link) -> Step[Any]:
    """Keeps of an input what a matmul would. Returns the step that gives it back."""
    if x is None:
        return _restored(_constant(None), None, False, link)
    if isinstance(x, Tensor):
        return _restored(keep(x.detach()), None, x.requires_grad, link)
    kept = x.remake or keep((x.tensor if x.shard is None else x.shard).detach())
    tensor, before, seed = _restored(kept, x.gather, x.tensor.requires_grad, link), x.before, x.seed

    def operand() -> Step[Operand]:
        return Operand((yield from tensor), before, seed=seed)

    return operand()


def _restored(kept: Callable[[], Any], gather: Callable[..., Any] | None, requires_grad: bool, link: Link) -> Step[Any]:
    if (x := kept()) is None:
        return None
    if gather is not None:
        with torch.no_grad():
            pending = gather(x)
        link.book(HALF)
        yield
        link.deferred.run_due()
        x = pending.wait()
    return x.detach().requires_grad_(requires_grad)


def _through_hooks(hooks: tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]], x: Tensor) -> Callable[[], Tensor]:
    """Stores a tensor as autograd would at this point, so that it can be offloaded like any other."""
    pack, unpack = hooks
    return partial(unpack, pack(x))


def _constant(value: T) -> Callable[[], T]:
    return lambda: value


def _with_results(step: Step[T], results: _Results | None) -> Step[T]:
    return step if results is None else in_turns(step, partial(_setting, _RESULTS, results))


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
