"""All of a rank's weights and gradients, in buckets, and when each bucket moves.

A *unit* is the embedding, a layer or the head; it has one bucket for each pair of groups that its weights use,
and frozen weights have buckets of their own.
The step's program says what moves at each unit. Weights are gathered once for all slices, and gradients leave when
the last slice has left the unit in backward, behind its weight gradients. These moments are places in the autograd
graph, the same on every rank, so the order of launches never depends on timing.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from domino import private
from domino.host import Host
from megatron.config.optimizer import OptimizerConfig
from megatron.parallel.buckets import Bucket
from megatron.parallel.initial import initialise
from megatron.parallel.mesh import Mesh
from megatron.parallel.shards import Records, Shard
from megatron.spec.buckets import Slot, lay_out, offloaded
from megatron.spec.program import Schedule, Task, Visit, visits
from megatron.spec.weights import Rectangle

_SCATTERS_IN_FLIGHT = 2  # units; each holds a copy of its whole gradients


class Store:
    def __init__(
        self, units: dict[str, Records], mesh: Mesh, grad_dtype: torch.dtype | None, optimizer: OptimizerConfig
    ) -> None:
        self.mesh, self.host = mesh, Host(mesh.link, mesh.device)
        self.buckets: list[Bucket] = []  # of the weights that are trained
        self.every_bucket: list[Bucket] = []
        # The trained ones of each unit. A tied weight belongs to the first unit that has it.
        self.owned: dict[str, list[Bucket]] = {name: [] for name in units}
        self._scattering: deque[list[Bucket]] = deque()
        parts = list(_parts(units, mesh))
        shard_sizes = [_shard_size(part, mesh) for _, part in parts if not _first(part).frozen]
        on_host = offloaded(shard_sizes, optimizer.offloaded_share)
        host_buffer = partial(self.host.buffer, pin=not optimizer.no_pin_cpu_params)
        homes: dict[nn.Parameter, Bucket] = {}
        for name, part in parts:
            kind, frozen = _first(part).zero_class, _first(part).frozen
            home = host_buffer if len(self.buckets) < on_host and not frozen else None
            groups = mesh.shards[kind], mesh.replicas[kind]
            bucket = Bucket(part, *groups, mesh.layout.zero_stage, grad_dtype, home, optimizer.keeps_remainders)
            self.every_bucket.append(bucket)
            if not frozen:
                self.buckets.append(bucket)
                self.owned[name].append(bucket)
            homes |= dict.fromkeys(part, bucket)
        self.used = {name: list(dict.fromkeys(map(homes.__getitem__, records))) for name, records in units.items()}
        self._partial_grads = self._find_partial_grads()

    def draw(self, seed: int, only: Container[str] | None = None) -> None:
        """Gives the weights, or those named, their initial values."""
        pairs = zip(self.weights(), (slot.rectangle for _, slot in _own_slots(self.every_bucket)))
        initialise([pair for pair in pairs if only is None or pair[0].name in only], seed)
        self.master_changed()

    def _find_partial_grads(self) -> list[tuple[int, list[Tensor]]]:
        """Returns, for each group over which some gradients are partial sums, its place in the mesh and those
        gradients.
        """
        slots = sorted(self.slots(), key=lambda found: (found[1].rectangle.name, found[1].rows.start))
        found = [
            (index, [bucket.grad_shard[slot.owned] for bucket, slot in slots if group.name in slot.rectangle.sums])
            for index, group in enumerate(self.mesh.groups)
        ]
        return [(index, grads) for index, grads in found if grads]

    def slots(self) -> Iterator[tuple[Bucket, Slot]]:
        """Every trained rectangle of which this rank owns some rows."""
        return _own_slots(self.buckets)

    def weights(self) -> list[Shard]:
        """Returns views of the master weights, and of the frozen ones."""
        return [self._master(bucket, slot) for bucket, slot in _own_slots(self.every_bucket)]

    def _master(self, bucket: Bucket, slot: Slot) -> Shard:
        shard = self._shard(bucket, slot, bucket.master)
        if bucket.split:
            return replace(shard, tensor=bucket.own_weights(slot).view_as(shard.tensor), remainder=shard.tensor)
        return shard

    def shards(self, flat: Callable[[Bucket], Tensor]) -> list[Shard]:
        """Views of a buffer that each trained bucket has in the layout of its master weights."""
        return [self._shard(bucket, slot, flat(bucket)) for bucket, slot in self.slots()]

    def _shard(self, bucket: Bucket, slot: Slot, flat: Tensor) -> Shard:
        sharing = [*bucket.repeated_over, *(group for group in self.mesh.groups if group.name in slot.rectangle.sums)]
        return Shard.of(slot.rectangle, slot.rows, flat[slot.owned], sharing)

    def master_changed(self, *, copied: bool = False) -> None:
        """`copied`: each bucket's `copy` is up to date."""
        for bucket in self.every_bucket:
            bucket.master_changed(copied)

    def zero_grads(self) -> None:
        for bucket in self.buckets:
            bucket.zero_grads()

    def reduce(self, unit: str, final: bool) -> None:
        unsettled = []
        while len(self._scattering) >= _SCATTERS_IN_FLIGHT:
            unsettled += [bucket for bucket in self._scattering.popleft() if bucket.settle()]
        for bucket in self.owned[unit]:
            bucket.reduce(final, self.mesh.codec if self.mesh.compression.gradients else None)
        self._scattering.append(unsettled + self.owned[unit])

    def finish_buckets(self) -> None:
        """Waits for the sums over data-parallel ranks."""
        self._scattering.clear()
        unsettled = self.buckets
        while unsettled:
            unsettled = [bucket for bucket in unsettled if bucket.settle()]
        for bucket in self.buckets:
            bucket.finish()

    def abandon(self) -> None:
        """Forgets what a pass that never ran to its end had in flight."""
        self._scattering.clear()
        for bucket in self.every_bucket:
            bucket.abandon()

    def finish_grads(self) -> None:
        """Completes every sum: over data-parallel ranks first, so that replicas then add the same numbers."""
        self.finish_buckets()
        for index, grads in self._partial_grads:
            total = self.mesh.groups[index].all_reduce(grads[0] if len(grads) == 1 else torch.cat(grads)).wait()
            if len(grads) > 1:
                private.foreach_copy_(grads, total.split([len(grad) for grad in grads]))


