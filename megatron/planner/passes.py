"""How long each unit's forward and backward take: its work, and the collectives that the schedule does not hide.

Unsplit, forward waits for every collective, and backward hides them under the deferred weight gradients. Slices keep
the device and the links busy together, so a branch takes as long as the busiest of them, and a little more where
they are close, since turns and collectives do not pair off evenly. A pair's passes do the same for a whole unit.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple

from megatron.planner.cluster import Cluster, Transfer
from megatron.planner.traffic import activation_bytes, axes_of
from megatron.planner.work import CODEC, Work, work_of
from megatron.spec.model import LayerSpec, PredictionSpec, Unit
from megatron.spec.sublayers import Redone
from megatron.spec.workload import Workload

MATMULS, ATTENTION, MEMORY, HOST = "matmuls", "attention", "memory-bound work", "the host"
FORWARD = {MATMULS: 1 / 3, ATTENTION: 2 / 7, MEMORY: 0.4, HOST: 0.45}  # its share of each
EVENNESS = 4  # the power of the mean that stands for "the busiest"
KERNEL_GAP = 0.5e-6  # on a GPU, for each operator
FULL_PRECISION = 14  # times as long as half precision, without a GPU's tensor cores
Rerun = Literal["goes on", "ends"]  # after a recomputed layer
AXES = ("TP", "CP", "EP")
SUM_OPERATORS, COLLECTIVE_OPERATORS = 5, 10  # an all-reduce in place; any other collective


@dataclass(eq=False)
class Pass:
    """Seconds for one unit and one micro-batch."""

    parts: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by what the device does or waits for
    host: float = 0.0  # beside it
    inside: float = 0.0  # for which each link is busy
    between: float = 0.0
    edge: float = 0.0  # more, if no unit follows whose compute would hide the last slice's collective
    copying: float = 0.0  # that collectives take from the compute which hides them

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def add(self, other: "Pass", times: float = 1) -> "Pass":
        for name, seconds in other.parts.items():
            self.parts[name] += times * seconds
        self.host += times * other.host
        self.inside += times * other.inside
        self.between += times * other.between
        self.copying += times * other.copying
        self.edge = other.edge or self.edge
        return self


class Passes(NamedTuple):
    forward: Pass
    backward: Pass


class _Exchange(NamedTuple):
    """The collectives of one axis, in one branch and pass."""

    axis: str
    transfer: Transfer
    launches: float
    bare: float  # the share of them that starts, in an unsplit backward, with no weight gradient left to run


class UnitTimes:
    """The passes of a job's units, each worked out once. A pass that is not `sliced` runs whole."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self._cluster, self._sliced, self._whole = cluster, workload, replace(workload, slices=1)
        self._passes, self.backward, self.weights = cache(self._work_out), cache(self._backward), cache(self._weights)

    def forward(self, unit: Unit, sliced: bool) -> Pass:
        return self._passes(unit, sliced and self._sliced.slices > 1, False).forward

    def _backward(self, unit: Unit, sliced: bool, postponed: bool, rerun: Rerun | None) -> Pass:
        backward = self._passes(unit, sliced and self._sliced.slices > 1, postponed).backward
        if rerun is None:
            return backward
        again = passes_of(unit, self._sliced if sliced else self._whole, self._cluster, rerun=rerun).forward
        return Pass().add(again).add(backward)

    def _weights(self, unit: Unit) -> Pass:
        """Returns the time of the weight gradients that a backward has postponed."""
        if self._sliced.config.lora.lora_rank:
            return Pass({MATMULS: 0.0})
        return Pass({MATMULS: self.backward(unit, True, True, None).parts[MATMULS]})

    def _work_out(self, unit: Unit, sliced: bool, postponed: bool) -> Passes:
        return passes_of(unit, self._sliced if sliced else self._whole, self._cluster, postponed)


def in_a_pair(forward: Pass, backward: Pass) -> Pass:
    """Returns the time of a unit's forward and another's backward, when each computes while the other waits."""
    both = Pass().add(forward).add(backward)
    waits = sum(both.parts[axis] for axis in AXES)
    if waits:
        compute = both.seconds - waits
        busiest = _busiest(compute + both.copying, max(both.inside, both.between))
        elapsed = min(max(busiest, forward.seconds, backward.seconds), both.seconds)
        for axis in AXES:
            both.parts[axis] *= (elapsed - compute) / waits
    return both


def passes_of(
    unit: Unit, workload: Workload, cluster: Cluster, postponed: bool = False, rerun: Rerun | None = None
) -> Passes:
    """A `postponed` backward leaves out the weight gradients, which then hide none of its collectives. A `rerun` leaves
    out the attention whose output has been kept, and at its end what nobody reads.
    """
    found = Passes(Pass(), Pass())
    branches = unit.branches if isinstance(unit, LayerSpec) else []
    rest = [unit.sent(workload, backward) for backward in (False, True)] if _has_rest(unit) else []
    for branch in branches:
        sent = [branch.sent(workload, backward) for backward in (False, True)]
        rest = [whole - own for whole, own in zip(rest, sent)]
        work = work_of(branch, workload)
        if rerun and workload.config.parallel.keep_attention_output and branch.sublayer.remembered(workload):
            work.attention = 0
        if rerun == "ends" and isinstance(unit, LayerSpec) and branch is unit.unread:
            work.matmuls *= 1 - branch.sublayer.last_matmul_share(workload.config.model.hidden_size)
            sent[0] -= branch.sent_last(workload)
        _add(found, work, sent, cluster, postponed, branch.sublayer.redone(workload))
    if rest:
        _add(found, work_of(unit, workload), rest, cluster, postponed, Redone())
    return found


