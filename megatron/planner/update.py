"""The time of weights and gradients: their collectives, and the optimizer.

The collectives of a round are played through in the program's order (moves.py). They queue on one link.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from megatron.planner.cluster import Cluster, Transfer
from megatron.planner.moves import Item, first_unit
from megatron.planner.muon import muon_traffic
from megatron.planner.passes import FULL_PRECISION, Pass
from megatron.planner.rank import RankPlan
from megatron.planner.state import BucketPlan, optimizer_bytes
from megatron.planner.traffic import bucket_bytes
from megatron.planner.work import CODEC
from megatron.spec import muon
from megatron.spec.model import Unit
from megatron.spec.program import Round, Schedule

SCATTERS_IN_FLIGHT = 2  # units, as in megatron/parallel/store.py
BUCKET_OPERATORS = 15  # in a step


class _Message(NamedTuple):
    link: float = 0.0  # seconds
    device: float = 0.0


class _Messages(NamedTuple):
    """What a unit's buckets send."""

    gather: _Message
    scatter: _Message
    total: _Message  # the sum over replicas
    remote: bool  # they cross the network


class _Clock:
    def __init__(self) -> None:
        self.now = self.free = 0.0  # of the device; when the link has sent all that is launched
        self.arrivals: dict[int, float] = {}  # of each unit's latest gather
        self._scatters = deque([0.0] * SCATTERS_IN_FLIGHT)

    def launch(self, message: _Message) -> float:
        """Returns when it will have arrived."""
        if not message.link:
            return 0.0
        self.free = max(self.free, self.now) + message.link
        self.now += message.device
        return self.free

    def compute(self, seconds: float, on_link: float) -> None:
        if self.free > self.now:
            self.free += on_link
        self.now += seconds

    def sum(self, messages: _Messages, final: bool) -> None:
        self.now = max(self.now, self._scatters.popleft())
        self._scatters.append(self.launch(messages.scatter))
        if final:
            self.launch(messages.total)


class WeightTraffic:
    """Times the gathers and sums of one rank."""

    def __init__(self, rank: RankPlan, schedule: Schedule, cluster: Cluster) -> None:
        by_unit = {unit: _messages(rank, unit, cluster) for unit in rank.units}
        self._messages, self._schedule = [by_unit[unit] for unit in rank.order], schedule
        self._sends = any(each.scatter.link or each.total.link for each in by_unit.values())
        # A graph waits for its sums. So in effect does an eager round, if the next one's gathers queue behind them.
        self._finishes = rank.workload.replayed or schedule.zero_stage == 3

    def waits(
        self, current: Round, items: Sequence[tuple[Item, float, list[dict[int, Pass]]]], pace: float
    ) -> tuple[float, float]:
        """Returns the seconds that they add to a round, and those for which its final sums go on after it.

        Each item comes with its seconds and its units' passes. The host slows them all by `pace`.
        """
        steady = not any(task.first or task.final for task in current.tasks)
        if not self._sends or (steady and self._schedule.zero_stage < 2):
            return 0.0, 0.0
        clock, waited = _Clock(), 0.0
        for item, seconds, passes in items:
            start, alone = clock.now, {each: each.seconds for units in passes for each in set(units.values())}
            apart = sum(alone[each] for units in passes for each in units.values())
            scale = pace * seconds / apart if apart else 0
            for action, unit, task in item.moves:
                messages = self._messages[unit]
                if action == "compute":
                    own = passes[task][unit]
                    clock.compute(scale * alone[own], own.between if messages.remote else own.inside)
                elif action == "gather":
                    clock.arrivals[unit] = clock.launch(messages.gather)
                elif action == "wait":
                    clock.now = max(clock.now, clock.arrivals.get(unit, 0))
                else:
                    clock.sum(messages, item.tasks[task].final)
            waited += item.times * max(clock.now - start - scale * apart, 0)
        if self._finishes and clock.free > clock.now:
            waited, clock.now = waited + clock.free - clock.now, clock.free
        end = clock.now
        for ended in current.tasks:
            for unit in reversed(ended.trailed):
                clock.sum(self._messages[first_unit(self._schedule, ended.stage) + unit], final=True)
        return waited, 0.0 if steady else max(clock.now, clock.free) - end


