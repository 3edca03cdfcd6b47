"""The optimizer's state in pinned memory, with real streams, the fused kernels and CUDA graphs."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from domino.host import Host
from domino.link import Link
from megatron.optim.offload import HostSpan, Offload
from megatron.tools.selfcheck.compare import RATES, Case, build_engine, copies, random_batches
from tests.gpu.harness import JOB, assert_same_curve, visible_gpus
from tests.parallel.exact import EP, PP, SPLITS

OFFLOAD = "--optimizer-cpu-offload"
HALF = f"{OFFLOAD} --optimizer-offload-fraction 0.5"
NARROW = "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"


def state_after_steps(case, mesh):
    engine = build_engine(case, mesh)
    for iteration in range(1, 4):
        engine.step(random_batches(case.config, 1, iteration, device=mesh.device), iteration, RATES)
        if iteration == 2:
            engine.weights_changed()  # which reads the master weights
    state = {kind: [each.tensor for each in copies(shards)] for kind, shards in engine.state().items()}
    return state, [bucket.weights.cpu() for bucket in engine.store.buckets]


@pytest.mark.parametrize("flags", [NARROW, "--optimizer muon", "--optimizer sgd --no-pin-cpu-params"])
def test_the_state_keeps_its_bits_in_any_order_of_the_streams(gpus, flags):
    def state(offload, order):
        case = Case(1, f"--num-layers 1 --cuda-graphs off {flags} {offload}", precision="--bf16")
        return gpus.on_mesh(state_after_steps, case, order=order)

    expected = state("", "random")
    for order in ("side-first", "side-last", "random"):
        torch.testing.assert_close(state(OFFLOAD, order), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "offload", "order"),
    [
        (f"--zero-stage 3 --pair-micro-batches on --bf16 {NARROW}", OFFLOAD, "side-last"),
        (f"{EP} 2 --num-experts 4 --zero-stage 1 --bf16 --optimizer muon", HALF, "side-first"),
        (f"{PP} 2 --lora-rank 4 --fp16", OFFLOAD, "random"),
    ],
    ids=["ZeRO 3 and pairs", "experts and Muon", "a pipeline and LoRA"],
)
def test_graphs_give_the_curve_without_offload(gpus, flags, offload, order):
    job = f"{JOB} {SPLITS['none']} --log-params-norm --initial-loss-scale 1024 {flags}"
    found, expected = gpus.train(2, f"{job} {offload}", order=order), gpus.train(2, job)
    assert found.replayed and "warning" not in found.output, found.output
    assert_same_curve(found, expected, 0)
    norms = ([row["params_norm"] for row in run.rows if "params_norm" in row] for run in (found, expected))
    assert next(norms) == pytest.approx(next(norms), rel=1e-6)


@pytest.mark.parametrize("stage", [0, 1])
def test_graphs_give_the_curve_of_whole_masters_with_remainders(gpus, stage):
    job = f"{JOB} {SPLITS['none']} --log-params-norm --bf16 --zero-stage {stage}"
    found, expected = gpus.train(2, f"{job} --use-precision-aware-optimizer"), gpus.train(2, job)
    assert found.replayed and "warning" not in found.output, found.output
    assert_same_curve(found, expected, 0)
    norms = ([row["params_norm"] for row in run.rows if "params_norm" in row] for run in (found, expected))
    assert next(norms) == pytest.approx(next(norms), rel=1e-6)


def count_in_one_batch():
    """Each fetch reads what the copy just before it writes."""
    device = torch.device("cuda", 0)
    host, seen = Host(Link(), device), []
    offload, home = Offload(host, device, 64, [torch.float32] * 2), host.buffer(128, torch.float32)
    span = HostSpan(home[:64], torch.zeros(64, device=device), (home[64:],), None)
    for turn in range(24):
        for _, (staged,) in offload.on_device([(None, [span])]):
            staged.moments[0].add_(1)
        if turn % 2:
            seen.append(offload.joining([span])()[0])
    return torch.stack(seen).tolist()


@pytest.mark.parametrize("order", ["side-first", "side-last", "random"])
def test_a_fetch_waits_for_the_state_to_get_home(gpus, order):
    assert gpus.run(1, count_in_one_batch, order=order) == [list(range(2, 25, 2))]


def pin_within_a_limit():
    host = Host(Link(), torch.device("cuda", 0))
    with mock.patch.dict(os.environ, SIMGPU_PINNED_BYTES="5000"):
        return [host.buffer(1200, torch.float32).is_pinned() for _ in range(2)]


def test_a_buffer_pins_its_exact_size_and_gives_it_back(gpus):
    assert gpus.run(1, pin_within_a_limit) == [[True, True]]


def test_a_limit_on_pinned_memory_ends_all_ranks_with_one_message():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "-m", "megatron"]
    command += f"{JOB} {OFFLOAD} --fused-kernels off".split()
    with visible_gpus(2), mock.patch.dict(os.environ, SIMGPU_PINNED_BYTES="300000"):
        done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode and done.stderr.count("error: Cannot pin the memory that this job offloads to") == 1
