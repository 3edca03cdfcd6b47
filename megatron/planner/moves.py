"""The gathers of weights and the sums of gradients in a round, in the order that the program's visits give them."""

from functools import lru_cache
from itertools import accumulate, zip_longest
from typing import Literal, NamedTuple

from megatron.spec.program import Pair, Round, Schedule, Task, Visit, visits


class Move(NamedTuple):
    action: Literal["gather", "wait", "compute", "sum"]  # the second waits for the unit's latest gather
    unit: int  # its place among all of the rank's units
    task: int = 0  # its place in the item


class Item(NamedTuple):
    """A task or a pair, which stands for `times` such items of its round."""

    tasks: tuple[Task, ...]
    moves: tuple[Move, ...]
    times: int


class Sharing(NamedTuple):
    """What the moves depend on besides the schedule. Units are given by their places among the rank's."""

    borrowed: tuple[tuple[int, int], ...]  # a unit, and another whose weights it reads too
    recomputed: frozenset[int]  # their first forward pass keeps no weights


@lru_cache(maxsize=2**14)
def moves_of(current: Round, schedule: Schedule, sharing: Sharing) -> list[Item]:
    """Returns the round's different items, in the order of their first appearance."""
    weights, counts = _Weights(schedule, sharing), dict[tuple[tuple[Task, ...], tuple[Move, ...]], int]()
    for item in current.items:
        tasks = item if isinstance(item, Pair) else (item,)
        ways = [[(at, visit) for visit in _in_order(task, schedule)] for at, task in enumerate(tasks)]
        turns = (turn for both in zip_longest(*ways) for turn in both if turn)  # a pair's passes keep in step
        moves = tuple(move for at, visit in turns for move in weights.visit(tasks[at], at, visit))
        key = tuple(task._replace(microbatch=0, slot=0, next_slot=None) for task in tasks), moves
        counts[key] = counts.get(key, 0) + 1
    return [Item(*key, times) for key, times in counts.items()]


def first_unit(schedule: Schedule, stage: int) -> int:
    """Returns the place of a stage's first unit among its rank's."""
    return [0, *accumulate(schedule.units[stage % schedule.ranks :: schedule.ranks])][stage // schedule.ranks]


def _in_order(task: Task, schedule: Schedule) -> list[Visit]:
    """A backward's postponed sums leave with the later task, which needs no weights."""
    found = visits(task, schedule)
    if task.kind == "weights":
        late = found[: schedule.postponed[task.stage]]
        return [visit._replace(reads=False, gathers=()) for visit in reversed(late)]
    if task.kind == "backward":
        return [visit._replace(sums=False) if visit.unit < task.postponed else visit for visit in reversed(found)]
    return found


class _Weights:
    """Tracks which units' whole weights are here or on their way, and for whom."""

    def __init__(self, schedule: Schedule, sharing: Sharing) -> None:
        self._schedule, self._sharing = schedule, sharing
        self._users: dict[int, set[tuple[int, int]]] = {}
        self._gathered: set[int] = set()
        self._firsts: dict[int, int] = {}

    def visit(self, task: Task, at: int, visit: Visit) -> list[Move]:
        if task.stage not in self._firsts:
            self._firsts[task.stage] = first_unit(self._schedule, task.stage)
        first, moves = self._firsts[task.stage], []
        unit = first + visit.unit
        if self._schedule.zero_stage == 3 or (task.first and self._schedule.zero_stage):
            if visit.reads:
                moves += self._request(task.slot, unit) + [Move("wait", each) for each in self._read_by(unit)]
            for slot, ahead in visit.gathers:
                moves += self._request(slot, first + ahead)
        if self._schedule.zero_stage == 3 and (visit.frees or unit in self._sharing.recomputed):
            self._release(task.slot, unit)
        moves.append(Move("compute", unit, at))
        if visit.sums:
            moves.append(Move("sum", unit, at))
        return moves

    def _read_by(self, unit: int) -> list[int]:
        return [unit, *(owner for reader, owner in self._sharing.borrowed if reader == unit)]

    def _request(self, slot: int, unit: int) -> list[Move]:
        missing = [each for each in self._read_by(unit) if each not in self._gathered]
        self._gathered.update(missing)
        for each in self._read_by(unit):
            self._users.setdefault(each, set()).add((slot, unit))
        return [Move("gather", each) for each in missing]

    def _release(self, slot: int, unit: int) -> None:
        for each in self._read_by(unit):
            users = self._users.setdefault(each, set())
            users.discard((slot, unit))
            if not users:
                self._gathered.discard(each)
