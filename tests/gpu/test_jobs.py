"""Small training jobs, with the fused kernels and as graphs, give the curves of PyTorch's kernels on CPUs.

test_programs.py does the same for pipelines, ZeRO 2 and 3, and pairs of micro-batches.
"""

import pytest

from tests.gpu.harness import JOB
from tests.parallel.exact import BOTH_SPLITS, CP, EP, ETP, TP
from tests.simulated_gpu.device import ORDERS

BATCH, SEQ = BOTH_SPLITS["batch"], BOTH_SPLITS["seq"]
EXPERTS = f"--num-experts 4 --moe-router-topk 2 {EP} 2"
# How far losses and gradient norms may be from the CPU's, whose kernels round at other places.
FP32, FP16, BF16, EIGHT_BITS = 2e-5, 2e-3, 1e-2, 3e-2
JOBS = {
    "tp": (2, FP32, f"{TP} 2 {BATCH}"),
    "tp-auto": (2, FP32, f"{TP} 2"),
    "tp-sharded": (2, FP32, f"{TP} 2 {SEQ} --sequence-parallel"),
    "tp-recompute": (2, FP32, f"{TP} 2 {SEQ} --recompute-granularity full"),
    "tp-bf16": (2, BF16, f"{TP} 2 {SEQ} --bf16"),
    "tp-fp16": (2, FP16, f"{TP} 2 {BATCH} --fp16 --initial-loss-scale 64"),
    "tp-fp8": (2, EIGHT_BITS, f"{TP} 2 {BATCH} --bf16 --fp8-format hybrid"),
    "tp-int8": (2, EIGHT_BITS, f"{TP} 2 {BATCH} --bf16 --compress-activations int8"),
    "tp-muon": (2, FP32, f"{TP} 2 {BATCH} --optimizer muon --muon-fp32-matmul-prec highest"),
    "tp-masks": (2, BF16, f"{TP} 2 {SEQ} --reset-attention-mask --reset-position-ids --bf16"),
    "tp-window": (2, FP32, f"{TP} 2 {SEQ} --window-size 5,0"),
    "tp-mtp": (2, FP32, f"{TP} 2 {SEQ} --mtp-num-layers 1"),
    "ulysses": (2, FP32, f"{CP} 2 {SEQ}"),
    "dp": (2, FP32, ""),
    "zero1": (2, FP32, "--use-distributed-optimizer"),
    "zero1-bf16": (2, BF16, "--use-distributed-optimizer --bf16"),
    # Every token takes every expert, or else another rounding could change its route.
    "experts-bf16": (2, BF16, f"{EXPERTS} {SEQ} --bf16 --moe-router-topk 4"),
    "experts-folded": (2, FP32, f"{EXPERTS} {TP} 2 --sequence-parallel {ETP} 1 {BATCH}"),
    "tp-dp": (4, FP32, f"{TP} 2 {SEQ} --use-distributed-optimizer"),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_the_curve_of_cpus(gpus, name):
    (world, tolerance, flags), index = JOBS[name], list(JOBS).index(name)
    run = gpus.assert_matches_cpus(world, f"{JOB} {flags}", tolerance, order=ORDERS[index % len(ORDERS)], seed=index)
    assert "Fused kernels: Triton's agree" in run.output and "warning:" not in run.output
    assert run.replayed
