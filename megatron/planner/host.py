"""What a rank keeps in its host's memory in place of its GPU's."""

from typing import NamedTuple

from megatron.planner.memory import schedule_of
from megatron.planner.offload import host_slots
from megatron.planner.rank import RankPlan
from megatron.planner.state import optimizer_bytes


class HostMemory(NamedTuple):
    """Bytes of one rank."""

    optimizer: int = 0  # master weights and moments
    activations: float = 0
    checkpoint: int = 0  # the copy that --async-save writes from, averaged over replicas


def host_memory(rank: RankPlan) -> HostMemory:
    return HostMemory(
        optimizer=sum(count * optimizer_bytes(each, rank.workload) for count, each in rank.buckets() if each.offloaded),
        activations=sum(host_slots(rank, schedule_of(rank.config, rank.layout, rank.workload.gpu)).values()),
        checkpoint=_saved_copy(rank),
    )


def _saved_copy(rank: RankPlan) -> int:
    flags, workload = rank.config.checkpoint, rank.workload
    if not (flags.save and flags.async_save):
        return 0
    total = 0
    for count, bucket in rank.buckets():
        if not bucket.frozen:
            saved = bucket.shard * workload.wide_element if flags.no_save_optim else optimizer_bytes(bucket, workload)
            total += count * saved // bucket.replicas
    return total
