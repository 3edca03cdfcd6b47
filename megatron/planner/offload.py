"""Which of a rank's stored activations move to the host, and their bytes. The engine follows the same list."""

from functools import lru_cache
from typing import get_args

from megatron.config.offload import EXPERT_MODULES, Module
from megatron.planner.rank import RankPlan
from megatron.planner.rounds import shape_of
from megatron.spec.model import LayerSpec
from megatron.spec.program import Schedule, representative, rounds_of
from megatron.spec.schedule import Overlap, one_forward_one_backward, recompute_groups
from megatron.spec.workload import Workload

Moved = dict[str, float]
"""The bytes that leave one unit, by the module that stores them. The name "" stands for all that has no other."""

EVERYTHING = (*get_args(Module), *EXPERT_MODULES, "")


@lru_cache(maxsize=256)
def offloaded(rank: RankPlan, workload: Workload) -> list[list[Moved]]:
    """Returns what leaves each unit of each of the rank's chunks, for one micro-batch."""
    found: list[list[Moved]] = [[{} for _ in units] for units in rank.chunks]
    if not (rank.config.offload.moves_activations and rank.config.run.runs_backward):
        return found
    flags = rank.config.offload
    open_passes = one_forward_one_backward(rank.config, rank.layout).forwards_ahead(rank.pp_rank) + 1
    for chunk, units in enumerate(found):
        whole, named = _candidates(rank, workload, chunk)
        # Megatron's two flags leave the latest modules in place, which backward needs first.
        del named[len(named) - int(len(named) * (1 - flags.activation_offload_fraction)) :]
        room = rank.pp_rank * flags.delta_offload_bytes_across_pp_ranks / open_passes
        while room and named and named[-1][2] <= room:
            room -= named.pop()[2]
        for unit, module, size in (*whole, *named):
            units[unit][module] = size if size >= flags.min_offloaded_tensor_size * workload.element else 0
    return found


def _candidates(
    rank: RankPlan, workload: Workload, chunk: int
) -> tuple[list[tuple[int, str, float]], list[tuple[int, str, float]]]:
    """Returns the units, modules and bytes that move with their whole layer, and those that move by name, in order."""
    flags, layers = rank.config.offload, rank.stages[chunk]
    embeds, ends_model = rank.first and chunk == 0, rank.last and chunk == len(rank.stages) - 1
    groups = {layer: group for group in recompute_groups(rank.config, layers) for layer in group}
    whole: list[tuple[int, str, float]] = []
    named: list[tuple[int, str, float]] = []
    for index, layer in enumerate(layers):
        group = groups.get(layer, range(layer, layer + 1))
        if layer != group[0] or (ends_model and group[-1] == layers[-1]):  # backward needs the last layer at once
            continue
        if index == 0 and layer in groups:  # this input joins the reruns to autograd's graph
            continue
        if layer in groups:
            stored = {"": workload.stream + sum(rank.spec.kinds[each].remembered(workload) for each in group)}
        else:
            stored = _by_module(rank.spec.kinds[layer], workload)
        if index == 0 and not embeds:  # the stage's input stays where it arrived
            first = next(iter(stored))
            stored[first] = max(stored[first] - workload.stream, 0)
        unit = index + embeds
        if index < flags.cpu_offloading_num_layers or (layer in groups and flags.checkpoint_in_cpu):
            whole += [(unit, module, stored.get(module, 0)) for module in EVERYTHING]
        elif flags.modules:
            named += [(unit, name, size) for name, size in stored.items() if name in flags.modules or layer in groups]
    return whole, named


def _by_module(layer: LayerSpec, workload: Workload) -> Moved:
    stored = {name: size for each in layer.branches for name, size in each.stored_by_module(workload).items()}
    return stored | {"": layer.stored(workload) - sum(stored.values())}


def offloaded_by_unit(rank: RankPlan, workload: Workload) -> list[float]:
    """Returns the bytes that leave each unit of `rank.order`."""
    return [sum(unit.values()) for units in offloaded(rank, workload) for unit in units]


def offloaded_by_chunk(rank: RankPlan, workload: Workload) -> list[float]:
    return [sum(sum(unit.values()) for unit in units) for units in offloaded(rank, workload)]


def host_slots(rank: RankPlan, schedule: Schedule) -> dict[int, float]:
    """Returns the host memory of each slot of the rank's program. Pairs have a slot more, also while they are timed."""
    sizes, config, slots = offloaded_by_chunk(rank, rank.workload), rank.config, dict[int, float]()
    if not any(sizes):
        return slots
    timed = rank.workload.gpu and Overlap(config, rank.layout).timed_on_gpus
    shape = shape_of(
        schedule._replace(paired=True) if timed and config.parallel.pair_micro_batches == "auto" else schedule
    )
    count = representative(shape, rank.microbatches) if shape.ranks > 1 else min(rank.microbatches, 2)
    for task in (task for each in rounds_of(shape, rank.pp_rank, count) for task in each.tasks):
        slots[task.slot] = max(slots.get(task.slot, 0), sizes[task.stage // shape.ranks])
    return slots
