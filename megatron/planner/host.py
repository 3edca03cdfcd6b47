"""What a rank keeps in its host's memory in place of its GPU's."""

from typing import NamedTuple

from megatron.planner.rank import RankPlan


class HostMemory(NamedTuple):
    """Bytes of one rank."""

    optimizer: int = 0  # master weights and moments
    activations: float = 0


def host_memory(rank: RankPlan) -> HostMemory:
    return HostMemory()
