"""Muon: a matrix steps along its momentum, orthogonalised. That needs the whole matrix, and no rank may have it.

The momentum lies as the master weights do, so it is cut, saved and loaded like Adam's moments. Each matrix has one
owner in the whole job, and the work goes in rounds of bounded size (exchange.py):

    fetch     momentum that is offloaded comes from the host
    gather    an all-to-all in the team brings the momentum's pieces to their owners
    iterate   each owner orthogonalises its matrices, in batches of one shape
    return    an all-to-all in the team brings the updates' pieces to all that hold them
    spread    an all-reduce gives each replica the others' updates. All terms but one are 0, so the sum is exact.

A round is a generator that yields while its collective is in flight, and runs one turn behind the round before. So
iterations overlap the fetch and the gather of the rounds after, and the return and the spread of the rounds before.
Replicas apply the same bits. Ranks cannot know of a skipped step without reading the device, so they do all its work
and apply none.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from domino import private
from domino.group import Pending
from megatron.config.optimizer import OptimizerConfig
from megatron.fused.reference import Span, copy_masters, whole_masters
from megatron.optim import newton_schulz
from megatron.optim.exchange import Piece, Round, Spread, Traffic, Window, plan
from megatron.optim.offload import Offload
from megatron.parallel.mesh import Mesh


class Muon:
    def __init__(
        self, config: OptimizerConfig, pieces: Sequence[Piece], mesh: Mesh, wide: torch.dtype, offload: Offload
    ) -> None:
        """Every rank must make one. `wide` is the master weights' type."""
        self._config, self._pieces, self._mesh, self._wide = config, pieces, mesh, wide
        self._offload = offload
        self._narrow = newton_schulz.iteration_dtype(config, wide)
        self._polynomials = newton_schulz.polynomials(config)
        if mesh.device.type != "meta":  # there, a rank may be built without peers, only to be measured
            _ = self._lanes

    @cached_property
    def _lanes(self) -> list[list[Round]]:
        return plan(self._pieces, self._mesh, split_qkv=not self._config.muon_no_split_qkv)

    def update(self, lr: float, weight_decay: float, skip: Tensor) -> None:
        """Steps along the stored gradients. Where `skip`, an fp32 scalar on the device, is 1, nothing changes."""
        self._accumulate(skip)
        with newton_schulz.matmul_precision(self._config):
            for rounds in self._lanes:  # one after another: ranks that share one lane may differ in another's length
                _staggered(self._round(each, lr, weight_decay, skip) for each in rounds)

    def _accumulate(self, skip: Tensor) -> None:
        """M -= (1 - momentum) (M - G). bf16 gradients are widened, so they go one layer at a time."""
        held = (piece for piece in self._pieces if piece.slot.rows)
        runs = groupby(held, lambda piece: piece.span.grad.dtype != self._wide and piece.slot.rectangle.layer)
        groups = ((layer, [_momentum_alone(piece.span) for piece in run]) for layer, run in runs)
        for _, spans in self._offload.on_device(groups):
            momenta, grads = [span.master for span in spans], [span.grad.to(self._wide) for span in spans]
            _descend(momenta, grads, 1 - self._config.muon_momentum, 1.0, skip, ascend=True)

    def _round(self, work: Round, lr: float, weight_decay: float, skip: Tensor) -> Iterator[None]:
        # What is in flight is popped, never named, so that its buffer is freed as soon as it has been read.
        fetches = [self._fetch(work.inward)] if work.inward else []
        yield
        flights = [self._gather(work, work.inward, fetches.pop()())] if work.inward else []
        yield
        if work.inward and work.outward:
            batches = self._assemble(work.shapes, work.inward.windows, flights.pop().wait())
            for index in range(len(batches)):
                for polynomial in self._polynomials:
                    batches[index] = newton_schulz.iterate(batches[index], polynomial)
            flights.append(self._return(work, work.outward, batches))
            batches.clear()
        yield
        own = flights.pop().wait() if flights else None
        for spread in work.spreads:
            flights.append(work.replicas.all_reduce(self._among_zeros(spread, own)))
            if spread is work.spreads[-1] and work.replicas.size > 1:
                own = None
                yield
            self._apply(spread, flights.pop().wait(), lr, weight_decay, skip)

    def _fetch(self, traffic: Traffic) -> Callable[[], Tensor]:
        if not traffic.spans:
            return lambda: torch.empty(0, dtype=self._wide, device=self._mesh.device)
        return self._offload.joining(traffic.spans)

    def _gather(self, work: Round, traffic: Traffic, sent: Tensor) -> Pending:
        if traffic.spans and self._config.muon_nesterov:
            grads = torch.cat([span.grad for span in traffic.spans]).to(self._wide)
            sent.lerp_(grads, 1 - self._config.muon_momentum)
        return work.team.all_to_all(sent, traffic.span_counts, traffic.window_counts)

    def _assemble(self, shapes: list[tuple[int, int, int]], windows: list[Window], arrived: Tensor) -> list[Tensor]:
        batches = [arrived.new_empty(shape) for shape in shapes]
        if windows:
            private.foreach_copy_([window.of(batches) for window in windows], _cut(arrived, windows))
        return [newton_schulz.normalised(batch, self._narrow) for batch in batches]

    def _return(self, work: Round, traffic: Traffic, batches: list[Tensor]) -> Pending:
        sent = torch.empty(sum(traffic.window_counts), dtype=self._narrow, device=self._mesh.device)
        if traffic.windows:
            private.foreach_copy_(_cut(sent, traffic.windows), [window.of(batches) for window in traffic.windows])
        return work.team.all_to_all(sent, traffic.window_counts, traffic.span_counts)

    def _among_zeros(self, spread: Spread, own: Tensor | None) -> Tensor:
        size = sum(len(span.master) for span in spread.spans)
        if own is not None and spread.own == slice(0, size):
            return own
        updates = torch.zeros(size, dtype=self._narrow, device=self._mesh.device)
        if own is not None and spread.own:
            updates[spread.own] = own
        return updates

    def _apply(self, spread: Spread, updates: Tensor, lr: float, weight_decay: float, skip: Tensor) -> None:
        parts = list(updates.to(self._wide).split([len(span.master) for span in spread.spans]))
        private.foreach_mul_(parts, [newton_schulz.scale(self._config, shape) for shape in spread.shapes])
        steps = [span._replace(grad=part, moments=()) for span, part in zip(spread.spans, parts)]
        for _, spans in self._offload.on_device([(None, steps)]):
            for batch in whole_masters(spans):
                _descend([span.master for span in batch], [span.grad for span in batch], lr, weight_decay, skip)
                copy_masters(batch)


