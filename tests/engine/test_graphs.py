"""What is decided about CUDA graphs without a GPU. tests/gpu has the graphs themselves."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from domino.link import Link, Tape
from megatron.config.layout import Layout
from megatron.engine import auto_split, trials
from megatron.engine.step import Engine, Recipe
from megatron.launch import startup
from megatron.model.block import Block
from megatron.planner.memory import memory
from megatron.planner.rank import RankPlan
from megatron.spec.graphs import high_priority_groups, obstacle
from megatron.tools.selfcheck.compare import SMALL, Case, random_batches
from megatron.trainer.main import train
from tests.parallel.exact import PP, TP, Pool


@pytest.fixture(scope="module")
def pool():
    with Pool() as pool:
        yield pool


class Dropping(Block):
    def forward(self, x, context):
        return x + torch.nn.functional.dropout((yield from super().forward(x, context)) - x)


def test_which_jobs_can_be_captured():
    for more in (
        f"{PP} 2",
        "--zero-stage 2",
        "--num-experts 2 --expert-model-parallel-size 2",
        "--attention-dropout 0.1",
        "--reset-attention-mask",
    ):
        assert obstacle(Case(2, more, precision="--bf16").config) is None
    for more in (
        "--num-experts 2 --fused-kernels off",
        f"{PP} 2 --compile",
        "--reset-attention-mask --deterministic-mode",
    ):
        assert obstacle(Case(2, more, precision="--bf16").config)
    config, env = Case(2, f"{TP} 2 --hidden-dropout 0.1").config, {}
    startup.prepare_cuda(config, env, old_gpu=True)
    assert high_priority_groups(config) == ("tp", "cp", "ep") and not high_priority_groups(
        config.replace(cuda_graphs="off")
    )
    assert obstacle(config) is None and "CUDA_DEVICE_MAX_CONNECTIONS" not in env and env["NCCL_GRAPH_REGISTER"] == "0"


def gradients_of_own_dropout(case, mesh):
    engine = Engine(case.config, mesh, Recipe(block=Dropping))
    engine.backward(random_batches(case.config, 1), 0)
    return [shard.tensor for shard in engine.gradients()]


def test_a_blocks_own_dropout_repeats_under_recompute(pool):
    case = Case(2, f"{TP} 2 --hidden-dropout 0.1")
    redone = replace(case, flags=f"{case.flags} --recompute-granularity full")
    torch.testing.assert_close(
        *(pool.run(gradients_of_own_dropout, each) for each in (case, redone)), rtol=0, atol=1e-13
    )


def test_a_replays_waits_count_for_the_micro_batches_that_it_stands_for():
    link, event = Link(), mock.Mock(elapsed_time=lambda _: 2.0)
    link.replayed(Tape(True, 7, [(event, None)] * 3), stands_for=5)
    assert (link.launched, link.take_exposed_seconds()) == (7, pytest.approx(0.03))


@pytest.mark.parametrize(
    ("more", "device", "timed"),
    [
        (f"{TP} 2", "cuda", True),
        (f"{TP} 2", "cpu", False),
        (f"{TP} 2 --deterministic-mode", "cuda", False),
        (f"{TP} 2 --input-split-dim seq", "cuda", False),
        ("", "cuda", False),  # nothing to hide
    ],
)
def test_on_a_gpu_an_unset_split_is_timed(more, device, timed):
    assert auto_split.times_splits(Case(2, more).config, torch.device(device)) == timed


def test_auto_leaves_out_a_split_that_may_not_fit(monkeypatch):
    # Unsplit, the gradients of a wide MLP's activations are twice as large.
    config = Case(2, f"{TP} 2 --ffn-hidden-size 4096 --seq-length 512 --max-position-embeddings 512").config
    mesh = mock.Mock(device=torch.device("cuda", 0), layout=Layout.of(config, 2))
    monkeypatch.setattr(auto_split, "slowest", lambda value, device: value)
    splits = trials.candidates(config, [2])
    for total, left in ((2**40, splits), (2**20, splits[1:])):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, total=total: (0, total))
        assert auto_split.fitting(config, mesh, splits) == left


def test_the_plan_counts_what_runs_beside_the_graphs(capsys):
    def peak(more):
        config = Case(2, f"{TP} 2 {more}").config
        return memory(RankPlan.all_of(config, Layout.of(config, 2))[0]).peak

    partial_gradients = 8 * 24 * (2 * 6 + 2)  # TP ranks sum a copy of the norms' and output biases', in the update
    assert peak("--cuda-graphs off") + partial_gradients == peak("--eval-iters 0") < peak("")
    train(f"{SMALL} --dry-run --num-experts 2 --fused-kernels off".split())
    assert "CUDA graphs: off, since experts without" in capsys.readouterr().out
