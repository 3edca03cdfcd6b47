"""The memory of the micro-batches that a rank has open, read off the step's program."""

from collections import Counter
from functools import lru_cache
from operator import mul
from typing import NamedTuple

from domino.slices import share
from megatron.planner.offload import offloaded_by_chunk
from megatron.planner.rank import RankPlan
from megatron.planner.rounds import shape_of
from megatron.planner.state import placed
from megatron.spec.experts import MoeSpec
from megatron.spec.model import HeadSpec, LayerSpec, PredictionSpec, Unit
from megatron.spec.program import Pair, Schedule, order_of, representative, rounds_of
from megatron.spec.schedule import recompute_groups
from megatron.spec.weights import Rectangle
from megatron.spec.workload import Workload


def stored_by_chunk(rank: RankPlan, workload: Workload) -> list[float]:
    """Returns the bytes that a forward pass of each of the rank's stages leaves for its backward, but for the head."""
    sizes = {unit: unit.stored(workload) for unit in rank.units}
    return [
        sum(sizes[unit] for unit in units if unit is not rank.head)
        + sum(
            workload.stream - rerun_bytes(rank, workload, sizes, group)
            for group in recompute_groups(rank.config, stage)
        )
        + (0 if rank.head in units else workload.stream)  # its output
        - moved
        for units, stage, moved in zip(rank.chunks, rank.stages, offloaded_by_chunk(rank, workload))
    ]


def rerun_bytes(rank: RankPlan, workload: Workload, sizes: dict[Unit, float], group: range) -> float:
    """Returns the bytes that a recomputed group's rerun makes. `sizes` has what each unit stores."""
    layers = [rank.spec.kinds[layer] for layer in group]
    if not rank.config.parallel.keep_attention_output:
        return sum(sizes[layer] for layer in layers)
    return sum(sizes[layer] - layer.remembered(workload) for layer in layers)


class Held(NamedTuple):
    """The bytes that a rank's micro-batches hold at the worst moment, without the running one's head."""

    waiting: float  # by those that do not run, and in memory that a pipeline's graphs keep for them
    start: float  # by the running one when its backward starts
    end: float  # and when that ends: what its postponed weight gradients need


def most_open(rank: RankPlan, workload: Workload, schedule: Schedule) -> Held:
    stored, at = stored_by_chunk(rank, workload), rank.pp_rank
    units = Counter(rank.order[: schedule.postponed[at]] if schedule.postponed else ())
    postponed = sum(count * postponed_bytes(unit, workload) for unit, count in units.items())
    shape = shape_of(schedule)
    count = representative(shape, rank.microbatches) if shape.ranks > 1 else min(rank.microbatches, 2)
    pairs = schedule.pairs_on(at) and count > 1
    ahead = max(stored) - min(stored)
    # A pair's forward runs up to a unit ahead of what its backward has freed, unless this flag holds it back.
    if not rank.config.parallel.ep_overlap_early_attn_memory_release:
        ahead += max(stored) / max(len(rank.chunks[0]), 1)
    if shape.ranks > 1 and workload.replayed:
        # A slot keeps its memory throughout. A round that opens and closes a micro-batch uses the graphs' shared pool.
        sizes = {("forward", chunk): size for chunk, size in enumerate(stored)} | {("backward", 0): postponed}
        sizes["forward", len(stored) - 1] += rank.head.stored(workload) if rank.last else 0
        pools, closed = _pools(shape, at, count)
        # Postponed layers leave some of forward's tensors in place, and the gaps between them are too small to reuse.
        reused = postponed + min(sum(count * unit.stored(workload) for unit, count in units.items()), stored[0])
        kept = 0.0
        for kinds, times in pools.items():
            both = {("forward", 0), ("backward", 0)} <= kinds
            kept += times * max(reused if both else 0, *(sizes[each] for each in kinds))
        return Held(kept, stored[-1] if closed else 0, 0)
    sized = [*stored, postponed]
    moments = _open_counts(shape, at, count)
    waiting, chunk = max(
        ((sum(map(mul, counts, sized)), chunk) for counts, chunk in moments),
        key=lambda moment: moment[0] + stored[moment[1]],
    )
    if pairs:  # forward fills what backward frees
        return Held(waiting + ahead + stored[chunk], 0, postponed)
    return Held(waiting, stored[chunk], postponed)