def _momentum_alone(span: Span) -> Span:
    """Returns the span with its momentum in the master's place, so that nothing else is fetched from the host."""
    return span._replace(master=span.moments[0], moments=(), copy=None)


def _cut(flat: Tensor, windows: Sequence[Window]) -> list[Tensor]:
    parts = flat.split([window.size for window in windows])
    return [part.view(window.rows, window.columns) for part, window in zip(parts, windows)]


def _descend(
    xs: list[Tensor], along: list[Tensor], rate: float, decay: float, skip: Tensor, *, ascend: bool = False
) -> None:
    """Computes x -= rate (along + decay x), or with -along, unless `skip`.

    SGD's kernel does that to many tensors at once.
    """
    private.fused_sgd_(
        xs,
        along,
        [],
        weight_decay=decay,
        momentum=0.0,
        lr=rate,
        dampening=0.0,
        nesterov=False,
        maximize=ascend,
        is_first_step=False,
        found_inf=skip,
    )


def _staggered(rounds: Iterable[Iterator[None]]) -> None:
    """Starts one round a turn. The newest goes first, so its gather is launched before an older one iterates."""
    waiting, running = iter(rounds), deque[Iterator[None]]()
    while (new := next(waiting, None)) or running:
        running.extendleft([new] if new else [])
        running = deque(each for each in running if next(each, True) is None)
