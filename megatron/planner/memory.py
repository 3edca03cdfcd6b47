"""An estimate of a step's peak memory, from what the spec says that each unit stores for backward.

Memory peaks in backward: early, when a micro-batch's activations are all stored, or later, when more of ZeRO's
buffers are in flight. The estimate counts tensors only: not an allocator's slack, CUDA's context
or NCCL's buffers. GPUs and CPUs differ in what their kernels store, and in how a scatter is done.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from megatron.config import Config
from megatron.config.layout import Layout
from megatron.planner.muon import muon_buffers
from megatron.planner.offload import offloaded_by_unit
from megatron.planner.open_passes import most_open, rerun_bytes, stored_by_chunk, widest_input
from megatron.planner.rank import RankPlan
from megatron.planner.state import BucketPlan, State
from megatron.spec.model import LayerSpec, Unit
from megatron.spec.program import Schedule
from megatron.spec.schedule import one_forward_one_backward
from megatron.spec.workload import Workload

GAPS = 1 / 5  # of the stored activations. On the simulated GPU, GPT-3 has a quarter, Llama a sixth and Qwen3 none.


class Memory(NamedTuple):
    """Bytes at the peak."""

    state: State
    activations: float  # stored for backward, and the working tensors of one unit
    buffers: float  # whole weights and gradients of the units that are in use or in flight
    beside_graphs: float

    @property
    def peak(self) -> float:
        return sum(self.state) + self.activations + self.buffers + self.beside_graphs


@lru_cache(maxsize=64)
def schedule_of(config: Config, layout: Layout, gpu: bool = True) -> Schedule:
    """Returns the schedule that the flags ask for. It pairs only under `on`, until `auto` has timed that.

    Zero-bubble keeps weight gradients for later, which keeps each linear layer's input and its output's gradient. So
    each rank postpones only as many units as stay within the highest peak of one-forward-one-backward.
    """
    plain = one_forward_one_backward(config, layout)
    if config.parallel.pipeline_schedule == "1f1b" or layout.pp == 1:
        return plain
    ranks = RankPlan.all_of(config, layout, gpu=gpu)[: layout.pp]

    def peak(rank: RankPlan, units: int) -> float:
        return _memory(rank, rank.workload, plain._replace(postponed=(units,) * layout.pp)).peak

    limit = max(peak(rank, 0) for rank in ranks)
    fitting = [bisect_right(range(1, len(rank.order) + 1), limit, key=partial(peak, rank)) for rank in ranks[1:]]
    return plain._replace(postponed=(0, *fitting))  # the first stage sends no gradient, so it has nothing to gain


def memory(rank: RankPlan, *, gpu: bool = True) -> Memory:
    workload = rank.workload if rank.workload.gpu == gpu else replace(rank.workload, gpu=gpu)
    return _memory(rank, workload, schedule_of(rank.config, rank.layout, gpu))


def _memory(rank: RankPlan, workload: Workload, schedule: Schedule) -> Memory:
    activations, buffers = max(_moments(rank, workload, schedule), key=sum)
    if rank.config.compute.fp8_format:
        buffers += _fp8_copies(rank)
    for_graphs = beside_graphs(rank) + _gaps(rank, workload, schedule) if workload.replayed else 0
    return Memory(rank.state, activations, buffers, for_graphs)


def _fp8_copies(rank: RankPlan) -> float:
    """Returns the bytes of the layers' weights in FP8, but for those that ZeRO 3 frees."""
    layers = [unit for unit in rank.units if isinstance(unit, LayerSpec)]
    sizes = {unit: sum(each.whole for each in rank.buckets_of(unit) if each.stage < 3) for unit in layers}
    lasting = 2 * sum(rank.units[unit] * size for unit, size in sizes.items())  # in two orientations
    if rank.config.compute.fp8_param_gather:  # only the latest three layers', in one orientation
        return min(lasting, 3 * max(sizes.values(), default=0))
    return lasting


def _gaps(rank: RankPlan, workload: Workload, schedule: Schedule) -> float:
    """Returns the bytes of the graphs' pool that lie unused when a whole forward fills what a sliced backward frees."""
    if schedule.paired and schedule.ranks == 1 and rank.microbatches > 2 and workload.slices > 1:
        return GAPS * stored_by_chunk(rank, workload)[0]
    return 0


def beside_graphs(rank: RankPlan) -> float:
    """CUDA graphs keep a micro-batch's memory between steps, so whatever runs eagerly needs its own on top."""
    config, workload = rank.config, rank.workload
    gathers = sorted(bucket.whole * workload.element for _, bucket in rank.buckets() if bucket.stage)
    evaluation = max(unit.stored(workload) for unit in rank.units) + sum(gathers[-2:]) if config.run.eval_iters else 0
    return max(evaluation, _Buffers(rank, workload).update())


