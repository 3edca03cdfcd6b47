"""Ulysses, sharded activations, ZeRO, 2D sharding and recompute, against one process."""

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, LLAMA, Case
from tests.parallel.exact import BOTH_SPLITS, CP, SPLITS, TP, crossed, heads

FULL = "--recompute-granularity full --recompute-method"
UNEVEN = [(20, None, 8), (7, 1, 2), (6, 3, 4), (2, None, 3)]
FEATURES = [
    (2, f"{CP} 2"),
    (2, f"{TP} 2 --sequence-parallel"),
    (3, f"{TP} 3 --sequence-parallel {LLAMA} --weight-split-count 2"),
    (2, f"{TP} 2 --activation-sharding hidden"),
    (3, f"{TP} 3 --activation-sharding hidden {LLAMA} --hidden-size 22"),
    (2, "--zero-stage 1"),
    (3, "--zero-stage 2 --optimizer sgd"),
    (3, "--zero-stage 3"),
    (4, f"--zero-stage 3 --fsdp-size 2 {LLAMA}"),
    (4, "--zero-stage 1 --fsdp-size 2"),
    (4, "--spmd-2d-sharding 2"),
    (4, f"--spmd-2d-sharding 2 --activation-sharding sequence {LLAMA}"),
    (2, f"{TP} 2 --recompute-granularity selective"),
    (2, f"{TP} 2 {FULL} uniform --recompute-num-layers 2 --num-layers 3"),
    (2, f"{TP} 2 {FULL} block --recompute-num-layers 1 --sequence-parallel"),
    (2, f"--zero-stage 3 {FULL} uniform --recompute-num-layers 1"),
    (4, f"{TP} 2 {CP} 2 {LLAMA} {heads(6, 3)} --qk-layernorm"),
    (4, f"{TP} 2 {CP} 2 --sequence-parallel {DOCUMENTS}"),
    (4, f"{TP} 2 --zero-stage 3 {LLAMA} {heads(6, 3)} --qk-layernorm"),
    (4, f"{CP} 2 --zero-stage 3"),
]


@pytest.mark.parametrize(("world", "flags", "split"), list(crossed(FEATURES, ["batch2", "seq3", "none"])))
def test_each_feature_with_each_split(pool, world, flags, split):
    pool.assert_exact(Case(world, f"{flags} {SPLITS[split]}", steps=1))


@pytest.mark.parametrize(("query", "kv", "ranks", "split"), list(crossed(UNEVEN, BOTH_SPLITS)))
def test_ulysses_with_uneven_heads(pool, query, kv, ranks, split):
    flags = f"{CP} {ranks} {heads(query, kv)} {LLAMA} {DOCUMENTS} {BOTH_SPLITS[split]}"
    pool.assert_exact(Case(ranks, flags, steps=1, micro_batches=1))


@pytest.mark.parametrize("flags", [f"{CP} 4", f"{TP} 4 --sequence-parallel", f"{TP} 2 {CP} 2 --sequence-parallel"])
def test_a_slice_shorter_than_its_group_leaves_ranks_without_tokens(pool, flags):
    pool.assert_exact(Case(4, f"{flags} --seq-length 5 --micro-batch-size 1 {SPLITS['seq2']}", steps=1))