def _parts(units: dict[str, Records], mesh: Mesh) -> Iterator[tuple[str, Records]]:
    """Yields the parameters of each bucket, with the name of its unit."""
    placed: set[nn.Parameter] = set()
    for name, records in units.items():
        parts: dict[object, Records] = {}
        for parameter in (parameter for parameter in records if parameter not in placed):
            first = records[parameter][0]
            key = mesh.layout.bucket_axes(first.zero_class), parameter.dtype, first.frozen
            parts.setdefault(key, {})[parameter] = records[parameter]
        placed.update(records)
        yield from ((name, part) for part in parts.values())


def _first(part: Records) -> Rectangle:
    return next(iter(part.values()))[0]


def _shard_size(part: Records, mesh: Mesh) -> int:
    shards = mesh.shards[_first(part).zero_class].size if mesh.layout.zero_stage else 1
    return lay_out(part.values(), shards, 0)[-1][-1].share.stop


def _own_slots(buckets: Sequence[Bucket]) -> Iterator[tuple[Bucket, Slot]]:
    return ((bucket, slot) for bucket in buckets for slot in bucket.slots if slot.rows)


class WeightPrefetch:
    """Moves the weights and gradients of one micro-batch's way through a stage and back, as the program's visits say.

    The first slice calls `enter` and the last calls `leave`. Backward mirrors that, so a hook on what `leave` saw
    fires before any of the unit's work, and a hook on what `enter` saw fires after all of it.
    """

    def __init__(self, store: Store, units: Sequence[str], forward: Task, schedule: Schedule) -> None:
        self._store, self._units, self._task, self._schedule = store, units, forward, schedule
        self._idle = schedule.zero_stage == 0 and not forward.final
        self._forward = [] if self._idle else visits(forward, schedule)
        self._backward: list[Visit] = []
        self._unfinished = set(range(len(units)))

    def enter(self, index: int, x: Tensor) -> None:
        if self._idle:
            return
        self._arrive(self._forward[index])
        if torch.is_grad_enabled() and x.requires_grad:
            x.register_hook(lambda _: self._done(index))

    def leave(self, index: int, x: Tensor) -> None:
        if self._idle:
            return
        recorded = torch.is_grad_enabled() and x.requires_grad
        if recorded:
            x.register_hook(lambda _: self._begin(index))
        if not recorded or (self._forward[index].frees and not self._backward):
            self._release(index)

    def turn_back(self, backward: Task) -> None:
        """Backward starts. A unit that runs forward from now on is being recomputed, and keeps its weights."""
        self._task = backward
        self._backward = [] if self._idle else visits(backward, self._schedule)

    def finish(self) -> None:
        """Backward has ended. Sees to what is left, such as the embedding's gradients."""
        if not self._idle:
            for index in sorted(self._unfinished, reverse=True):
                self._done(index)

    def _begin(self, index: int) -> None:
        for bucket in self._buckets(index):
            bucket.open_grads()
        self._arrive(self._backward[index])

    def _done(self, index: int) -> None:
        self._unfinished.remove(index)
        self._release(index)
        if self._backward[index].sums:
            unit = self._units[index]
            self._store.mesh.link.deferred.add(partial(self._store.reduce, unit, self._task.final), unit=unit)

    def _arrive(self, visit: Visit) -> None:
        slot = self._task.slot
        if visit.reads:
            for bucket in self._buckets(visit.unit):
                bucket.request((slot, visit.unit))
            for bucket in self._buckets(visit.unit):
                bucket.acquire((slot, visit.unit))
        for user, unit in visit.gathers:
            if user != slot or unit in self._unfinished:  # a rerun does not fetch what backward has left
                for bucket in self._buckets(unit):
                    bucket.request((user, unit))

    def _release(self, index: int) -> None:
        for bucket in self._buckets(index):
            bucket.release((self._task.slot, index))

    def _buckets(self, index: int) -> list[Bucket]:
        return self._store.used[self._units[index]]
