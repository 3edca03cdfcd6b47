"""The bytes that a rank sends in one step, by axis.

On n ranks a gather, a scatter or an all-to-all sends (n - 1) / n of its tensor, and an all-reduce twice that. Experts
are taken to be evenly loaded. Statistics, and the sums of gradients that only some TP ranks share, are left out.
"""

from collections import Counter

from domino.compression import BLOCK, coded_width
from megatron.config.layout import Axes, Layout, WeightClass
from megatron.planner.memory import schedule_of
from megatron.planner.moves import first_unit, moves_of
from megatron.planner.muon import muon_traffic
from megatron.planner.rank import RankPlan
from megatron.planner.rounds import kinds_of, on_rank, shape_of, streams_of
from megatron.planner.state import BucketPlan
from megatron.spec.program import Round
from megatron.spec.workload import Workload


def traffic(rank: RankPlan) -> dict[str, float]:
    workload, layout = rank.workload, rank.layout
    again: Counter[object] = Counter(rank.spec.kinds[layer] for group in rank.recomputed for layer in group)
    sent: Counter[str] = Counter()  # numbers for each token
    for unit, count in rank.units.items():
        for backward, times in ((False, count + again[unit]), (True, count)):
            sent.update({axis: times * numbers for axis, numbers in unit.sent(workload, backward).items()})
    for layer in rank.rerun_ends:
        if branch := rank.spec.kinds[layer].unread:
            sent -= branch.sent_last(workload)
    found = {axis: size * rank.microbatches for axis, size in activation_bytes(workload, sent).items()}
    found["TP"] += partial_sum_bytes(rank)
    stages = layout.pp * layout.chunks
    sends = sum(times * streams_of(each, stages)[1] for each, times in _rounds(rank))
    return found | {
        "DP": weight_traffic(rank) + muon_traffic(rank),
        "PP": sends * boundary_bytes(workload) + table_bytes(rank),
    }


def _rounds(rank: RankPlan) -> list[tuple[Round, int]]:
    """Returns a round of each kind that the rank's program has, and how many it has of that kind."""
    schedule, count = schedule_of(rank.config, rank.layout, rank.workload.gpu), rank.microbatches
    kinds = kinds_of(shape_of(schedule), rank.pp_rank, count)
    return [(on_rank(kind, schedule, rank.pp_rank, count > 1), times) for kind, times in kinds.items()]


def axes_of(layout: Layout) -> dict[str, Axes]:
    """The groups that carry activations, by the names that the spec's `sent` gives them."""
    return {"TP": ("tp",), "CP": ("cp",), "EP": layout.dispatch_axes}


def activation_bytes(workload: Workload, sent: Counter[str]) -> dict[str, float]:
    """Returns the bytes, by axis, of a micro-batch that exchanges these numbers for each token."""
    layout, model, coded = workload.layout, workload.config.model, workload.config.compute.compression.activations
    rows = {"TP": _stream_row(workload), "CP": model.head_width, "EP": model.hidden_size}
    return {
        axis: sent[axis] * workload.tokens * _bytes(coded, rows[axis], workload.element) * _leaving(layout.size(axes))
        for axis, axes in axes_of(layout).items()
    }


def boundary_bytes(workload: Workload) -> float:
    """Returns the bytes that a micro-batch sends from one stage to the next."""
    coded = workload.config.compute.compression.activations
    return workload.stream / workload.stream_element * _bytes(coded, _stream_row(workload), workload.stream_element)


def partial_sum_bytes(rank: RankPlan) -> float:
    return 2 * _leaving(rank.layout.tp) * rank.partial_gradients


def table_bytes(rank: RankPlan) -> float:
    """Returns the bytes of the embedding's gradient that travel between the pipeline's ends."""
    if not rank.config.model.embeds_at_both_ends or rank.first == rank.last:
        return 0
    (words, hidden), shards = rank.spec.embedding.words.shape, rank.layout.size(rank.layout.shard_axes("dense"))
    return rank.workload.part(words) * hidden * rank.workload.gradient_element / shards


def _stream_row(workload: Workload) -> int:
    hidden = workload.config.model.hidden_size
    return workload.part(hidden) if workload.sharding == "hidden" else hidden


def weight_traffic(rank: RankPlan, only: WeightClass | None = None) -> float:
    """Returns the bytes of weights and gradients that travel over the data-parallel ranks."""
    schedule, counts = schedule_of(rank.config, rank.layout, rank.workload.gpu), Counter[tuple[str, int]]()
    for current, times in _rounds(rank):
        for item in moves_of(current, schedule, rank.sharing):
            for action, at, _ in item.moves:
                counts[action, at] += times * item.times
        for task in current.tasks:
            counts.update(("sum", first_unit(schedule, task.stage) + at) for at in range(task.trailing))
    total = 0.0
    for at, unit in enumerate(rank.order):
        for bucket in rank.buckets_of(unit, only):
            gather, scatter, over_replicas = bucket_bytes(rank, bucket)
            total += counts["gather", at] * gather + counts["sum", at] * scatter + over_replicas
    return total


def bucket_bytes(rank: RankPlan, bucket: BucketPlan) -> tuple[float, float, float]:
    """Returns the bytes of a bucket's gather of weights, its scatter of gradients, and their sum over replicas."""
    workload, sent = rank.workload, bucket.shard * (bucket.shards - 1)
    if bucket.frozen:
        return sent * workload.element, 0, 0
    element = _bytes(rank.config.compute.compression.gradients, BLOCK, workload.gradient_element)
    sums = workload.gradient_element if bucket.stage and bucket.replicas > 2 else element  # else a third rounding
    return sent * workload.element, sent * element, bucket.shard * _leaving(bucket.replicas) * (element + sums)


def _bytes(coded: bool, row: int, exact: int) -> float:
    """Returns the bytes of one number on the link."""
    return coded_width(row) / row if coded else exact


def _leaving(ranks: int) -> float:
    return (ranks - 1) / ranks
