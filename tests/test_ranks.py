"""The harness must report failures, or every test that uses it could pass in silence."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.ranks import RankFailed, Ranks, run_ranks


def total(scale):
    value = torch.tensor([dist.get_rank() * scale])
    dist.all_reduce(value)
    return dist.get_rank(), value.item()


def last_rank_fails(how):
    if dist.get_rank() == dist.get_world_size() - 1:
        if how == "raise":
            raise KeyError("the cause")
        if how == "exit":
            os._exit(7)
        time.sleep(60)
    dist.barrier()


def test_results_come_in_rank_order_from_processes_that_are_reused():
    with Ranks(3) as ranks:
        assert ranks.run(total, 1) == [(0, 3), (1, 3), (2, 3)]
        assert ranks.run(total, 2) == [(0, 6), (1, 6), (2, 6)]


@pytest.mark.parametrize(("how", "text"), [("raise", "KeyError: 'the cause'"), ("exit", "exit code 7")])
def test_a_failing_rank_is_reported_while_another_waits_for_it(how, text):
    with pytest.raises(RankFailed, match=text):
        run_ranks(2, last_rank_fails, how)


def test_a_hang_ends():
    with Ranks(1) as ranks:
        ranks.timeout = 0.2
        with pytest.raises(RankFailed, match="took more than"):
            ranks.run(last_rank_fails, "hang")
        assert ranks.closed
