"""Estimates of the memory and the traffic of Muon's update. megatron/optim/muon.py describes its rounds."""

from collections import defaultdict
from typing import NamedTuple

from megatron.config.layout import WEIGHT_CLASSES
from megatron.planner.rank import RankPlan
from megatron.planner.state import BucketPlan
from megatron.spec.muon import ROUND_ELEMENTS, round_elements


class _Lane(NamedTuple):
    """The matrices of one team."""

    team: int
    replicas: int
    held: int  # elements on this rank
    largest: int  # elements of a whole matrix
    offloaded: bool  # some of their momentum is on the host


def muon_buffers(rank: RankPlan) -> float:
    """Bytes, while a round is at work, the next is gathered and the one before is on its way back."""
    wide, narrow, most = rank.workload.wide_element, _narrow_element(rank), 0.0
    for team, replicas, held, largest, offloaded in _lanes(rank):
        own = max(largest, round_elements(held * team, team, replicas))
        spread = min(held, own * replicas, max(own, ROUND_ELEMENTS))
        flying = own * (2 if team > 1 else 1) * (wide + narrow)
        if replicas > 1:
            flying += spread * narrow
        if offloaded:  # the round after the next is being fetched
            flying += own * wide
        both_types = wide + narrow if narrow < wide else wide
        working = max(own * (wide + both_types), 3 * own * narrow, spread * both_types)
        most = max(most, working + flying if held > own * replicas else working)
    return most


def muon_traffic(rank: RankPlan) -> float:
    """Bytes that a rank sends in a step: the gather and the return in its team, and the sum over its replicas."""
    wide, narrow = rank.workload.wide_element, _narrow_element(rank)
    return sum(
        held * ((wide + narrow) * (1 - 1 / team) / replicas + 2 * narrow * (1 - 1 / replicas))
        for team, replicas, held, *_ in _lanes(rank)
    )


def _lanes(rank: RankPlan) -> list[_Lane]:
    found: dict[tuple[int, int], list[tuple[int, BucketPlan]]] = defaultdict(list)
    for kind in WEIGHT_CLASSES if rank.config.uses_muon else ():
        cut = rank.layout.etp if kind == "expert" else rank.layout.tp
        for count, bucket in rank.buckets(kind):
            found[cut * bucket.shards, bucket.replicas].append((count, bucket))
    return [
        _Lane(
            *ranks,
            sum(count * each.matrices for count, each in buckets),
            max(each.largest for _, each in buckets),
            any(each.offloaded for _, each in buckets),
        )
        for ranks, buckets in found.items()
    ]


def _narrow_element(rank: RankPlan) -> int:
    rounds = rank.config.optimizer.muon_fp32_matmul_prec == "medium" and rank.workload.wide_element == 4
    return 2 if rounds else rank.workload.wide_element
