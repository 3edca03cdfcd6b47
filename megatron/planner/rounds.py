"""A step's program as the planner times it: the kinds of round that each rank runs, and how they wait for each other.

Rounds of one *kind* take the same time. A long step is played through for a few micro-batches, and the others go at
the pace that these have reached.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from megatron.spec.program import ROUND, Round, Schedule, Task, neighbour, order_of, sources, with_marks

FIRST, BETWEEN, LAST = range(3)  # the numbers that a kind gives its micro-batches


class RoundTime(NamedTuple):
    seconds: float
    tail: float = 0.0  # for which its gradient sums hold the link after it has ended


TimeOf = Callable[[int, Round], RoundTime]  # takes a rank and a kind of round


def shape_of(schedule: Schedule) -> Schedule:
    """Returns a schedule with the same order of tasks, which many layouts share."""
    in_rounds = schedule.ranks == 1 and schedule.zero_stage >= 2
    postponed = tuple(min(units, 1) for units in schedule.postponed)
    return Schedule((1,) * len(schedule.units), schedule.ranks, 2 if in_rounds else 0, schedule.paired, postponed)


def _period(schedule: Schedule) -> int:
    """Returns the number of micro-batches after which a long program repeats itself."""
    return schedule.ranks if schedule.ranks > 1 else ROUND


def _whole_periods(schedule: Schedule) -> int:
    """Returns a number of micro-batches that reaches the steady state."""
    if schedule.ranks == 1:
        return ROUND * ROUND  # fewer would be cut into shorter rounds
    return (3 if schedule.paired or schedule.postponed else 2) * schedule.ranks


def _played(schedule: Schedule, count: int) -> int:
    """Returns few micro-batches that stand for `count`, from which they differ by whole periods."""
    return min(count, _whole_periods(schedule) + count % _period(schedule))


@lru_cache(maxsize=512)
def kinds_of(shape: Schedule, rank: int, count: int) -> Counter[Round]:
    """Returns how often a step has each kind of round. A kind's tasks name their chunk in place of their stage."""
    played = min(count, _played(shape, count) + _period(shape))
    if played == count:
        return Counter(_kind(each, shape, count) for each in order_of(shape, rank, count))
    fewer, more = (kinds_of(shape, rank, each) for each in (played - _period(shape), played))
    periods = (count - played) // _period(shape)
    return +Counter({kind: times + periods * (times - fewer[kind]) for kind, times in more.items()})


