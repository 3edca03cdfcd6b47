"""Pipelines, ZeRO 2 and 3, experts on several ranks, and pairs, as CUDA graphs with the fused kernels."""

import pytest

from tests.gpu.harness import JOB, assert_same_curve
from tests.parallel.exact import CP, EP, ETP, PP, TP

SEQ, WHOLE = "--input-split-dim seq", "--input-split-dim none"
PAIRED, ZERO_BUBBLE = "--pair-micro-batches on", "--pipeline-schedule zero-bubble"
INTERLEAVED = f"{PP} 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-aux-loss-coeff 0.01"
FULL = "--recompute-granularity full"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
MORE = "--global-batch-size 16"  # four micro-batches on each of two data-parallel ranks
SHORT = "--train-iters 2"

EXACT = {
    "pipeline": (2, f"{PP} 2"),
    "interleaved": (2, f"{INTERLEAVED} --global-batch-size 10"),
    "zero-bubble": (2, f"{PP} 2 --num-layers 4 {ZERO_BUBBLE}"),
    "ZeRO 2": (2, "--zero-stage 2"),
    "ZeRO 3": (2, f"--zero-stage 3 {FULL}"),
    "experts": (2, f"{EXPERTS} {EP} 2 {SEQ}"),
    "TP x PP": (4, f"{TP} 2 {PP} 2 {SEQ} --sequence-parallel"),
    "PP x ZeRO 1": (4, f"{INTERLEAVED} --zero-stage 1"),
    "pairs": (2, f"{TP} 2 {SEQ} {PAIRED}"),
    "pairs, Ulysses, ZeRO 3": (2, f"{CP} 2 --zero-stage 3 {WHOLE} {PAIRED}"),
    "pairs, experts": (2, f"{EXPERTS} {TP} 2 --sequence-parallel {EP} 2 {ETP} 1 {WHOLE} {PAIRED} --mtp-num-layers 1"),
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
    "pairs, zero-bubble": (4, f"{TP} 2 {PP} 2 --num-layers 4 {WHOLE} {PAIRED} {ZERO_BUBBLE} {DROPOUT} --bf16"),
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
