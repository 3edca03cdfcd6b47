"""The weights, gradients and optimizer state that a rank holds, to the byte, from the layout that its buckets use."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from megatron.config.layout import Axes, Layout, WeightClass
from megatron.spec import muon
from megatron.spec.buckets import STAGING_BUFFERS, lay_out, stage_of, staging_size
from megatron.spec.model import Branch, Unit
from megatron.spec.weights import Position, Rectangle, Stack
from megatron.spec.workload import Workload


class BucketPlan(NamedTuple):
    stage: int  # ZeRO's, or 0 where nothing is cut
    shards: int
    replicas: int
    whole: int  # elements
    shard: int
    repeated: int  # of the shard's elements, those that every TP rank holds
    matrices: int  # and those that Muon would take
    largest: int  # elements of the largest whole matrix among them
    axes: tuple[Axes, ...]  # of its shards, and of its replicas
    frozen: bool = False  # it has no gradients, master copy or moments
    offloaded: bool = False  # its master weights and moments are on the host


class State(NamedTuple):
    """Bytes that the device keeps between steps."""

    weights: int  # what the matmuls read; under ZeRO 3 they are gathered from the master's shards
    master: int  # fp32 copies or shards or their remainders, where they are not the weights themselves
    gradients: int
    moments: int
    staging: int = 0  # through which offloaded state passes

    @classmethod
    def of(cls, buckets: Iterable[tuple[int, BucketPlan]], workload: Workload) -> "State":
        """Each bucket comes with how many there are of it."""
        whole = master = gradients = moments = 0
        for count, bucket in buckets:
            if bucket.frozen:
                whole += count * bucket.shard
                continue
            if bucket.stage < 3:
                whole += count * bucket.whole
            gradients += count * (max(bucket.whole, bucket.shard) if bucket.stage == 1 else bucket.shard)
            if not bucket.offloaded:
                moments += count * moment_bytes(bucket, workload)
                if is_split(bucket, workload):
                    master += count * bucket.shard * (workload.wide_element - workload.element)
                elif bucket.stage > 0 or workload.wide_element > workload.element:
                    master += count * bucket.shard * workload.wide_element
            elif bucket.stage > 0:  # the shard that weights are gathered from
                whole += count * bucket.shard
        gradients *= workload.gradient_element if workload.config.run.runs_backward else 0
        return cls(whole * workload.element, master, gradients, moments)


def is_split(bucket: BucketPlan, workload: Workload) -> bool:
    """Says whether a trained bucket on the device keeps only the remainders of its master weights."""
    return workload.config.optimizer.keeps_remainders and workload.config.compute.bf16 and bucket.stage < 3


def moment_bytes(bucket: BucketPlan, workload: Workload) -> int:
    others = bucket.shard - bucket.matrices
    return bucket.matrices * _moments_of_weight(True, workload) + others * _moments_of_weight(False, workload)


def optimizer_bytes(bucket: BucketPlan, workload: Workload) -> int:
    """Returns the bytes of a trained bucket's master weights and moments."""
    return bucket.shard * workload.wide_element + moment_bytes(bucket, workload)


def staging_bytes(buckets: Iterable[tuple[int, BucketPlan]], workload: Workload) -> int:
    if workload.config.run.skip_train:
        return 0
    weights = staging_size(sum(count * bucket.shard for count, bucket in buckets if bucket.offloaded))
    return STAGING_BUFFERS * weights * (workload.wide_element + _moments_of_weight(False, workload))


def _moments_of_weight(matrix: bool, workload: Workload) -> int:
    narrow = workload.config.optimizer.narrow_moments
    return sum(2 if name in narrow else workload.wide_element for name in workload.config.moments(matrix))


@lru_cache(maxsize=4096)
def buckets_of(unit: Unit, layout: Layout, tp_rank: int, only: WeightClass | None = None) -> list[BucketPlan]:
    """Returns a unit's buckets on the EP rank with the most experts.

    With `only`, it returns that class's part, as if it had a bucket to itself.
    """
    groups: dict[tuple[tuple[Axes, ...], bool], list[tuple[Rectangle, ...]]] = {}
    for parameter in placed(unit, layout, tp_rank):
        if only in (None, parameter[0].zero_class):
            groups.setdefault((layout.bucket_axes(parameter[0].zero_class), parameter[0].frozen), []).append(parameter)
    found = []
    for (axes, frozen), parameters in groups.items():
        shards, replicas = map(layout.size, axes)
        stage = stage_of(layout.zero_stage, shards, frozen)
        if not stage:
            shards, replicas = 1, shards * replicas
        slots = [slot for each in lay_out(parameters, shards, 0) for slot in each]
        if frozen:
            found.append(BucketPlan(stage, shards, 1, slots[-1].whole.stop, slots[-1].share.stop, 0, 0, 0, axes, True))
            continue
        matrices = sum(extent for slot, extent in muon.extents(slots) if muon.is_matrix(slot.rectangle))
        largest = max((each.size for each in muon.matrices((slot.rectangle for slot in slots), False)), default=0)
        repeated = sum(slot.share.stop - slot.share.start for slot in slots if "tp" in slot.rectangle.sums)
        sizes = slots[-1].whole.stop, slots[-1].share.stop, repeated if layout.tp > 1 else 0, matrices, largest
        found.append(BucketPlan(stage, shards, replicas, *sizes, axes))
    return found


def placed(part: Unit | Branch, layout: Layout, tp_rank: int) -> list[tuple[Rectangle, ...]]:
    """Returns this part's parameters on the EP rank with the most experts."""
    return _placed(part, Position(layout.tp, tp_rank, layout.ep, 0, layout.etp, tp_rank % layout.etp))


@lru_cache(maxsize=1024)
def _placed(unit: Unit | Branch, position: Position) -> list[tuple[Rectangle, ...]]:
    return [position.place(stack) for stack in _parameters(unit)]


@lru_cache(maxsize=256)
def _parameters(unit: Unit | Branch) -> list[Stack]:
    return [stack for stack in unit.parameters() if stack and stack[0].role != "buffer"]