def _kind(current: Round, shape: Schedule, count: int) -> Round:
    tasks, slots = list[Task](), dict[tuple[int, int], int]()
    for kind, microbatch, stage, _, sliced, *_ in (own := current.tasks):
        number = FIRST if microbatch == 0 else LAST if microbatch == count - 1 else BETWEEN
        slot = slots.setdefault((microbatch, stage), len(slots))
        tasks.append(Task(kind, number, stage // shape.ranks, slot, sliced, postponed=own[len(tasks)].postponed))
    return current.changed(tasks)


@lru_cache(maxsize=2**14)
def on_rank(kind: Round, schedule: Schedule, rank: int, several: bool) -> Round:
    """Returns a round of this kind as the rank's program has it, in a step of `several` micro-batches or of one."""
    tasks = (
        task._replace(stage=task.stage * schedule.ranks + rank, postponed=task.postponed and schedule.postponed[rank])
        for task in kind.tasks
    )
    return with_marks(kind.changed(tasks), schedule, rank, LAST + 1 if several else 1)


@lru_cache(maxsize=2**14)
def streams_of(current: Round, stages: int) -> tuple[int, int]:
    """Returns how many tensors a round takes from other stages, and how many it leaves to them."""
    return len(sources(current, stages)), sum(neighbour(task, 1, stages) is not None for task in current.tasks)


class _Order(NamedTuple):
    """All ranks' rounds, each after those that it waits for."""

    kinds: list[tuple[int, Round]]  # with their ranks
    rounds: list[tuple[int, int, tuple[int, ...]]]  # a rank, a place in `kinds`, and the places of the sources here
    arrivals: list[int]  # by micro-batch, the round that takes it forward through the last stage


@lru_cache(maxsize=64)
def _order(shape: Schedule, count: int) -> _Order:
    stages, rounds = len(shape.units), list[tuple[int, int, tuple[int, ...]]]()
    queues = [
        deque((each, sources(each, stages)) for each in order_of(shape, rank, count)) for rank in range(shape.ranks)
    ]
    kinds: dict[tuple[int, Round], int] = {}
    places: dict[tuple[str, int, int], int] = {}  # by the names of tasks
    while any(queues):
        before = len(rounds)
        for rank, queue in enumerate(queues):
            while queue and all(source[:3] in places for source in queue[0][1]):
                current, needed = queue.popleft()
                for task in current.tasks:
                    places[task[:3]] = len(rounds)
                kind = kinds.setdefault((rank, _kind(current, shape, count)), len(kinds))
                rounds.append((rank, kind, tuple(places[source[:3]] for source in needed)))
        assert len(rounds) > before, "the schedule waits for itself"
    return _Order(list(kinds), rounds, [places["forward", each, stages - 1] for each in range(count)])


def step_seconds(schedule: Schedule, count: int, time_of: TimeOf, hop: float, ranks: Sequence[int] = ()) -> RoundTime:
    """Returns when a step's last round ends, and how much later its last sum does.

    A tensor takes `hop` seconds to the next stage. If some ranks do the same work, `ranks` may list one of each sort.
    """
    shape, period = shape_of(schedule), _period(schedule)
    played = _played(shape, count)
    ends, tail = _play(shape, played, time_of, hop)

    def busy(rank: int, micro_batches: int) -> float:
        return sum(n * time_of(rank, kind).seconds for kind, n in kinds_of(shape, rank, micro_batches).items())

    rest = 0.0
    if count > played:
        rest = max(busy(rank, count) - busy(rank, played) for rank in ranks or range(shape.ranks))
        if shape.ranks > 1:  # waiting for other stages can make the pace slower than any rank's own
            whole = _whole_periods(shape)
            steady = ends if played == whole else _play(shape, whole, time_of, hop)[0]
            laps = pairwise(steady[each] for each in _order(shape, whole).arrivals[period - 1 :: period])
            lap = min(later - earlier for earlier, later in laps)
            rest = max(rest, lap * (count - played) / period)
    return RoundTime(max(ends) + rest, tail)


def _play(shape: Schedule, count: int, time_of: TimeOf, hop: float) -> tuple[list[float], float]:
    """Returns when each round ends, and for how long sums go on after the last."""
    order = _order(shape, count)
    times = [time_of(rank, kind) for rank, kind in order.kinds]
    clocks, links, ends = [0.0] * shape.ranks, [0.0] * shape.ranks, list[float]()
    for rank, kind, needed in order.rounds:
        start, (seconds, tail) = clocks[rank], times[kind]
        for source in needed:
            if ends[source] + hop > start:
                start = ends[source] + hop
        ends.append(end := start + seconds)
        clocks[rank] = end
        if tail:
            links[rank] = max(links[rank], end) + tail
    return ends, max(max(links) - max(clocks), 0)


@lru_cache(maxsize=256)
def idle_share(schedule: Schedule, count: int) -> float:
    """Returns the share of a step that is the pipeline's bubble, if stages are even and sends take no time.

    Forward, the input gradients and the weight gradients each count as a third of the work.
    """

    def time_of(rank: int, kind: Round) -> RoundTime:
        late = min(schedule.postponed[rank] / schedule.units[rank], 1) if schedule.postponed else 0
        costs = {"forward": 1, "backward": 2 - late, "weights": late}
        return RoundTime(sum(costs[task.kind] for task in kind.tasks))

    return max(1 - 3 * schedule.chunks * count / step_seconds(schedule, count, time_of, 0, [0]).seconds, 0)