def _messages(rank: RankPlan, unit: Unit, cluster: Cluster) -> _Messages:
    transfers = [_transfers(rank, bucket, cluster) for bucket in rank.buckets_of(unit)]
    messages = [
        _Message(sum(each.seconds for each in kind), sum(each.copying for each in kind)) for kind in zip(*transfers)
    ]
    gather, scatter, total = messages or [_Message()] * 3
    return _Messages(gather, scatter, total, any(each.between for bucket in transfers for each in bucket))


def _transfers(rank: RankPlan, bucket: BucketPlan, cluster: Cluster) -> list[Transfer]:
    """A bucket's gather, scatter and sum. Each also copies: into a flat buffer and out of one, or to 8 bits."""
    workload, (shards, replicas) = rank.workload, bucket.axes
    codec = (
        ((workload.fused and CODEC.fused_passes) or CODEC.passes) if rank.config.compute.compression.gradients else 0
    )
    passes = (3 if bucket.stage > 1 else 2) + (0 if workload.gpu else 1) + codec  # over the whole gradients
    copies = (
        2 * bucket.whole * workload.element + bucket.shard * (workload.wide_element + workload.element),
        (passes * bucket.whole + 3 * bucket.shard) * workload.gradient_element,
        codec * bucket.shard * workload.gradient_element,
    )
    found = []
    for axes, sent, copied in zip((shards, shards, replicas), bucket_bytes(rank, bucket), copies):
        inside, between, copying = cluster.collective(rank.layout, axes, sent)
        if sent:
            copying += copied / cluster.memory_bandwidth / 1e9
        found.append(Transfer(inside, between, copying))
    return found


def optimizer_seconds(rank: RankPlan, cluster: Cluster) -> float:
    """Returns the time to clear the gradients, take their norm and update the weights."""
    workload, state = rank.workload, rank.state
    shard = sum(count * bucket.shard for count, bucket in rank.buckets() if not (bucket.frozen or bucket.offloaded))
    narrow = workload.element < workload.wide_element
    each = 2 * (workload.wide_element + workload.gradient_element) + (workload.element if narrow else 0)
    if not workload.fused:  # the clip and the half-precision copy are passes of their own
        each += 2 * workload.gradient_element + (workload.wide_element if narrow else 0)
    seconds = (state.gradients + 2 * state.moments + shard * each) / cluster.memory_bandwidth / 1e9
    if not cluster.on_gpu:
        seconds += BUCKET_OPERATORS * len(rank.order) * cluster.operator_us / 1e6
    return seconds + _offload_seconds(rank, cluster) + (_muon_seconds(rank, cluster) if rank.config.uses_muon else 0)


def _offload_seconds(rank: RankPlan, cluster: Cluster) -> float:
    """The fetches set the pace, and hide the kernels and the way home."""
    workload, fetched, gradients = rank.workload, 0, 0
    for count, bucket in rank.buckets():
        if bucket.offloaded:
            fetched += count * optimizer_bytes(bucket, workload)
            gradients += count * bucket.shard * workload.gradient_element  # read for their norm
    return cluster.host_copy(fetched) + gradients / cluster.memory_bandwidth / 1e9


def _muon_seconds(rank: RankPlan, cluster: Cluster) -> float:
    """A stage's ranks share its matrices, and the rounds overlap their traffic and a second fetch of the momentum."""
    layout, flags = rank.layout, rank.config.optimizer
    flops = sum(count * _muon_flops(unit, not flags.muon_no_split_qkv) for unit, count in rank.units.items())
    slowdown = {"medium": 1, "high": 2}.get(flags.muon_fp32_matmul_prec, FULL_PRECISION) if cluster.on_gpu else 1
    own = flops * flags.muon_num_ns_steps * layout.pp / layout.world_size
    everyone = ("tp", *layout.shard_axes("dense"), *layout.replica_axes("dense"))
    traffic = cluster.collective(layout, everyone, muon_traffic(rank), ring=False)
    on_host = sum(count * bucket.matrices // bucket.replicas for count, bucket in rank.buckets() if bucket.offloaded)
    fetching = cluster.host_copy(on_host * rank.workload.wide_element)
    return max(own * slowdown / cluster.matmul_tflops / 1e12, traffic.seconds, fetching)


@lru_cache(maxsize=64)
def _muon_flops(unit: Unit, split_qkv: bool) -> int:
    trained = (weight for stack in unit.parameters() for weight in stack if not weight.frozen)
    return sum(each.flops for each in muon.matrices(trained, split_qkv))
