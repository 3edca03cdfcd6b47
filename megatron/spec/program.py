"""A step's program: what one pipeline rank does, in order. The engine follows it, and the planner reads it.

A *task* takes one micro-batch through one stage, forward or backward. A *pair* runs one micro-batch's forward under
another's backward. A *round* is a run of tasks and pairs with no transfer between them, and is what one CUDA graph
holds. Between rounds lie the transfers to and from other stages, and gradient sums that follow their task.

To place the transfers, every rank plays the whole pipeline through on a model clock, and stamps each transfer with the
moment its tensor is ready. Sender and receiver both launch it at that stamp. So all launches of all ranks follow one
global order, and none can wait for another in a circle, even if each rank ran them strictly one after another.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count as numbers
from itertools import pairwise
from typing import Literal, NamedTuple

from domino.slices import cut

Kind = Literal["forward", "backward", "weights"]  # the last computes the weight gradients that a backward has left
ROUND = 8  # micro-batches at most. Nothing overlaps a round's two ends, but a CUDA graph grows with its round.
TRAILING = 2  # units of a chunk, whose gradient sums have too little of its backward left to hide under


class Schedule(NamedTuple):
    """What a program depends on, besides the rank and the number of micro-batches."""

    units: tuple[int, ...]  # of each stage: its layers, and the embedding, head and prediction depths if it has them
    ranks: int = 1
    zero_stage: int = 0
    paired: bool = False
    postponed: tuple[int, ...] = ()  # zero-bubble: on each rank, the first units, whose weight gradients wait for a gap

    @property
    def chunks(self) -> int:
        return len(self.units) // self.ranks

    @property
    def chains_pairs(self) -> bool:
        """Says whether a round's pairs run into each other. ZeRO 2 and 3 must first send a backward's gradients off."""
        return self.ranks == 1 and self.zero_stage < 2

    def pairs_on(self, rank: int) -> bool:
        """A rank that pairs holds each pass back until its partner ends, so all ranks before it need one more open
        micro-batch. A long pipeline that is not interleaved has room for one such rank, and takes the last.
        """
        return self.paired and (self.chunks > 1 or self.ranks <= 2 or rank == self.ranks - 1)

    def forwards_ahead(self, rank: int) -> int:
        """The warm-up: the forward passes that this rank runs before it alternates with backward."""
        behind = self.ranks - 1 - rank
        if self.chunks > 1:
            return 2 * behind + (self.chunks - 1) * self.ranks + self.paired
        return behind + sum(map(self.pairs_on, range(rank, self.ranks)))


class Task(NamedTuple):
    kind: Kind
    microbatch: int
    stage: int  # virtual; it runs on pipeline rank `stage % ranks`
    slot: int = 0  # holds the micro-batch's inputs and stored activations, from its forward to its last task here
    sliced: bool = True  # by the job's split; else it runs whole
    first: bool = False  # a forward that finds the stage's weights updated, and so gathers or quantises them
    final: bool = False  # of the step's last micro-batch, whose gradients are summed over ranks
    trailing: int = 0  # a backward's first units, whose sums a later `Sum` launches, unless they are postponed
    postponed: int = 0  # a backward's first units, whose weight gradients a later task computes
    turns_back: bool = False  # a forward whose backward follows at once
    next_slot: int | None = None  # of a forward on the same stage that starts when this backward ends

    @property
    def trailed(self) -> range:
        """The units of that `Sum`. Those that are postponed have their sums behind their weight gradients."""
        return range(self.postponed, self.trailing)

    @property
    def name(self) -> "Task":
        """What tells it from every other task of the pipeline."""
        return Task(self.kind, self.microbatch, self.stage)


class Pair(NamedTuple):
    forward: Task
    backward: Task


class Round(NamedTuple):
    items: tuple[Task | Pair, ...]

    @property
    def tasks(self) -> list[Task]:
        return [task for item in self.items for task in (item if isinstance(item, Pair) else [item])]

    @property
    def left_open(self) -> list[Task]:
        """The tasks whose results a later round needs."""
        lasts = {task.slot: task for task in self.tasks}
        return [task for task in lasts.values() if not closes_slot(task)]

    def changed(self, tasks: Iterable[Task]) -> "Round":
        """The same arrangement of other tasks."""
        left = iter(tasks)
        return Round(tuple(Pair(next(left), next(left)) if isinstance(it, Pair) else next(left) for it in self.items))


class Transfer(NamedTuple):
    """A residual stream or its gradient, between neighbouring stages. Both tasks are given by name."""

    source: Task
    target: Task


class Sum(NamedTuple):
    """Launches the step's gradient sums for some `units` of a stage, so that what follows overlaps them."""

    stage: int
    units: range


