"""The tree of host groups, on five ranks in teams of two or three, so that it has several levels."""

import math
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from megatron.errors import UserError
from megatron.parallel import tree
from megatron.parallel.host_group import HEAD_BYTES, HostGroup, from_all_ranks
from megatron.parallel.messages import decode, encode
from megatron.spec.weights import Layer, Weight
from tests.ranks import run_ranks


@pytest.mark.parametrize("size", [1, 2, 8, 9, 64, 65, 1000, 16384])
def test_the_tree_has_every_rank_once_and_in_order(size):
    def below(rank):
        assert all(tree.collector_of(other, size) == rank for other in tree.reporting_to(rank, size))
        return [rank, *(each for other in tree.reporting_to(rank, size) for each in below(other))]

    assert below(0) == list(range(size))
    assert max(len(tree.reporting_to(rank, size)) for rank in range(size)) <= 31


def refuse(condition):
    if condition:
        raise UserError(f"rank {dist.get_rank()} refuses")


def exchanges():
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    for tree.FAN, root in ((2, 0), (2, -1), (3, -1)):
        peers = HostGroup(timedelta(minutes=1), root)
        assert peers.leads == (rank == ranks[root]) and peers.share(rank) == ranks[root]
        assert peers.gather([rank, 0.5]) == [[each, 0.5] for each in ranks if peers.leads]
        for size in (*range(HEAD_BYTES - 15, HEAD_BYTES - 9), 100_000):  # with its length, around one message
            assert peers.share(str(rank) * size) == str(ranks[root]) * size
            assert peers.collect("x" * size * rank) == ["x" * size * each for each in ranks if peers.leads]
        assert peers.first(rank if rank > 1 else 0) == 2 and peers.first("") is None
        assert peers.together(lambda: rank, tuple) == tuple(ranks)
        assert peers.together(lambda: str(rank), lambda merged: merged + "!", "".join) == "01234!"
        with pytest.raises(UserError, match="rank 1 refuses"):
            peers.together(lambda: refuse(rank in (1, 3)))
        with pytest.raises(UserError, match=r"rank [123] refuses"):
            peers.together(lambda: None, merge=lambda _, leads=peers.leads: refuse(not leads))
        peers.close()
    assert from_all_ranks({rank: "x" * rank}) == [{each: "x" * each} for each in ranks]


def test_every_exchange_reaches_all_ranks_in_their_order():
    run_ranks(5, exchanges)


def test_a_message_comes_back_as_it_was_sent():
    weight = Weight("w", (2, 3), layer=Layer(1, "layers.1"))
    value = {("a", 1): [weight, weight.layer, weight], 2: {b"\xff", range(3), Path("a b")}, "record": (None, -math.inf)}
    found = decode(encode(value))
    assert found == value and repr(found["a", 1]) == repr(value["a", 1]) and found["a", 1][0] is found["a", 1][2]


@pytest.mark.parametrize("name", ['"builtins","print"', '"megatron.errors","run_command"', '"megatron.absent","Layer"'])
def test_a_message_can_name_only_our_records(name):
    with pytest.raises(ValueError, match="no record"):
        decode(b'{"record":[%s,"text"]}' % name.encode())
    with pytest.raises(TypeError, match="cannot be sent"):
        encode([print])
