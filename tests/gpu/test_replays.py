"""Jobs that run as CUDA graphs give the numbers of one process, and the bits of their eager runs."""

import json
from dataclasses import replace

import pytest
import torch

from megatron.api import Recipe
from megatron.tools.selfcheck.compare import FAMILIES, LLAMA, Case
from tests.gpu.harness import GPT, JOB, assert_same_curve
from tests.parallel.exact import BOTH_SPLITS, CP, TP, assert_match, run_scattered, scattered_positions
from tests.ranks import RankFailed

BATCH, SEQ = BOTH_SPLITS["batch"], BOTH_SPLITS["seq"]
RECOMPUTE = "--recompute-granularity full"


@pytest.mark.parametrize(
    ("layout", "micro_batches"),
    [
        (f"{TP} 2 {LLAMA} {SEQ} --window-size 3,0", 3),
        (f"{CP} 2 --zero-stage 1 --calculate-per-token-loss --eod-mask-loss", 5),
        (f"{TP} 2 --sequence-parallel {RECOMPUTE}", 2),
        (f"{TP} 2 --activation-sharding hidden --logits-chunk-size 100", 2),
        ("--zero-stage 1 --recompute-activations", 1),
        ("--optimizer sgd", 3),
        pytest.param(f"{TP} 2 {FAMILIES['DeepSeek-V3']} --optimizer muon --eod-mask-loss", 3, id="Muon"),
    ],
)
def test_replays_match_one_process(gpus, layout, micro_batches):
    flags = f"--num-layers 1 --seq-length 6 --micro-batch-size 2 {layout}"
    outcomes = gpus.assert_exact(Case(2, flags, steps=2, micro_batches=micro_batches))
    assert [outcome.graphs for outcome in outcomes] == ["replayed"] * 2


def test_a_replay_rotates_by_each_batchs_own_positions(gpus):
    case = Case(2, f"{LLAMA} {TP} 2 --num-layers 1")
    outcomes = gpus.on_mesh(run_scattered, case)
    assert outcomes[0].graphs == "replayed"
    with scattered_positions():
        assert_match(case, outcomes)


# Tokens, dropout's seeds and the weights change with every step, and in fp16 the loss scale too.
CHANGING = {
    "loss scale": f"{TP} 2 {SEQ} --sequence-parallel {RECOMPUTE} --fp16 --initial-loss-scale 64 --loss-scale-window 1",
    "FP8 weights": "--zero-stage 1 --fp8-format hybrid --bf16",
    "8-bit collectives": f"{CP} 2 {SEQ} --compress-activations int8 --compress-gradients int8 --recompute-activations",
    "plain kernels": f"{TP} 2 {BATCH} --compress-activations int8 --fused-kernels off --fp8-format e4m3 --bf16",
    "experts": "--num-experts 3 --moe-aux-loss-coeff 0.1",
    "capacity": f"""{TP} 2 {BATCH} --sequence-parallel --expert-tensor-parallel-size 1 --num-experts 3 --bf16
        --moe-expert-capacity-factor 0.7 --moe-router-force-load-balancing --fp8-format e4m3""",
    **{name: f"{TP} 2 {SEQ} --num-layers 2 --bf16 {flags}" for name, flags in FAMILIES.items()},
}


@pytest.mark.parametrize("name", CHANGING)
def test_replays_give_the_eager_bits(gpus, name):
    gpus.assert_graphs_match_eager(2, f"{GPT} --num-layers 1 --eval-iters 0 --hidden-dropout 0.2 {CHANGING[name]}")


def test_the_batch_may_grow(gpus):
    job = JOB.replace("--train-iters 3", "--train-samples 60")
    flags = f"{job} --zero-stage 1 --global-batch-size 20 --rampup-batch-size 4 8 24 --num-layers 1 --eval-iters 0"
    replayed, _ = gpus.assert_graphs_match_eager(2, flags)
    assert len({row["global_batch_size"] for row in replayed.rows if "loss" in row}) == 3


def test_a_run_with_auto_a_trace_evaluation_and_a_resume_gives_the_eager_curve(gpus, tmp_path):
    job = f"{JOB} {TP} 2 --num-layers 1 --global-batch-size 4 --train-iters 8 --eval-interval 3"
    saved = f"{job} --input-split-dim auto --save {tmp_path}/save --load {tmp_path}/save --save-interval 6"
    first = gpus.train(2, f"{saved} --exit-interval 6 --overlap-trace {tmp_path}/trace.json")
    second = gpus.train(2, saved)
    assert first.replayed and second.replayed and first.output.count("CUDA graphs:") == 1
    assert "unsplit, paired" in first.output and "x 2, paired" not in first.output  # sliced ends would take more memory

    eager = gpus.train(2, f"{job} {first.chosen_split} --cuda-graphs off")
    assert_same_curve(replace(second, rows=first.rows + second.rows), eager, 0)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "layers.0 backward" for event in events) >= 5 * 2


def poisoned(losses, normalisers, labels):
    return losses * torch.nan


def test_the_hunt_for_a_nan_runs_eagerly(gpus):
    with pytest.raises(RankFailed, match="The first layer with a non-finite value is head"):
        gpus.train(1, f"{JOB} --num-layers 1 --cuda-graphs on", Recipe(loss=poisoned))
