"""Routers, expert parallelism and the sharding of attention weights, against one process."""

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, LLAMA, Case
from tests.parallel.exact import BOTH_SPLITS, CP, EP, PP, SPLITS, TP

MOE = "--num-experts 4 --moe-aux-loss-coeff 0.1"
SIGMOID = "--moe-router-score-function sigmoid"
BIASED = f"{SIGMOID} --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05"
ROUTERS = [
    "",
    f"{LLAMA} --moe-z-loss-coeff 0.05 --moe-ffn-hidden-size 10 --moe-router-dtype fp64",
    "--moe-router-pre-softmax --moe-router-topk 1 --moe-router-topk-scaling-factor 2.5",
    f"{SIGMOID} --moe-router-topk 3 --moe-router-load-balancing-type seq_aux_loss",
    f"{SIGMOID} --moe-router-topk 1 --moe-layer-freq 2",
    f"{LLAMA} {BIASED} --moe-shared-expert-intermediate-size 9",
    f"{LLAMA} --moe-expert-capacity-factor 0.7",
    f"{DOCUMENTS} --calculate-per-token-loss --moe-z-loss-coeff 0.05 --moe-shared-expert-intermediate-size 9",
]
EVERYTHING = f"{BIASED} --moe-z-loss-coeff 0.05 --moe-shared-expert-intermediate-size 9"
DROPPING = "--moe-expert-capacity-factor 0.7 --moe-router-load-balancing-type seq_aux_loss"
LAYOUTS = [
    (3, f"{EP} 3"),
    (4, f"{EP} 2 {EVERYTHING} --zero-stage 1"),
    (4, f"{EP} 2 {TP} 2 {EVERYTHING}"),
    (4, f"{EP} 2 {TP} 2 {DROPPING} --sequence-parallel"),
    (2, f"{TP} 2 {EVERYTHING} --activation-sharding hidden"),
    (4, f"{EP} 2 {CP} 2 {DROPPING}"),
    (4, f"{EP} 2 {PP} 2 {EVERYTHING}"),
    (2, f"{EP} 2 {EVERYTHING} --recompute-granularity full --recompute-method uniform --recompute-num-layers 2"),
    (2, f"{EP} 2 --num-experts 16 --micro-batch-size 2 --seq-length 2"),  # most experts get no token
]


@pytest.mark.parametrize(("ep", "split"), [(1, "seq3"), (2, "batch2"), (2, "seq2")])
@pytest.mark.parametrize("router", ROUTERS)
def test_routers(pool, router, ep, split):
    pool.assert_exact(Case(ep, f"{MOE} {EP} {ep} {router} {SPLITS[split]}", steps=2))


@pytest.mark.parametrize("split", BOTH_SPLITS)
@pytest.mark.parametrize(("world", "flags"), LAYOUTS)
def test_experts_with_other_axes(pool, world, flags, split):
    pool.assert_exact(Case(world, f"{MOE} {flags} {BOTH_SPLITS[split]}", steps=2))
