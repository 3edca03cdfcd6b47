"""A step's time: the rounds of each pipeline rank, played through in the program's order, and then the update."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import zip_longest
from typing import NamedTuple

from megatron.config import Config
from megatron.config.layout import Layout
from megatron.planner.cluster import Cluster
from megatron.planner.gpus import PCIE_5
from megatron.planner.memory import schedule_of
from megatron.planner.moves import first_unit, moves_of
from megatron.planner.offload import offloaded_by_unit
from megatron.planner.passes import AXES, HOST, Pass, Rerun, UnitTimes, in_a_pair
from megatron.planner.rank import RankPlan
from megatron.planner.rounds import RoundTime, kinds_of, on_rank, shape_of, step_seconds, streams_of
from megatron.planner.traffic import boundary_bytes, partial_sum_bytes, table_bytes
from megatron.planner.update import WeightTraffic, optimizer_seconds
from megatron.spec.model import ModelSpec
from megatron.spec.program import Round, Schedule, Task
from megatron.spec.schedule import Overlap

OPTIMIZER, IDLE = "the optimizer", "the pipeline"
COPIES = "waiting for offloaded activations"
REPLAY_OPERATORS = 6  # that the host launches for a task that is replayed: its inputs' copies, its seeds, the graph
BOUNDARY_OPERATORS = 4  # and for each tensor that it takes from another stage or leaves to one


class StepTime(NamedTuple):
    parts: dict[str, float]  # seconds, on the mean of the pipeline's ranks. An axis's are what it does not hide.

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def share(self, *names: str) -> float:
        return sum(self.parts.get(name, 0) for name in names) / self.seconds


def step_time(config: Config, cluster: Cluster, spec: ModelSpec | None = None) -> StepTime:
    """Returns the time with the split and the pairing that the flags ask for, or else with their defaults."""
    layout = Layout.of(config, config.world_size)
    return time_of_ranks(RankPlan.all_of(config, layout, spec=spec, gpu=cluster.on_gpu), cluster)


def time_of_ranks(ranks: Sequence[RankPlan], cluster: Cluster) -> StepTime:
    config, layout = ranks[0].config, ranks[0].layout
    schedule, count = schedule_of(config, layout, cluster.on_gpu), ranks[0].microbatches
    times, alike = UnitTimes(ranks[0].workload, cluster), dict[object, _Rank]()
    timers = []
    for rank in ranks[: layout.pp]:
        key = rank.shape, schedule.postponed[rank.pp_rank : rank.pp_rank + 1], *offloaded_by_unit(rank, rank.workload)
        if key not in alike:
            alike[key] = _Rank(rank, schedule, cluster, times)
        timers.append(alike[key])

    parts: dict[str, float] = defaultdict(float)
    for timer, many in Counter(timers).items():
        for kind, rounds in kinds_of(shape_of(schedule), timer.rank.pp_rank, count).items():
            for name, seconds in timer.of_round(kind)[0].items():
                parts[name] += seconds * rounds * many / layout.pp
    hop = cluster.send(layout, boundary_bytes(ranks[0].workload)) if layout.pp > 1 else 0
    sorts = [timer.rank.pp_rank for timer in alike.values()]
    step = step_seconds(schedule, count, lambda at, kind: timers[at].of_round(kind)[1], hop, sorts)
    parts[IDLE] = max(step.seconds - sum(parts.values()), 0) if layout.pp > 1 else 0
    parts["DP"] += step.tail
    for name, seconds in max((each.update() for each in alike.values()), key=lambda once: sum(once.values())).items():
        parts[name] += seconds
    return StepTime(dict(parts))


class _Rank:
    """Times the rounds of one pipeline rank."""

    def __init__(self, rank: RankPlan, schedule: Schedule, cluster: Cluster, times: UnitTimes) -> None:
        self.rank, self._schedule, self._cluster, self._times = rank, schedule, cluster, times
        self._weights = WeightTraffic(rank, schedule, cluster)
        self._rounds: dict[Round, tuple[dict[str, float], RoundTime]] = {}
        self._of_item, self._around, self._several = cache(self._item), cache(self._boundaries), rank.microbatches > 1

    def of_round(self, kind: Round) -> tuple[dict[str, float], RoundTime]:
        """Returns the seconds of such a round by part, and in all."""
        if (found := self._rounds.get(kind)) is None:
            found = self._rounds[kind] = self._round(kind)
        return found

    def _round(self, kind: Round) -> tuple[dict[str, float], RoundTime]:
        rank, schedule = self.rank, self._schedule
        current = on_rank(kind, schedule, rank.pp_rank, self._several)
        items, whole, timed = moves_of(current, schedule, rank.sharing), Pass(), []
        for item in items:
            plain = (Task(t.kind, 0, t.stage, sliced=t.sliced, postponed=t.postponed) for t in item.tasks)
            total, by_unit = self._of_item(*plain)
            whole.add(total, item.times)
            timed.append((item, total.seconds, by_unit))
        device = whole.seconds
        whole.add(self._around(*streams_of(current, len(schedule.units)), len(current.items)))
        whole.parts[HOST] += max(whole.host - whole.seconds, 0)
        waited, tail = self._weights.waits(current, timed, whole.seconds / device if device else 1)
        whole.parts["DP"] += waited
        return whole.parts, RoundTime(whole.seconds, tail)

    def _item(self, *tasks: Task) -> tuple[Pass, list[dict[int, Pass]]]:
        """Returns the time of a task or a pair, and what each of its tasks' units would take alone."""
        by_unit, total = [self._units(task) for task in tasks], Pass()
        if len(tasks) == 2:
            late = [Pass()] if self.rank.config.parallel.ep_overlap_early_attn_memory_release else []
            meetings = zip_longest([*late, *by_unit[0].values()], reversed(by_unit[1].values()), fillvalue=Pass())
            for (forward, backward), times in Counter(meetings).items():
                total.add(in_a_pair(forward, backward), times)
        else:
            for each, times in Counter(by_unit[0].values()).items():
                total.add(each, times)
            if total.edge:
                total.parts[max(AXES, key=total.parts.__getitem__)] += self._edges(tasks[0], by_unit[0])
        if self.rank.config.offload.moves_activations:  # a pair's copies go opposite ways, and so run together
            moved = offloaded_by_unit(self.rank, self.rank.workload)
            passes = [units for task, units in zip(tasks, by_unit) if task.kind != "weights"]
            total.parts[COPIES] += max(
                (exposed_copies(moved, each, total, self._cluster) for each in passes), default=0
            )
        if self.rank.workload.replayed:
            total.host = 0
        return total, by_unit

    def _units(self, task: Task) -> dict[int, Pass]:
        rank, schedule, times = self.rank, self._schedule, self._times
        first = first_unit(schedule, task.stage)
        units = enumerate(rank.chunks[task.stage // schedule.ranks], first)
        if task.kind == "forward":
            return {at: times.forward(unit, task.sliced) for at, unit in units}
        if task.kind == "weights":
            return {at: times.weights(unit) for at, unit in units if at < schedule.postponed[rank.pp_rank]}
        return {at: times.backward(unit, task.sliced, at < task.postponed, self._reruns.get(at)) for at, unit in units}

    def _edges(self, task: Task, by_unit: dict[int, Pass]) -> float:
        """Returns the wait for collectives that no other slice hides: the stage's last, and each recomputed group's."""
        rank, chunk = self.rank, task.stage // self._schedule.ranks
        if not (layers := rank.stages[chunk]):
            return 0
        last_layer = first_unit(self._schedule, task.stage) + (task.stage == 0) + len(layers) - 1
        groups = sum(group[0] in layers for group in rank.recomputed)
        return by_unit[last_layer].edge * (1 / self._closing_chunks + groups)

    @cached_property
    def _reruns(self) -> dict[int, Rerun]:
        """By the places of the recomputed units."""
        ends = {self.rank.places[layer] for layer in self.rank.rerun_ends}
        return {at: "ends" if at in ends else "goes on" for at in self.rank.sharing.recomputed}

    @cached_property
    def _closing_chunks(self) -> int:
        return Overlap(self.rank.config, self.rank.layout).closing_chunks(self.rank.layers[-1])

    def _boundaries(self, taken: int, left: int, items: int) -> Pass:
        """Returns the cost of a round's tensors from and to other stages, and of launching its replay."""
        workload, cluster = self.rank.workload, self._cluster
        around, operators = Pass(), BOUNDARY_OPERATORS * (taken + left)
        around.parts["PP"] = left * boundary_bytes(workload) / cluster.copy_bandwidth / 1e9
        if workload.replayed:  # a graph's tensor is copied once on its way in, and twice on its way out
            around.parts["PP"] += 2 * (taken + 2 * left) * workload.stream / cluster.memory_bandwidth / 1e9
            operators += REPLAY_OPERATORS * items
        if cluster.on_gpu:
            around.host = (operators * cluster.operator_us + (taken + left) * cluster.collective_us) / 1e6
        return around

    def update(self) -> dict[str, float]:
        """Returns the seconds of what follows the step's last round."""
        rank, cluster, tied = self.rank, self._cluster, table_bytes(self.rank)
        return {
            "TP": cluster.collective(rank.layout, ("tp",), partial_sum_bytes(rank)).seconds,
            "PP": cluster.send(rank.layout, tied * cluster.send_speedup) if tied else 0,
            OPTIMIZER: optimizer_seconds(rank, cluster),
        }


def exposed_copies(moved: list[float], units: dict[int, Pass], whole: Pass, cluster: Cluster) -> float:
    """Returns the seconds for which a pass through these units waits for its copies.

    `moved` has each unit's bytes, and `whole` is the time of the pass, or of its pair. The next unit hides a unit's
    copies in both passes, for as long as no collective needs PCIe. A stage's last unit hides half of its own at best.
    """
    inside_uses_pcie = cluster.on_gpu and (cluster.intra_node_bandwidth or 0) <= PCIE_5
    free = max(whole.seconds - whole.between - (whole.inside if inside_uses_pcie else 0), 0)
    share, waited = free / (sum(each.seconds for each in units.values()) or 1), 0.0
    for at, own in units.items():
        seconds = cluster.host_copy(moved[at])
        if not cluster.on_gpu:  # a CPU copies with the cores that compute
            waited += seconds
        elif at + 1 in units:
            waited += max(seconds - share * units[at + 1].seconds, 0)
        else:
            waited += seconds - min(seconds, share * own.seconds) / 2
    return waited
