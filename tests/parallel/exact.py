"""The comparison that most tests here make: real ranks against the one-process oracle, in float64."""

import contextlib
import gc
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.parallel.mesh import Mesh
from megatron.tools.selfcheck import compare
from megatron.tools.selfcheck.compare import CPU, errors, random_batches, run_engine, run_oracle
from tests.ranks import Ranks

TOLERANCE = 1e-9
SPLITS = {
    "none": "--input-split-dim none",
    "batch2": "--input-split-dim batch",
    "batch3": "--input-split-dim batch --input-split-count 3",
    "seq2": "--input-split-dim seq",
    "seq3": "--input-split-dim seq --input-split-count 3",
}
BOTH_SPLITS = {"batch": SPLITS["batch2"], "seq": SPLITS["seq2"]}
TP = "--tensor-model-parallel-size"
CP = "--context-parallel-size"
PP = "--pipeline-model-parallel-size"
EP = "--expert-model-parallel-size"
ETP = "--expert-tensor-parallel-size"


def heads(query, kv=None):
    return f"--num-attention-heads {query}" + (f" --group-query-attention --num-query-groups {kv}" if kv else "")


def crossed(*axes):
    """Every combination of the axes' values, as parameters. An axis of tuples gives several arguments.

    The default suite runs each value of the first axis once, while the other axes take turns. The rest is `slow`.
    """
    first, others = axes[0], list(itertools.product(*axes[1:]))
    for index, value in enumerate(first):
        for turn, rest in enumerate(others):
            values = [item for each in (value, *rest) for item in (each if isinstance(each, tuple) else (each,))]
            name = " ".join(" ".join(map(str, values)).split())
            yield pytest.param(*values, id=name, marks=() if turn == index * 7 % len(others) else pytest.mark.slow)


class Pool(contextlib.ExitStack):
    """One set of ranks per world size. One model follows another in the same processes, which shows stale state."""

    def __init__(self):
        super().__init__()
        self.worlds = {}

    def run(self, fn, case, *args):
        """Calls `fn(case, mesh, *args)` on each of the case's ranks."""
        for world, ranks in self.worlds.items():
            if world > 4 and world != case.world:  # an idle gloo group still wakes a hundred times a second
                ranks.close()
        if case.world not in self.worlds or self.worlds[case.world].closed:
            self.worlds[case.world] = self.enter_context(Ranks(case.world, timeout=300))
        return self.worlds[case.world].run(_on_mesh, fn, case, case.config, args)

    def assert_exact(self, case):
        outcomes = self.run(run_engine, case)
        assert_match(case, outcomes)
        return outcomes


def _on_mesh(fn, case, config, args):
    mesh = Mesh(config, CPU)
    result = fn(case, mesh, *args)
    dist.barrier()  # no rank may close a connection that another still reads
    mesh.close()
    del mesh
    gc.collect()  # a group's threads live until the last reference to it goes
    return result


def scattered_positions():
    """Within this context, the engine's and the oracle's batches have positions of their own, in no order."""

    def scattered(batch):
        return replace(batch, position_ids=(batch.tokens + batch.labels) % batch.tokens.shape[1], own_positions=True)

    return mock.patch.object(compare, "random_batches", lambda *args: list(map(scattered, random_batches(*args))))


def run_scattered(case, mesh):
    with scattered_positions():
        return run_engine(case, mesh)


def assert_match(case, outcomes):
    expected = run_oracle(case)
    for kind, wholes in expected.shards.items():
        assert_one_primary_copy(wholes, [shard for outcome in outcomes for shard in outcome.shards[kind]])
    for rank, outcome in enumerate(outcomes):
        wrong = {name: f"{error:.1e}" for name, error in errors(outcome, expected).items() if error > TOLERANCE}
        assert not wrong, f"rank {rank} differs from one process ({case}): {wrong}"
    if case.steps:
        assert_replicas_identical([shard for outcome in outcomes for shard in outcome.shards["weight"]])


def assert_one_primary_copy(wholes, shards):
    """Without this, a tensor that no rank reports would match."""
    copies = {whole.name: torch.zeros(whole.shape) for whole in wholes}
    for shard in shards:
        assert tuple(shard.shape) == copies[shard.name].shape, shard.name
        copies[shard.name][shard.index] += shard.primary
    assert [name for name, count in copies.items() if (count != 1).any()] == []


def assemble(shards):
    """Logical tensors, from all ranks' shards."""
    tensors = {}
    for shard in shards:
        if shard.primary:
            empty = torch.full(shard.shape, torch.nan, dtype=shard.tensor.dtype)
            tensors.setdefault(shard.name, empty)[shard.index] = shard.tensor
    return tensors


def assert_replicas_identical(shards):
    """Bit for bit: replicas that differ in the last place drift apart over a long run."""
    tensors = assemble(shards)
    assert sorted({s.name for s in shards if not torch.equal(s.tensor, tensors[s.name][s.index])}) == []
