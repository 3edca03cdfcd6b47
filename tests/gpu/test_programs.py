"""Pipelines, ZeRO 2 and 3, experts on several ranks, and pairs, as CUDA graphs with the fused kernels."""

import pytest
import torch

from megatron.tools.selfcheck.compare import LLAMA, RATES, Case, build_engine, copies, random_batches
from tests.gpu.harness import JOB, assert_same_curve
from tests.parallel.exact import CP, EP, ETP, PP, TP
from tests.simulated_gpu import device

SEQ, WHOLE = "--input-split-dim seq", "--input-split-dim none"
PAIRED = "--pair-micro-batches on"
INTERLEAVED = f"{PP} 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-aux-loss-coeff 0.01"
FULL = "--recompute-granularity full"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
MORE = "--global-batch-size 16"  # four micro-batches on each of two data-parallel ranks
SHORT = "--train-iters 2"

EXACT = {
    "pipeline": (2, f"{PP} 2"),
    "interleaved": (2, f"{INTERLEAVED} --global-batch-size 10"),
    "ZeRO 2": (2, "--zero-stage 2"),
    "ZeRO 3": (2, f"--zero-stage 3 {FULL}"),
    "experts": (2, f"{EXPERTS} {EP} 2 {SEQ}"),
    "TP x PP": (4, f"{TP} 2 {PP} 2 {SEQ} --sequence-parallel"),
    "PP x ZeRO 1": (4, f"{INTERLEAVED} --zero-stage 1"),
    "pairs": (2, f"{TP} 2 {SEQ} {PAIRED}"),
    "pairs, Ulysses, ZeRO 3": (2, f"{CP} 2 --zero-stage 3 {WHOLE} {PAIRED}"),
    "pairs, experts": (2, f"{EXPERTS} {TP} 2 --sequence-parallel {EP} 2 {ETP} 1 {WHOLE} {PAIRED} --mtp-num-layers 1"),
    "pairs, experts, recompute": (2, f"{EXPERTS} {EP} 2 {SEQ} {PAIRED} {FULL}"),
    "pairs, pipeline": (4, f"{TP} 2 {INTERLEAVED} {WHOLE} {PAIRED}"),
    "experts, pipeline, ZeRO 3": (4, f"{EXPERTS} {EP} 2 {PP} 2 --zero-stage 3 {WHOLE} {MORE}"),
}
ROUNDED = {
    "pipeline": (2, f"{PP} 2 {DROPOUT} {FULL} --bf16"),
    "interleaved, FP8": (2, f"{INTERLEAVED} {DROPOUT} --bf16 --fp8-format hybrid"),
    "ZeRO 3, FP8": (2, "--zero-stage 3 --bf16 --fp8-format hybrid"),
    "experts, 8 bits": (2, f"{EXPERTS} {EP} 2 {WHOLE} --bf16 --compress-activations int8 {PAIRED}"),
    "pairs": (2, f"{TP} 2 --sequence-parallel {SEQ} {PAIRED} {DROPOUT} {FULL} --bf16"),
    "pairs, FP8": (2, f"{TP} 2 {WHOLE} {PAIRED} --bf16 --fp8-format hybrid --recompute-activations"),
}


@pytest.mark.parametrize("name", EXACT)
def test_replays_give_the_eager_bits_and_the_cpus_curve(gpus, name):
    world, flags = EXACT[name]
    replayed, _ = gpus.assert_graphs_match_eager(world, flags := f"{JOB} {SHORT} {flags}")
    assert_same_curve(replayed, gpus.train_on_cpus(world, f"{flags} --fused-kernels off"), 2e-5)


@pytest.mark.parametrize("name", ROUNDED)
def test_replays_give_the_eager_bits_with_dropout_and_in_low_precision(gpus, name):
    world, flags = ROUNDED[name]
    gpus.assert_graphs_match_eager(world, f"{JOB} {SHORT} {flags}", order="links-last")


def postponing(case, mesh, units):
    """So small a model has no memory to spare, so the units are set here and not by the plan."""
    engine = build_engine(case, mesh)
    engine.builder.schedule = engine.builder.schedule._replace(postponed=(0, units))
    loss = engine.backward(random_batches(case.config, 4, 0, mesh.dp.rank, mesh.device), 0).item()
    return engine.graphs.replays, loss, [shard.tensor for shard in copies(engine.gradients())]


@pytest.mark.parametrize(
    ("world", "flags"), [(2, f"{DROPOUT} {FULL}"), (4, "--zero-stage 1"), (4, f"{TP} 2 {WHOLE} {PAIRED}")]
)
def test_zero_bubble_as_graphs_gives_the_eager_bits_of_1f1b(gpus, world, flags):
    job = f"{LLAMA} {PP} 2 --num-layers 3 --decoder-first-pipeline-num-layers 1 --micro-batch-size 1 {flags}"
    replayed = gpus.on_mesh(postponing, Case(world, job, precision=""), 2 if world == 2 else 1)
    eager = gpus.on_mesh(postponing, Case(world, f"{job} --cuda-graphs off", precision=""), 0)
    assert all(rank[0] for rank in replayed)
    torch.testing.assert_close([rank[1:] for rank in replayed], [rank[1:] for rank in eager], rtol=0, atol=0)


def kernels_and_collectives(case, mesh):
    engine, batches = build_engine(case, mesh), random_batches(case.config, 3, device=mesh.device)
    engine.step(batches, 0, RATES)
    with device.counting() as counts:
        engine.step(batches, 1, RATES)
    return counts["launches"]


def test_pairing_adds_no_launch(gpus):
    job = f"{LLAMA} {TP} 2 {WHOLE} --cuda-graphs off"
    paired, alone = (
        gpus.on_mesh(kernels_and_collectives, Case(2, f"{job} {more}", precision="")) for more in (PAIRED, "")
    )
    assert paired == alone and min(alone) > 100