Action = Round | Transfer | Sum


class Visit(NamedTuple):
    """What happens to one unit's weights and gradients as a task passes through it."""

    unit: int
    reads: bool  # it waits for its weights
    gathers: tuple[tuple[int, int], ...]  # slots and units, for which gathers start once it has its own weights
    frees: bool  # ZeRO 3 lets its weights go afterwards
    sums: bool  # its gradients leave afterwards


def closes_slot(task: Task) -> bool:
    return task.kind == "weights" or (task.kind == "backward" and not task.postponed)


def visits(task: Task, schedule: Schedule) -> list[Visit]:
    """Returns a task's visits, by unit.

    Weights are gathered one unit ahead of their use, and gradients leave behind their unit.
    """
    count, slot, found = schedule.units[task.stage], task.slot, []
    for unit in range(count):
        if task.kind == "forward":
            ahead = [(slot, unit + 1)] if unit + 1 < count else []
            found.append(Visit(unit, True, tuple(ahead), not (task.turns_back and unit >= count - 2), False))
            continue
        lookups = int(task.stage == 0)  # the embedding's backward needs no weights
        ahead = [(slot, unit - 1)] if unit > lookups else []
        if unit == 1 and task.next_slot is not None:  # nothing else would overlap that forward's first gathers
            ahead += [(task.next_slot, 0), (task.next_slot, 1)]
        sums = schedule.zero_stage >= 2 or (task.final and unit not in task.trailed)
        found.append(Visit(unit, unit >= lookups, tuple(ahead), True, sums))
    return found


@lru_cache(maxsize=8)
def program_of(schedule: Schedule, rank: int, count: int, training: bool = True) -> list[Action]:
    """One rank's actions for `count` micro-batches, in the order of launch. Evaluation has only forward passes."""
    queues = [deque(rounds_of(schedule, other, count, training)) for other in range(schedule.ranks)]
    clocks, stages = [0] * schedule.ranks, len(schedule.units)
    ends: dict[Task, int] = {}
    stamped: list[tuple[tuple[int, int, int], Action]] = []
    while any(queues):
        played = len(ends)
        for other, queue in enumerate(queues):
            while queue and all(source in ends for source in sources(queue[0], stages)):
                current = queue.popleft()
                start = max([clocks[other], *(ends[source] for source in sources(current, stages))])
                end = clocks[other] = start + sum(2 if task.kind == "backward" else 1 for task in current.tasks)
                if other == rank:
                    stamped.append(((end, 0, other), current))
                for task in current.tasks:
                    ends[task.name] = end
                    target = neighbour(task, 1, stages)
                    if target is not None and rank in (other, target.stage % schedule.ranks):
                        stamped.append(((end, 1, other), Transfer(task.name, target)))
                    if other == rank and task.trailed:
                        stamped.append(((end, 2, other), Sum(task.stage, task.trailed)))
        assert len(ends) > played, "the schedule waits for itself"
    return [action for _, action in sorted(stamped, key=lambda entry: entry[0])]


def sources(current: Round, stages: int) -> list[Task]:
    """The other stages' tasks whose results it needs."""
    return [source for task in current.tasks if (source := neighbour(task, -1, stages)) is not None]


