"""Routers, expert parallelism and the sharding of attention weights, against one process."""

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, LLAMA, Case, build_engine, random_batches
from tests.parallel.exact import BOTH_SPLITS, CP, EP, ETP, PP, SPLITS, TP, crossed

MOE = "--num-experts 4 --moe-aux-loss-coeff 0.1"
SIGMOID = "--moe-router-score-function sigmoid"
BIASED = f"{SIGMOID} --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05"
GROUPS = "--num-experts 9 --moe-router-num-groups 3 --moe-router-group-topk 2"
GATED = "--moe-router-bias --moe-shared-expert-intermediate-size 9 --moe-shared-expert-gate"
ROUTERS = [
    "",
    f"{LLAMA} --moe-z-loss-coeff 0.05 --moe-ffn-hidden-size 10 --moe-router-dtype fp64",
    "--moe-router-pre-softmax --moe-router-topk 1 --moe-router-topk-scaling-factor 2.5",
    f"{SIGMOID} --moe-router-topk 3 --moe-router-load-balancing-type seq_aux_loss",
    f"{SIGMOID} --moe-router-topk 1 --moe-layer-freq 2",
    f"{LLAMA} {BIASED} --moe-shared-expert-intermediate-size 9",
    f"{LLAMA} --moe-expert-capacity-factor 0.7",
    f"{DOCUMENTS} --calculate-per-token-loss --moe-z-loss-coeff 0.05 --moe-shared-expert-intermediate-size 9",
    f"{GROUPS} {BIASED} --moe-router-group-score-topk 2",
    f"{GROUPS} --moe-router-topk 4 {GATED}",
    f"{GROUPS} --moe-router-topk 4 --moe-router-pre-softmax",
    f"{LLAMA} {DOCUMENTS} {BIASED} --moe-expert-capacity-factor 0.5 --moe-router-load-balancing-type seq_aux_loss",
]
EVERYTHING = f"{BIASED} --moe-z-loss-coeff 0.05 --moe-shared-expert-intermediate-size 9"
DROPPING = "--moe-expert-capacity-factor 0.7 --moe-router-load-balancing-type seq_aux_loss"
LAYOUTS = [
    (3, f"{EP} 3"),
    (4, f"{EP} 2 {EVERYTHING} --zero-stage 1"),
    (4, f"{EP} 2 {TP} 2 {EVERYTHING}"),
    (4, f"{EP} 2 {TP} 2 {DROPPING} --sequence-parallel"),
    (2, f"{TP} 2 {EVERYTHING} --activation-sharding hidden"),
    (2, f"{TP} 2 {GROUPS} {GATED} --sequence-parallel"),
    (4, f"{EP} 2 {CP} 2 {DROPPING}"),
    (4, f"{EP} 2 {PP} 2 {EVERYTHING}"),
    (2, f"{EP} 2 {EVERYTHING} --recompute-granularity full --recompute-method uniform --recompute-num-layers 2"),
    (2, f"{EP} 2 --num-experts 16 --micro-batch-size 2 --seq-length 2"),  # most experts get no token
]
SP, UNEVEN = "--sequence-parallel", "--num-experts 9 --moe-router-topk 3"
FOLDED = [
    (4, f"{TP} 2 {SP} {EP} 4 {ETP} 1 {UNEVEN} {EVERYTHING} {LLAMA}"),
    (4, f"{TP} 2 {SP} {EP} 2 {ETP} 1 {DROPPING} --zero-stage 1 --recompute-activations"),
    (4, f"{TP} 2 {CP} 2 {EP} 4 {ETP} 1 {UNEVEN} {GATED} {DROPPING} --zero-stage 2"),
    (4, f"{TP} 2 {EP} 2 {ETP} 1 --activation-sharding hidden {EVERYTHING} --zero-stage 3"),
    (4, f"{CP} 2 {EP} 4 {UNEVEN} --zero-stage 3"),
    (4, f"{EP} 2 {ETP} 2 {UNEVEN} {EVERYTHING} --zero-stage 1"),
    (2, f"{TP} 2 {SP} {ETP} 1 {EVERYTHING} --apply-residual-connection-post-layernorm --zero-stage 1"),
    (4, f"{TP} 4 {SP} {EP} 4 {ETP} 1 --seq-length 2 --micro-batch-size 2"),  # some ranks have no token
]
FOLDED_ON_MORE = [
    *((8, f"{TP} 2 {CP} 2 {SP} {EP} 4 {ETP} 1 {UNEVEN} {DROPPING} --zero-stage {stage}") for stage in range(4)),
    (8, f"{TP} 2 {SP} {EP} 8 {ETP} 1 {UNEVEN} {EVERYTHING} --zero-stage 3 --attention-weight-sharding ep"),
    (8, f"{TP} 4 {SP} {EP} 2 {ETP} 2 {UNEVEN} {GATED} --zero-stage 3 --fsdp-size 1 --attention-weight-sharding both"),
    (8, f"{TP} 2 {PP} 2 {SP} {EP} 4 {ETP} 1 {UNEVEN} {LLAMA} --recompute-granularity full --mtp-num-layers 1"),
    (8, f"{TP} 2 {SP} {EP} 2 {ETP} 1 {EVERYTHING} --optimizer muon --zero-stage 1 --fsdp-size 2"),
    (6, f"{TP} 2 {SP} {EP} 3 {ETP} 1 --norm-placement both --zero-stage 3 --attention-weight-sharding fsdp"),
]