def _moments(rank: RankPlan, workload: Workload, schedule: Schedule) -> list[tuple[float, float]]:
    """Returns the bytes of activations and of buffers at the moments that can be the fullest."""
    sizes = {unit: unit.stored(workload) for unit in rank.units}
    reruns = [rerun_bytes(rank, workload, sizes, group) for group in rank.recomputed]
    held = most_open(rank, workload, schedule)
    pairs = schedule.pairs_on(rank.pp_rank) and rank.microbatches > 1
    waiting = held.waiting
    if rank.layout.pp > 1:  # streams on their way to and from other stages
        waiting += (6 if pairs else 2) * workload.stream

    order, buffers = rank.order[::-1], _Buffers(rank, workload, pairs)
    late = schedule.postponed[rank.pp_rank] if schedule.postponed else 0
    longer = max((widest_input(unit, workload) for unit in set(rank.order[:late])), default=0)

    moved = offloaded_by_unit(rank, workload)[::-1]
    if pairs:  # its forward's two latest layers are still on their way to the host
        waiting += sum(sorted(moved)[-2:])

    def kept(at: int) -> float:
        """A postponed layer keeps its last matmul's input, which its backward would else free first. Offloaded
        activations are back for this layer and the next.
        """
        return (longer if at >= len(order) - late else 0) + sum(moved[at : at + 2])

    working = max(reruns, default=0) + max([0.0, *(u.working(workload) for u in sizes if isinstance(u, LayerSpec))])
    moments = [(waiting + held.start + working + kept(rank.last), buffers.inside(order, rank.last))]
    if not workload.replayed:  # else the update's buffers come on top, beside the graphs
        moments.append((0, buffers.update()))
    if rank.last:
        moments.append((waiting + held.start + sizes[rank.head], buffers.inside(order, 0)))
    # Further into backward, layers keep only what their postponed gradients need, and more sums are in flight.
    each = (held.start - held.end) * rank.layout.chunks / max(len(rank.layers), 1)
    for at in {*range(min(4, len(order))), max(len(order) - 2, 0), len(order) - 1}:
        least, most = sorted((held.start, held.end))
        left = waiting + min(max(held.start - (at + 1 - rank.last) * each, least), most)
        moments.append((left, buffers.leaving(order, at)))
        if rank.last < at < len(order) - rank.first:
            moments.append((left + max(each, 0) + working + kept(at), buffers.inside(order, at)))
    return moments


class _Buffers:
    """Bytes of ZeRO's whole weights and gradients while backward is at unit `at` of `order`."""

    def __init__(self, rank: RankPlan, workload: Workload, pairs: bool = False) -> None:
        self._rank, self._workload, self._embedding = rank, workload, rank.spec.embedding
        self._buckets = {unit: rank.buckets_of(unit) for unit in rank.units}
        self._tied: list[Unit] = [self._embedding] if rank.shares_table else []
        # A pair's forward has two units' weights of its own, and its backward sends gradients a unit later.
        self._paired = 0
        if pairs:
            layers: list[list[Unit]] = [[unit] for unit in rank.units if isinstance(unit, LayerSpec)]
            sizes = (2 * self._gathered(each) + self._gradients(each) * workload.gradient_element for each in layers)
            self._paired = max(sizes, default=0)

    def inside(self, order: list[Unit], at: int) -> float:
        """The next unit's weights are on their way, and the last two's gradients."""
        own = self._open(order[at : at + 1]) + self._gathered(order[at : at + 2])
        return own + self._scattering(order, at) + self._paired

    def leaving(self, order: list[Unit], at: int) -> float:
        """The next unit opens before this one closes, and then this one's gradients take an older scatter's place."""
        before = self._gathered(order[at : at + 3]) + self._scattering(order, at)
        after = self._gathered(order[at + 1 : at + 3]) + self._scattering(order, at + 1)
        return self._open(order[at : at + 2]) + max(before, after) + self._paired

    def update(self) -> float:
        """TP ranks sum a copy of their partial gradients, and the optimizer widens bf16 ones a bucket at a time."""
        workload, widest = self._workload, max((each.shard for each in self._trained(self._buckets)), default=0)
        widened = widest * workload.wide_element if workload.gradient_element < workload.wide_element else 0
        return max(self._rank.partial_gradients, widened, muon_buffers(self._rank))

    def _open(self, units: list[Unit]) -> int:
        """A tied embedding's gradient is open from the head on."""
        return (
            self._gradients(units if self._embedding in units else units + self._tied) * self._workload.gradient_element
        )

    def _gathered(self, units: list[Unit]) -> int:
        read = [unit for unit in units if unit != self._embedding]
        if self._rank.head in units:
            read += self._tied
        return (
            sum(each.whole for unit in read for each in self._buckets[unit] if each.stage == 3) * self._workload.element
        )

    def _scattering(self, order: list[Unit], done: int) -> int:
        """What is sent, and what arrives: the sum, or over gloo every rank's term of it."""
        earlier = order if self._rank.microbatches > 1 and self._rank.layout.zero_stage >= 2 else []
        units = (earlier + order[:done])[-2:]  # the last micro-batch's are waited for only by this one's
        buckets, workload = [bucket for bucket in self._trained(units) if bucket.stage], self._workload
        return (
            sum(each.whole + (each.shard if workload.gpu else each.whole) for each in buckets)
            * workload.gradient_element
        )

    def _gradients(self, units: list[Unit]) -> int:
        """Returns the elements of the whole gradients that exist only while these units are open."""
        return sum(bucket.whole for bucket in self._trained(units) if bucket.stage >= 2)

    def _trained(self, units: Iterable[Unit]) -> list[BucketPlan]:
        return [bucket for unit in units for bucket in self._buckets[unit] if not bucket.frozen]
