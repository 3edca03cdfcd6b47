"""Stored activations on the host, as CUDA graphs with the fused kernels."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks import launches
from megatron.config import parse
from megatron.config.layout import Layout
from megatron.planner.memory import memory
from megatron.planner.rank import RankPlan
from megatron.tools.selfcheck.compare import LLAMA, Case
from tests.checkpoint.runs import assert_same, tensors
from tests.gpu.harness import JOB, assert_same_curve
from tests.gpu.test_programs import DROPOUT, EXPERTS, FULL, INTERLEAVED, PAIRED, SEQ, WHOLE, postponing
from tests.parallel.exact import EP, PP, TP
from tests.parallel.test_recompute import MODULES

DEEP = f"{JOB} --num-layers 4 --train-iters 2"
LAYERS = "--min-offloaded-tensor-size 0 --cpu-offloading-num-layers 4"
NAMED = "--min-offloaded-tensor-size 0 --fine-grained-activation-offloading --offload-modules"
ZERO_BUBBLE = f"{LLAMA} {PP} 2 --num-layers 4 --micro-batch-size 1"
JOBS = {
    "pipeline": (2, f"{INTERLEAVED} {DROPOUT} --bf16 --fp8-format hybrid", LAYERS),
    "pairs": (2, f"{TP} 2 --sequence-parallel {SEQ} {PAIRED}", LAYERS),
    "experts": (2, f"{EXPERTS} {EP} 2 {WHOLE} --zero-stage 3", f"{NAMED} core_attn expert_fc1 moe_act"),
    "recompute": (2, f"{PP} 2 {FULL} {PAIRED}", "--min-offloaded-tensor-size 0 --checkpoint-in-cpu"),
}


@pytest.mark.parametrize("name", JOBS)
def test_graphs_give_the_bits_of_the_run_without_offload(gpus, name):
    world, flags, offload = JOBS[name]
    moved = gpus.train(world, f"{DEEP} {flags} {offload}")
    assert moved.replayed, moved.output
    assert_same_curve(moved, gpus.train(world, f"{DEEP} {flags} --cuda-graphs off"), 0)


def test_both_offloads_beside_recompute_and_pairs_save_the_same_checkpoint(gpus, tmp_path):
    job = f"""{DEEP} --num-layers 2 {EXPERTS} {EP} 2 --zero-stage 3 {WHOLE} {PAIRED} {MODULES} moe layernorm --bf16
        --optimizer muon --exp-avg-dtype bf16 --hidden-dropout 0.1 --save-interval 1"""
    offloads = f"{LAYERS} --optimizer-cpu-offload --async-save"
    moved = gpus.train(2, f"{job} {offloads} --save {tmp_path}/moved", order="side-last")
    assert moved.replayed, moved.output
    assert_same_curve(moved, gpus.train(2, f"{job} --cuda-graphs off --save {tmp_path}/plain"), 0)
    assert_same(tensors(tmp_path / "moved"), tensors(tmp_path / "plain"))


@pytest.mark.parametrize(("order", "graphs"), [(o, g) for o in ("side-first", "side-last") for g in ("on", "off")])
def test_no_order_of_the_streams_changes_a_bit_under_zero_bubble(gpus, order, graphs, without_offload):
    case = Case(2, f"{ZERO_BUBBLE} {LAYERS} --cuda-graphs {graphs}", precision="")
    moved = gpus.on_mesh(postponing, case, 1, order=order)
    assert [rank[0] for rank in moved] == [graphs == "on"] * 2
    torch.testing.assert_close([rank[1:] for rank in moved], without_offload, rtol=0, atol=0)


@pytest.fixture(scope="module")
def without_offload(gpus):
    return [rank[1:] for rank in gpus.on_mesh(postponing, Case(2, f"{ZERO_BUBBLE} --cuda-graphs off", precision=""), 0)]


def test_at_full_width_the_peak_falls_as_the_plan_says():
    (world, flags), shorter = launches.JOBS["domino_gpt3_13b"], "--num-layers 12"
    environment = os.environ | {"SIMGPU": "shapes", "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "0"}
    words = f"--jobs domino_gpt3_13b --modes graphs {shorter} --cpu-offloading-num-layers 12".split()
    printed = subprocess.check_output(
        [sys.executable, launches.__file__, *words], env=environment, text=True, timeout=900
    )
    row = dict(zip(launches.HEADER, (cell.strip() for cell in printed.splitlines()[-1].strip("| ").split("|"))))
    assert row["run as"] == "graphs" and float(row["peak GiB"]) == pytest.approx(float(row["plan"]), rel=0.05)
    without = parse(f"{launches.COMMON} {flags} {shorter}".split(), world)
    assert float(row["peak GiB"]) * 2**30 < 0.7 * memory(RankPlan.all_of(without, Layout.of(without, world))[0]).peak
