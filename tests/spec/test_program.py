"""The step's program, as data: it is complete, keeps its slots apart, and needs a bounded number of graphs."""

from collections import Counter
from itertools import product

import pytest

from megatron.spec.program import (
    Pair,
    Round,
    Schedule,
    Sum,
    Transfer,
    closes_slot,
    kind_of,
    program_of,
    representative,
    rounds_of,
    visits,
)
from tests.parallel.replay import Operation, replay


def schedules():
    for ranks, chunks, paired in product((1, 2, 3, 4), (1, 2, 3), (False, True)):
        if ranks > 1 or chunks == 1:
            yield Schedule((3,) * ranks * chunks, ranks, 3 if ranks == 1 else 1, paired)
        if ranks > 1 and chunks == 1:
            yield Schedule((3,) * ranks, ranks, 1, paired, (0, *[2] * (ranks - 1)))


def tasks(schedule, rank, count):
    return [task for each in rounds_of(schedule, rank, count) for task in each.tasks]


@pytest.fixture(params=list(schedules()), ids=lambda it: f"{it.ranks}x{it.chunks} {it.paired=} {it.postponed=}")
def schedule(request):
    return request.param


def test_every_micro_batch_has_a_slot_to_itself_from_its_forward_to_its_last_task(schedule):
    for rank, count in product(range(schedule.ranks), (1, 2, 5, 9, 17)):
        held, done = {}, []
        for task in tasks(schedule, rank, count):
            if task.kind == "forward":
                assert task.slot not in held
                held[task.slot] = task.microbatch, task.stage
            assert held[task.slot] == (task.microbatch, task.stage)
            if closes_slot(task):
                done.append(held.pop(task.slot))
        stages = range(rank, len(schedule.units), schedule.ranks)
        assert not held and sorted(done) == list(product(range(count), stages))


def test_each_units_gradients_are_summed_once_after_its_last_backward(schedule):
    for rank in range(schedule.ranks):
        summed = Counter()
        for action in program_of(schedule._replace(zero_stage=1), rank, 7):
            if isinstance(action, Sum):
                summed.update((action.stage, unit) for unit in action.units)
            for task in action.tasks if isinstance(action, Round) else ():
                assert task.kind == "weights" or all(stage != task.stage for stage, _ in summed)
                if task.kind == "backward":
                    summed.update(
                        (task.stage, it.unit) for it in visits(task, schedule._replace(zero_stage=1)) if it.sums
                    )
        assert summed == Counter(product(range(rank, len(schedule.units), schedule.ranks), range(3)))


def test_transfers_cannot_deadlock_even_in_one_queue(schedule):
    def operation(transfer):
        ends = transfer.source.stage % schedule.ranks, transfer.target.stage % schedule.ranks
        return Operation("pp", "send", ends)

    for count, training in product((1, 3, 8), (True, False)):
        programs = [program_of(schedule, rank, count, training) for rank in range(schedule.ranks)]
        replay([[[operation(it)] for it in program if isinstance(it, Transfer)] for program in programs])


def test_a_short_step_has_every_kind_of_round_of_a_long_one(schedule):
    for rank, count in product(range(schedule.ranks), (30, 41, 64)):
        few = representative(schedule, count)
        short, long = ({kind_of(each) for each in rounds_of(schedule, rank, n)} for n in (few, count))
        assert short >= long and few <= 32


def test_the_number_of_graphs_does_not_grow_with_the_micro_batches(schedule):
    def graphs(count):
        rounds = rounds_of(schedule, 0, count)
        return len({each.changed(task._replace(microbatch=0) for task in each.tasks) for each in rounds})

    assert graphs(24 * 20) <= graphs(24 * 4) + 2 * schedule.chunks  # the cool-down may meet the slots in another order


@pytest.mark.parametrize(("ranks", "chunks"), [(3, 1), (8, 1), (2, 2), (4, 3)])
def test_pairs_keep_one_more_micro_batch_open_in_a_pipeline(ranks, chunks):
    def most_open(paired, rank):
        schedule, held, most = Schedule((3,) * ranks * chunks, ranks, paired=paired), 0, 0
        for task in tasks(schedule, rank, 6 * ranks):
            held += 1 if task.kind == "forward" else -1
            most = max(most, held)
        return most

    assert [most_open(True, rank) - most_open(False, rank) for rank in range(ranks)] == [1] * ranks


def test_without_a_pipeline_only_a_rounds_two_ends_have_no_partner():
    (only,) = rounds_of(Schedule((3,), paired=True), 0, 8)
    assert [isinstance(item, Pair) for item in only.items] == [False, *[True] * 7, False]
    assert {task.microbatch for task in only.tasks if task.sliced} == {0, 7}
