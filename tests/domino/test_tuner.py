from types import SimpleNamespace

import torch
import torch.distributed as dist

from domino import tuner
from domino.tuner import Quartiles, fastest, speed, take_turns
from tests.ranks import run_ranks


def test_every_other_round_runs_backwards_and_results_keep_their_order():
    calls = []
    contenders = {name: lambda name=name: calls.append(name) or len(calls) for name in "abc"}
    rounds = list(take_turns(contenders, 3))
    assert "".join(calls) == "abccbaabc"
    assert list(rounds[1].items()) == [("a", 6), ("b", 5), ("c", 4)]


def test_a_slow_spell_cancels_within_its_round():
    # By their own medians, 2.0 and 2.7, a would win; b was faster in two rounds of three.
    rounds = [{"a": 1.0, "b": 0.8}, {"a": 2.0, "b": 4.0}, {"a": 3.0, "b": 2.7}]
    assert speed(rounds, "b", against="a").median == 3.0 / 2.7
    assert fastest(rounds, ["a", "b"]) == fastest(rounds, ["b", "a"]) == "b"
    assert fastest([{"a": 1.0, "b": 1.0}], ["a", "b"]) == "a"


def test_quartiles():
    assert Quartiles.of([5, 1, 4, 2, 3]) == Quartiles(2, 3, 4)
    assert Quartiles.of([7]) == Quartiles(7, 7, 7)
    assert f"{Quartiles(0.5, 0.75, 1):.0%}" == "75% (50% to 100%)"


def time_on_a_clock_that_work_moves():
    now = [100.0 * dist.get_rank()]
    tuner.time = SimpleNamespace(perf_counter=lambda: now[0])
    return tuner.timed(lambda: now.append(now.pop() + (2, 7, 3)[dist.get_rank()]), torch.device("cpu"))


def test_every_rank_gets_the_slowest_ranks_time():
    assert run_ranks(3, time_on_a_clock_that_work_moves) == [7, 7, 7]