@pytest.mark.parametrize(("router", "ep", "split"), list(crossed(ROUTERS, [(2, "batch2"), (2, "seq2"), (1, "seq3")])))
def test_routers(pool, router, ep, split):
    pool.assert_exact(Case(ep, f"{MOE} {EP} {ep} {router} {SPLITS[split]}", steps=2))


@pytest.mark.parametrize(("world", "flags", "split"), list(crossed(LAYOUTS, BOTH_SPLITS)))
def test_experts_with_other_axes(pool, world, flags, split):
    pool.assert_exact(Case(world, f"{MOE} {flags} {BOTH_SPLITS[split]}", steps=1))


@pytest.mark.parametrize(("world", "flags", "split"), list(crossed(FOLDED, BOTH_SPLITS)))
def test_experts_over_tensor_and_context_ranks(pool, world, flags, split):
    pool.assert_exact(Case(world, f"{MOE} {flags} {BOTH_SPLITS[split]}", steps=2))


@pytest.mark.slow
@pytest.mark.parametrize("split", BOTH_SPLITS)
@pytest.mark.parametrize(("world", "flags"), FOLDED_ON_MORE)
def test_the_same_on_more_ranks(pool, world, flags, split):
    test_experts_over_tensor_and_context_ranks(pool, world, flags, split)


def attention_in_use(case, mesh):
    """How many attention elements this rank holds, and each gather of a forward pass."""
    engine, launches = build_engine(case, mesh), []
    held = sum(shard.tensor.numel() for shard in engine.state()["weight"] if ".attention." in shard.name)
    mesh.link.observers.append(lambda event, launch: event == "launch" and launches.append(launch))
    engine.evaluate(random_batches(case.config, 1))
    return held, [(each.ranks, each.bytes) for each in launches if each.kind == "all_gather"]


@pytest.mark.parametrize(
    ("choice", "groups"),
    [
        ("--attention-weight-sharding ep", [(0, 1), (2, 3)]),
        ("--attention-weight-sharding fsdp", [(0, 2), (1, 3)]),
        ("--attention-weight-sharding both", [(0, 1, 2, 3)]),
        ("--attention-weight-sharding none", [(0,), (1,), (2,), (3,)]),
        ("", [(0, 1), (2, 3)]),
    ],
)
def test_attention_weight_sharding_on_fsdp_2_by_ep_2(pool, choice, groups):
    case = Case(4, f"{MOE} {LLAMA} {EP} 2 --zero-stage 3 --hidden-size 32 {choice}", steps=1, micro_batches=1)
    pool.assert_exact(case)
    layer = 4 * 32 * 32  # elements of q, k, v and out
    for rank, (held, gathers) in enumerate(pool.run(attention_in_use, case)):
        (group,) = [ranks for ranks in groups if rank in ranks]
        assert held == 2 * layer // len(group)
        if len(group) == 4:  # they travel with the layer's norms and router, which are cut the same way
            assert sum(ranks == group and size > 8 * layer for ranks, size in gathers) == 2
        else:
            assert [ranks for ranks, size in gathers if size == 8 * layer] == ([group] * 2 if len(group) > 1 else [])