def _has_rest(unit: Unit) -> bool:
    return isinstance(unit, PredictionSpec) or not isinstance(unit, LayerSpec)


def device_seconds(work: Work, cluster: Cluster) -> dict[str, float]:
    """Returns the time of both passes, by part. On a GPU the host's part is only what the device waits for."""
    element, memory, operator = work.workload.element, cluster.memory_bandwidth * 1e9, cluster.operator_us / 1e6
    slowdown = (FULL_PRECISION if element > 2 else 1) if cluster.on_gpu else max(element / 4, 1)
    return {
        MATMULS: work.matmuls * slowdown / cluster.matmul_tflops / 1e12 + work.weights / memory,
        ATTENTION: work.attention * slowdown / cluster.attention_tflops / 1e12,
        MEMORY: work.moved / memory + (work.operators * KERNEL_GAP if cluster.on_gpu else 0),
        HOST: (work.stalled if cluster.on_gpu else work.operators) * operator,
    }


def _add(
    passes: Passes, work: Work, sent: list[Counter[str]], cluster: Cluster, postponed: bool, redone: Redone
) -> None:
    workload = work.workload
    exchanges = [[*_exchanges(numbers, work, cluster)] for numbers in sent]
    backend = sum(each.launches for both in exchanges for each in both) * cluster.collective_us / 1e6
    seconds = device_seconds(work, cluster)
    if not cluster.on_gpu:
        seconds[HOST] += backend
    host = work.operators * cluster.operator_us / 1e6 + backend if cluster.on_gpu else 0.0
    frozen = bool(workload.config.lora.lora_rank)  # then there are no weight gradients to speak of
    forward = FORWARD | {MATMULS: 1 / 2} if frozen else FORWARD
    for one, own, backward in zip(passes, exchanges, (False, True)):
        shares = {name: 1 - share if backward else share for name, share in forward.items()}
        parts = {name: seconds[name] * shares[name] for name in seconds}
        deferred = parts[MATMULS] / 2 if backward and not frozen else 0  # the weight gradients
        if postponed:
            parts[MATMULS], deferred = parts[MATMULS] - deferred, 0
        if backward:
            again = {MATMULS: redone.matmuls, ATTENTION: redone.attention, MEMORY: redone.between, HOST: redone.between}
            parts = {name: parts[name] + seconds[name] * forward[name] * again[name] for name in parts}
            shares[HOST] += forward[HOST] * redone.between
        one.add(_overlapped(parts, own, workload.slices, deferred))
        one.host += host * shares[HOST]


def _exchanges(numbers: Counter[str], work: Work, cluster: Cluster) -> Iterator[_Exchange]:
    """Yields the collectives. It also adds what launching them, and any codec, costs to `work`."""
    workload = work.workload
    for axis, size in activation_bytes(workload, numbers).items():
        if size:
            summed = axis == "TP" and workload.sharding == "none"
            count = max(numbers[axis] / workload.config.model.hidden_size / (1 + summed), 1) if axis == "TP" else 2
            launches = count * workload.slices
            work.operators += launches * (SUM_OPERATORS if summed else COLLECTIVE_OPERATORS)
            if (
                workload.config.compute.compression.activations
            ):  # a gather codes only a shard, and a scatter decodes one
                work.run(CODEC, numbers[axis] * workload.column / count * (0.7 if axis == "TP" else 1), times=count)
            transfer = cluster.collective(
                workload.layout, axes_of(workload.layout)[axis], size, launches, ring=axis == "TP"
            )
            yield _Exchange(axis, transfer, launches, 0 if summed else 1 / count)


def _overlapped(parts: dict[str, float], exchanges: list[_Exchange], slices: int, deferred: float) -> Pass:
    if not exchanges:
        return Pass(parts)
    compute, (inside, between, copying) = sum(parts.values()), map(sum, zip(*(each.transfer for each in exchanges)))
    sending = inside + between
    if slices == 1:
        bare = sum(each.bare * each.transfer.seconds for each in exchanges) / sending
        together = max(deferred + (1 - bare) * copying, (1 - bare) * sending)
        elapsed, edge = compute - deferred + bare * sending + together, 0.0
    else:
        busiest = _busiest(compute + copying, max(inside, between))
        elapsed, edge = max(busiest, (compute + sending) / slices), min(compute, sending) / slices
    waits = {each.axis: (elapsed - compute) * each.transfer.seconds / sending for each in exchanges}
    return Pass(parts | waits, 0.0, inside, between, edge, copying)


def _busiest(device: float, link: float) -> float:
    return (device**EVENNESS + link**EVENNESS) ** (1 / EVENNESS)
