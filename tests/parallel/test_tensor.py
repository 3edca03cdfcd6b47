"""Tensor and data parallelism, slices and every model option, against one process."""

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, LLAMA, Case
from tests.parallel.exact import BOTH_SPLITS, SPLITS, TP, crossed, heads

MESHES = [(tp, dp) for dp in (1, 2) for tp in (1, 2, 3, 4)]
FUSED_OR_NOT = {"fused": "", "unfused": "--no-fused-qkv"}


@pytest.mark.parametrize(
    ("tp", "dp", "split", "qkv"),
    list(crossed(MESHES, SPLITS, FUSED_OR_NOT)),
)
def test_loss_gradients_and_five_steps(pool, tp, dp, split, qkv):
    # The two model shapes alternate, so that each meets every value of every other parameter.
    shape = f"{LLAMA} {heads(4, 2)}" if (tp + dp + (qkv == "fused")) % 2 else ""
    flags = f"{TP} {tp} {SPLITS[split]} {FUSED_OR_NOT[qkv]} {shape}"
    pool.assert_exact(Case(tp * dp, flags, steps=5, micro_batches=2 if tp * dp <= 4 else 1))


UNEVEN = [(6, 3, 2), (7, 1, 2), (6, 2, 4), (3, 3, 2), (5, 5, 2), (4, 4, 4)]


@pytest.mark.parametrize(("query", "kv", "tp", "split", "qkv"), list(crossed(UNEVEN, BOTH_SPLITS, FUSED_OR_NOT)))
def test_heads_that_do_not_divide(pool, query, kv, tp, split, qkv):
    flags = f"{TP} {tp} {heads(query, kv)} {BOTH_SPLITS[split]} {FUSED_OR_NOT[qkv]} {LLAMA} --add-qkv-bias"
    pool.assert_exact(Case(tp, f"{flags} --qk-layernorm", steps=5, micro_batches=1))


ROPE = "--position-embedding-type rope"
OPTIONS = [
    "--no-bias-gelu-fusion",
    "--disable-bias-linear",
    "--disable-bias-linear --openai-gelu --add-qkv-bias",
    "--squared-relu --position-embedding-type none",
    "--swiglu --untie-embeddings-and-output-weights --decoupled-lr 0.02",
    "--apply-layernorm-1p --qk-layernorm --norm-epsilon 1e-2",
    "--apply-layernorm-1p --qk-layernorm --normalization RMSNorm",
    "--apply-residual-connection-post-layernorm --fp32-residual-connection",
    "--clip-qkv 0.7",
    "--clip-qkv 0.7 --no-fused-qkv --qk-layernorm",
    f"{ROPE} --rotary-percent 0.5 --rotary-base 50",
    f"{ROPE} --rotary-interleaved --rotary-seq-len-interpolation-factor 3",
    f"{ROPE} --use-rope-scaling --rotary-base 200000 --rope-scaling-factor 32",
    "--window-size 3,0",
    DOCUMENTS,
    f"{DOCUMENTS} {ROPE} --window-size 4,0 --calculate-per-token-loss",
    "--optimizer sgd --sgd-momentum 0.8",
    "--optimizer sgd --clip-grad 0",
    "--adam-beta1 0.8 --adam-beta2 0.9 --adam-eps 1e-5 --clip-grad 0.1",
    "--skip-grad-norm 1e-3",
    "--weight-split-count 5",
    "--ffn-hidden-size 70",  # wider than the vocabulary, so the last product goes in chunks
    "--ffn-hidden-size 70 --hidden-size 22 --sequence-parallel --recompute-granularity selective",
    "--logits-chunk-size 100",
]


@pytest.mark.parametrize(("option", "split"), list(crossed(OPTIONS, ["batch2", "seq3"])))
def test_model_and_optimizer_options(pool, option, split):
    pool.assert_exact(Case(2, f"{TP} 2 {SPLITS[split]} {option}", steps=2, micro_batches=1 + ("per-token" in option)))


@pytest.mark.parametrize("average", ["", "--calculate-per-token-loss"])
def test_masked_losses_are_averaged_over_data_parallel_ranks_by_the_rule_asked_for(pool, average):
    pool.assert_exact(Case(3, f"{DOCUMENTS} {SPLITS['seq2']} {average}", steps=2))


@pytest.mark.parametrize(
    "flags",
    [
        "--micro-batch-size 2 --input-split-dim batch --input-split-count 3",
        "--micro-batch-size 1",
        "--seq-length 2 --input-split-dim seq --input-split-count 3",
        f"--seq-length 1 --micro-batch-size 1 {DOCUMENTS} --input-split-dim seq",
    ],
)
def test_fewer_rows_or_positions_than_slices(pool, flags):
    pool.assert_exact(Case(2, f"{TP} 2 {flags}", steps=1, micro_batches=4))
