"""The memory of the micro-batches that a rank has open, read off the step's program, and the schedule that follows.

Zero-bubble keeps weight gradients for later, which keeps each linear layer's input and its output's gradient. So each
rank postpones only as many units as stay within the highest peak of one-forward-one-backward.
"""

from collections import Counter
from functools import lru_cache

from domino.slices import share
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.planner.rank import RankPlan
from megatron.planner.state import placed
from megatron.spec.experts import MoeSpec
from megatron.spec.graphs import uses_graphs
from megatron.spec.load import Load
from megatron.spec.model import HeadSpec, LayerSpec, PredictionSpec, Unit
from megatron.spec.program import Pair, Schedule, representative, rounds_of
from megatron.spec.schedule import one_forward_one_backward, recompute_groups


@lru_cache(maxsize=64)
def schedule_of(config: Config, layout: Layout, gpu: bool = True) -> Schedule:
    """Returns the schedule that the flags ask for. It pairs only under `on`, until `auto` has timed that."""
    plain = one_forward_one_backward(config, layout)
    if config.parallel.pipeline_schedule == "1f1b" or layout.pp == 1:
        return plain
    ranks = RankPlan.all_of(config, layout, gpu=gpu)[: layout.pp]

    def peak(rank: RankPlan, units: int) -> float:
        schedule = plain._replace(postponed=(units,) * layout.pp)
        return sum(rank.state) + most_open(rank, rank.load, schedule) + rank.last * rank.head.stored(rank.load)

    limit = max(peak(rank, 0) for rank in ranks)
    fitting = [max(n for n in range(len(rank.order) + 1) if peak(rank, n) <= limit) for rank in ranks[1:]]
    return plain._replace(postponed=(0, *fitting))  # the first stage sends no gradient, so it has nothing to gain


def stored_by_chunk(rank: RankPlan, load: Load) -> list[float]:
    """Returns the bytes that a forward pass of each of the rank's stages leaves for its backward, but for the head."""
    layers, sizes = rank.spec.kinds, {unit: unit.stored(load) for unit in rank.units}
    return [
        sum(sizes[unit] for unit in units if unit is not rank.head)
        + sum(load.stream - sum(sizes[layers[i]] for i in group) for group in recompute_groups(rank.config, stage))
        + (0 if rank.head in units else load.stream)  # its output
        for units, stage in zip(rank.chunks, rank.stages)
    ]


def most_open(rank: RankPlan, load: Load, schedule: Schedule) -> float:
    """Returns the most bytes that open micro-batches hold, with the running one's and without its head's."""
    stored, ranks = stored_by_chunk(rank, load), schedule.ranks
    units = schedule.postponed[rank.pp_rank] if schedule.postponed else 0
    postponed = sum(postponed_bytes(unit, load) for unit in rank.order[:units])
    shape = schedule._replace(units=(1,) * len(schedule.units))  # many layouts share their order of tasks
    count = representative(shape, rank.microbatches)
    if ranks > 1 and load.gpu and uses_graphs(rank.config):
        # A slot keeps its memory throughout. A round that opens and closes a micro-batch uses the graphs' shared pool.
        head = rank.head.stored(load) if rank.last else 0
        sizes = {("forward", chunk): size for chunk, size in enumerate(stored)} | {("backward", 0): postponed}
        sizes["forward", len(stored) - 1] += head
        pools, closed = _pools(shape, rank.pp_rank, count)
        passing = max([stored[-1], postponed]) if closed else 0
        return sum(times * max(sizes[each] for each in kinds) for kinds, times in pools.items()) + passing
    moments = _open_counts(shape, rank.pp_rank, count)
    most = max(sum(n * size for n, size in zip(counts, [*stored, postponed])) for counts in moments)
    if postponed > stored[0]:  # a backward then ends with more than it began with
        most += postponed - stored[0]
    if schedule.pairs_on(rank.pp_rank) and count > 1:  # forward runs up to a unit ahead of what backward has freed
        most += max(stored) / max(len(rank.chunks[0]), 1) + max(stored) - min(stored)
    return most


@lru_cache(maxsize=1024)
def _open_counts(schedule: Schedule, rank: int, count: int) -> set[tuple[int, ...]]:
    """Returns, for each moment, how many passes of each chunk wait for backward, and then for their weights."""
    waiting, found = [0] * (schedule.chunks + 1), set()
    for item in (item for each in rounds_of(schedule, rank, count) for item in each.items):
        for task in item if isinstance(item, Pair) else [item]:
            if task.kind != "weights":
                waiting[task.stage // schedule.ranks] += 1 if task.kind == "forward" else -1
            waiting[-1] += bool(task.postponed) - (task.kind == "weights")
        found.add(tuple(waiting))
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


def postponed_bytes(unit: Unit, load: Load) -> float:
    """Returns the bytes of the inputs and output gradients of a unit's linear layers."""
    if isinstance(unit, HeadSpec):
        return 0 if unit.chunk(load) else (unit.norm.size + load.part(unit.words.shape[0])) * load.column
    if not isinstance(unit, LayerSpec):
        return 0
    gradient = load.column + (2 * load.tokens if load.config.compute.fp8_format else 0)  # and its two FP8 copies
    total = postponed_bytes(unit.head, load) if isinstance(unit, PredictionSpec) else 0.0
    for branch in unit.branches:
        moe, routed = branch.sublayer, 1.0
        if isinstance(moe, MoeSpec):
            routed = 1 / load.layout.tp if load.layout.folded else 1
            rows = moe.topk * routed * (load.layout.etp if load.layout.folded else 1)
            hidden, width = moe.experts.hidden, len(share(moe.experts.width, load.layout.etp, 0))
            total += rows * (
                (hidden + width) * load.operand_column + (hidden + (1 + moe.experts.gated) * width) * gradient
            )
        for stack in placed(branch, load.layout, load.tp_rank):
            if stack and stack[0].role == "matrix" and not stack[0].expert:
                outputs = sum(len(each.rows) for each in stack)
                total += routed * (stack[0].width * load.operand_column + outputs * gradient)
    return total