def neighbour(task: Task, direction: int, stages: int) -> Task | None:
    """The name of the task that takes this one's result (1) or that feeds it (-1), in another stage."""
    stage = task.stage + (direction if task.kind == "forward" else -direction)
    return Task(task.kind, task.microbatch, stage) if task.kind != "weights" and 0 <= stage < stages else None


@lru_cache(maxsize=256)
def rounds_of(schedule: Schedule, rank: int, count: int, training: bool = True) -> list[Round]:
    """One rank's work, without what lies between."""
    if not training:
        return [Round((task,)) for task in _passes("forward", schedule, rank, count) if task.microbatch < count]
    return [with_marks(each, schedule, rank, count) for each in _with_slots(order_of(schedule, rank, count), schedule)]


def order_of(schedule: Schedule, rank: int, count: int) -> Iterator[Round]:
    """Yields a rank's rounds of training, before their tasks have slots and marks."""
    return _accumulation(schedule, count) if schedule.ranks == 1 else _pipeline(schedule, rank, count)


def _accumulation(schedule: Schedule, count: int) -> Iterator[Round]:
    """Yields the rounds of a step without a pipeline.

    Pairs, and ZeRO's traffic in every micro-batch, overlap one micro-batch with the next.
    """
    longest = ROUND if schedule.paired or schedule.zero_stage >= 2 else 1
    for own in cut(count, -(-count // longest)):
        # Only a round's first forward and last backward have no partner, and so need slices.
        forwards = [Task("forward", each, 0, sliced=not schedule.paired or each in (own[0], own[-1])) for each in own]
        backwards = [task._replace(kind="backward") for task in forwards]
        if schedule.paired:
            yield Round((forwards[0], *map(Pair, forwards[1:], backwards), backwards[-1]))
        else:
            yield Round(tuple(task for both in zip(forwards, backwards) for task in both))


def _passes(kind: Kind, schedule: Schedule, rank: int, count: int) -> list[Task]:
    """Interleaving takes micro-batches through each chunk in groups of one for each rank.

    A short last group is planned whole and later thinned, which cannot make a task wait for a later one.
    """
    ranks, chunks = schedule.ranks, range(schedule.chunks)
    order = chunks if kind == "forward" else chunks[::-1]
    groups = range(0, count, ranks)
    return [Task(kind, first + i, chunk * ranks + rank) for first in groups for chunk in order for i in range(ranks)]


def _pipeline(schedule: Schedule, rank: int, count: int) -> Iterator[Round]:
    """One forward, one backward. Under zero-bubble, rank r computes weight gradients r micro-batches late."""
    forwards, backwards = (_passes(kind, schedule, rank, count) for kind in ("forward", "backward"))
    ahead = min(len(forwards), schedule.forwards_ahead(rank))
    turns: list[list[Task]] = [[task] for task in forwards[:ahead]]
    turns += [list(both) for both in zip(forwards[ahead:], backwards)]
    turns += [[task] for task in backwards[len(backwards) - ahead :]]
    postponed = schedule.postponed[rank] if schedule.postponed else 0
    waiting: deque[Task] = deque()
    for turn in turns:
        tasks = [task for task in turn if task.microbatch < count]
        if postponed and tasks and tasks[-1].kind == "backward":
            waiting.append(tasks[-1]._replace(kind="weights"))
            tasks[-1] = tasks[-1]._replace(postponed=postponed)
        if len(tasks) == 2 and schedule.pairs_on(rank):
            yield Round((Pair(*tasks),))
        elif len(tasks) == 2 and (tasks[0].microbatch, tasks[0].stage) == (tasks[1].microbatch, tasks[1].stage):
            yield Round(tuple(tasks))  # the last stage
        else:
            yield from (Round((task,)) for task in tasks)
        if len(waiting) > rank:
            yield Round((waiting.popleft(),))
    yield from (Round((task,)) for task in waiting)


def _with_slots(rounds: Iterable[Round], schedule: Schedule) -> Iterator[Round]:
    """A forward takes the lowest free slot. The last stage has slots of its own, since its logits need more room."""
    fresh, last_stage = numbers(), len(schedule.units) - 1
    free: dict[bool, list[int]] = {False: [], True: []}
    held: dict[tuple[int, int], int] = {}
    for current in rounds:
        tasks = []
        for task in current.tasks:
            if task.kind == "forward":
                own = free[task.stage == last_stage]
                held[task.microbatch, task.stage] = heapq.heappop(own) if own else next(fresh)
            tasks.append(task._replace(slot=held[task.microbatch, task.stage]))
        for task in filter(closes_slot, tasks):
            heapq.heappush(free[task.stage == last_stage], held.pop((task.microbatch, task.stage)))
        yield current.changed(tasks)


def with_marks(current: Round, schedule: Schedule, rank: int, count: int) -> Round:
    """Tells the tasks, which have their slots, what their place in the step means for weights and gradients."""
    tasks = []
    for task in current.tasks:
        task = task._replace(first=task.kind == "forward" and task.microbatch == 0, final=task.microbatch == count - 1)
        tasks.append(task._replace(trailing=_trailing(task, schedule, rank)))
    return _with_hand_overs(current.changed(tasks))


def _trailing(task: Task, schedule: Schedule, rank: int) -> int:
    """A round waits for the sums that it starts, and that must not hold up the gradient that the next stage needs."""
    if task.kind != "backward" or not task.final or task.stage == 0 or schedule.zero_stage >= 2:
        return 0
    units = schedule.units[task.stage]
    return units if task.stage == rank else min(units, TRAILING)  # after its first chunk, a rank has nothing else to do


def _with_hand_overs(current: Round) -> Round:
    """Within a round, weights that the next item needs first are kept or gathered for it."""
    changed: dict[Task, Task] = {}
    for item, following in pairwise([Round((item,)).tasks for item in current.items]):
        for task in item:
            if task.kind == "forward" and following[-1].slot == task.slot:
                changed[task] = task._replace(turns_back=True)
            elif task.kind == "backward" and following[0].kind == "forward":
                changed[task] = task._replace(next_slot=following[0].slot)
    return current.changed(changed.get(task, task) for task in current.tasks)


def representative(schedule: Schedule, count: int) -> int:
    """A small number of micro-batches whose program has every kind of round that this many have, on every rank."""
    if schedule.ranks > 1:
        enough = 3 * schedule.ranks
        return count if count <= enough else enough + (count - enough) % schedule.ranks

    def kinds(micro_batches: int) -> set[Round]:
        return {kind_of(each) for each in rounds_of(schedule, 0, micro_batches)}

    wanted = kinds(count)
    return next(fewer for fewer in range(1, count + 1) if kinds(fewer) >= wanted)


def kind_of(current: Round) -> Round:
    """The same for rounds that launch the same kernels, though maybe on other slots."""
    slots = list(dict.fromkeys(task.slot for task in current.tasks))
    return current.changed(
        task._replace(
            microbatch=0,
            slot=slots.index(task.slot),
            final=task.final and task.kind != "forward",
            next_slot=None if task.next_slot is None else slots.index(task.next_slot),
        )
        for task in current.tasks
    )


def producers(rounds: Sequence[Round], index: int) -> list[Round]:
    """Rounds that leave open just what `rounds[index]` takes over from earlier ones."""
    own = rounds[index].tasks
    opened = {task.slot for task in own if task.kind == "forward"}
    found = []
    for task in (task for task in own if task.slot not in opened):
        forward = Task("forward", task.microbatch, task.stage, task.slot, final=task.final)
        if task.kind == "backward":
            found.append(Round((forward,)))
            continue
        name = task.name._replace(kind="backward")
        earlier = next(each.tasks for each in reversed(rounds[:index]) if each.tasks[-1].name == name)
        if earlier[0].name == forward.name:  # the last stage's two passes are one round
            found.append(Round((earlier[0]._replace(first=False), earlier[1])))
        else:
            found += [Round((forward,)), Round((earlier[-1],))]
    return found
