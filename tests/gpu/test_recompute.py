"""Recomputed modules and kept attention, as CUDA graphs with the fused kernels."""

import pytest

from megatron.tools.selfcheck.compare import DELTA_NET
from tests.gpu.harness import JOB, assert_same_curve
from tests.gpu.test_programs import DROPOUT, EXPERTS, INTERLEAVED, PAIRED, SEQ, SHORT
from tests.parallel.exact import CP, EP, PP, TP
from tests.parallel.test_recompute import KEPT, MODULES, SHARED

LATENT = """--multi-latent-attention --num-query-groups 4 --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 8
    --qk-pos-emb-head-dim 8 --v-head-dim 8 --qk-layernorm"""
# The order of the streams, the job, and what it recomputes.
JOBS = {
    "DeepSeek": (
        "side-last",
        f"{LATENT} {EXPERTS} {SHARED} --moe-layer-freq [0,1] {EP} 2 --zero-stage 3 {SEQ} {PAIRED}",
        f"{MODULES} mlp moe mla_up_proj layernorm",
    ),
    "FP8 in a pipeline": (
        "random",
        f"{INTERLEAVED} {DROPOUT} --bf16 --fp8-format hybrid",
        f"{MODULES} mlp core_attn",
    ),
    "FP8 weights for each pass": (
        "links-last",
        f"{EXPERTS} {EP} 2 {SEQ} {PAIRED} --zero-stage 1 --bf16 --fp8-format hybrid",
        "--fp8-param-gather --ep-overlap-early-attn-memory-release",
    ),
    "sharded activations": (
        "side-first",
        f"{TP} 2 --sequence-parallel {SEQ} {DELTA_NET} --linear-num-key-heads 2 --linear-num-value-heads 2 "
        "--layer-mixers G*",
        f"{MODULES} mlp gdn layernorm",
    ),
    "kept attention": ("side-first", f"{CP} 2 {SEQ} {PAIRED} {DROPOUT}", KEPT),
    "kept attention in a pipeline": ("side-last", f"{PP} 2 --bf16", KEPT),
}


@pytest.mark.parametrize("name", JOBS)
def test_graphs_give_the_curve_of_the_run_that_stores_everything(gpus, name):
    order, flags, recompute = JOBS[name]
    recomputed = gpus.train(2, f"{JOB} {SHORT} {flags} {recompute}", order=order)
    assert recomputed.replayed, recomputed.output
    assert_same_curve(recomputed, gpus.train(2, f"{JOB} {SHORT} {flags} --cuda-graphs off"), 2e-5)