@lru_cache(maxsize=1024)
def _open_counts(schedule: Schedule, rank: int, count: int) -> set[tuple[tuple[int, ...], int]]:
    """Returns the moments at which a backward starts, each with that backward's chunk.

    A moment has how many other passes of each chunk wait for their backward, and then how many for their weights.
    """
    waiting, found = [0] * (schedule.chunks + 1), set()
    for item in (item for each in order_of(schedule, rank, count) for item in each.items):
        for task in reversed(item) if isinstance(item, Pair) else [item]:
            chunk = task.stage // schedule.ranks
            if task.kind == "forward":
                waiting[chunk] += 1
            elif task.kind == "backward":
                waiting[chunk] -= 1
                found.add((tuple(waiting), chunk))
                waiting[-1] += bool(task.postponed)
            else:
                waiting[-1] -= 1
    return found


@lru_cache(maxsize=1024)
def _pools(schedule: Schedule, rank: int, count: int) -> tuple[Counter[frozenset[tuple[str, int]]], bool]:
    """Returns what each pool of open micro-batches holds in turn, and whether any forward is not left to one."""
    pools: dict[object, set[tuple[str, int]]] = {}
    closed = False
    for current in rounds_of(schedule, rank, count):
        for task in current.left_open:
            pool = task.slot, task.kind if schedule.paired else None
            pools.setdefault(pool, set()).add((task.kind, task.stage // schedule.ranks))
        closed |= any(task.turns_back for task in current.tasks)
    return Counter(map(frozenset, pools.values())), closed


def postponed_bytes(unit: Unit, workload: Workload) -> float:
    """Returns the bytes of the inputs and output gradients of a unit's linear layers."""
    if isinstance(unit, HeadSpec):
        return 0 if unit.chunk(workload) else (unit.norm.size + workload.part(unit.words.shape[0])) * workload.column
    if not isinstance(unit, LayerSpec):
        return 0
    gradient = workload.column + (
        2 * workload.tokens if workload.config.compute.fp8_format else 0
    )  # and its two FP8 copies
    total, stream = 0.0, workload.config.model.hidden_size
    if isinstance(unit, PredictionSpec):
        total = (
            postponed_bytes(unit.head, workload)
            + workload.part(2 * stream) * workload.operand_column
            + stream * gradient
        )
    for branch in unit.branches:
        moe, routed = branch.sublayer, 1.0
        if isinstance(moe, MoeSpec):
            routed = 1 / workload.layout.tp if workload.layout.folded else 1
            rows = moe.topk * routed * (workload.layout.etp if workload.layout.folded else 1)
            hidden, width = moe.experts.hidden, len(share(moe.experts.width, workload.layout.etp, 0))
            total += rows * (
                (hidden + width) * workload.operand_column + (hidden + (1 + moe.experts.gated) * width) * gradient
            )
        matrices = [stack for stack in placed(branch, workload.layout, workload.tp_rank) if _is_linear(stack)]
        # Those that read the branch's own input share it. A matrix that is cut by columns never does.
        readers = [stack for stack in matrices if stack[0].columns is None and stack[0].width == stream]
        inputs = sum(stack[0].width for stack in matrices) - stream * max(len(readers) - 1, 0)
        outputs = sum(len(each.rows) for stack in matrices for each in stack)
        total += routed * (inputs * workload.operand_column + outputs * gradient)
    return total


def widest_input(unit: Unit, workload: Workload) -> float:
    """Returns the bytes of the largest input of a layer's dense matmuls, in one slice."""
    stacks = placed(unit, workload.layout, workload.tp_rank)
    return (
        max((stack[0].width for stack in stacks if _is_linear(stack)), default=0)
        * workload.operand_column
        / workload.slices
    )


def _is_linear(stack: tuple[Rectangle, ...]) -> bool:
    return bool(stack) and stack[0].role == "matrix" and not stack[0].expert
