"""Today's forms of attention, positions and MLPs, on real ranks against one process."""

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, FAMILIES, LATENT, Case
from tests.parallel.exact import BOTH_SPLITS, CP, EP, PP, TP, crossed, heads

ROPE = "--position-embedding-type rope"
LONGROPE = """--position-embedding-type longrope --rotary-scaling-factor 4 --rotary-percent 0.5
    --longrope-short-factor 1.1 1.3 --longrope-long-factor 2 5"""
MODELS = {
    **FAMILIES,
    "gate": f"--attention-output-gate --softmax-type off-by-one --no-fused-qkv --clip-qkv 1 {heads(6, 2)}",
    "lists": f"{ROPE} --no-rope-freq [1,0] --window-size 2,0 --window-attn-skip-freq [0,1] {DOCUMENTS}",
    "granite": f"""{ROPE} --no-rope-freq 2 --residual-multiplier 0.3 --logits-multiplier 0.2 --embedding-multiplier 3
        --swiglu --activation-func-clamp-value 0.5""",
    "long": f"{LONGROPE} --original-max-position-embeddings 12",
    "long and short": f"{LONGROPE} --original-max-position-embeddings 4 {DOCUMENTS}",
    "short": f"{LONGROPE} --original-max-position-embeddings 13 --rope-attention-factor 1.5",
    "xIELU and scaled queries": "--xielu --query-scale-beta 0.3 --query-scale-interval 3",
    "a bias on a softmax": "--num-experts 4 --moe-router-enable-expert-bias",
    "one key head": f"{FAMILIES['OLMo 3']} {heads(3, 1)} --apply-layernorm-1p --clip-qkv 1",
    "bare latents": f"{LATENT} --q-lora-rank 0 --v-head-dim 14 --softmax-type learnable {heads(3)} {DOCUMENTS}",
    "latent rope": f"{LATENT} --qk-layernorm --rope-type rope --rotary-scaling-factor 4 --mscale-all-dim 1",
}
LAYOUTS = [
    (2, f"{TP} 2"),
    (2, f"{CP} 2 --zero-stage 3"),
    (2, f"{TP} 2 --sequence-parallel --recompute-activations --logits-chunk-size 100"),
    (4, f"{TP} 2 {CP} 2 --activation-sharding hidden"),
    (2, f"{PP} 2 --recompute-granularity full"),
]


@pytest.mark.parametrize(("model", "world", "layout", "split"), list(crossed(MODELS, LAYOUTS, BOTH_SPLITS)))
def test_each_matches_one_process(pool, model, world, layout, split):
    pool.assert_exact(Case(world, f"{MODELS[model]} {layout} {BOTH_SPLITS[split]}", steps=1, micro_batches=1))


UNTIED = "--untie-embeddings-and-output-weights"
PREDICTING = [
    (2, f"{TP} 2 --sequence-parallel {DOCUMENTS} --calculate-per-token-loss --logits-multiplier 0.5"),
    (2, f"{CP} 2 --zero-stage 3 --recompute-granularity full --seq-length 2"),  # the second depth has no token
    (4, f"{PP} 2 {UNTIED} --zero-stage 3 {DOCUMENTS} --window-size 3,0 --window-attn-skip-freq 2"),
    (2, f"{PP} 2 --num-layers 4 --num-virtual-stages-per-pipeline-rank 2 --embedding-multiplier 2"),
    (2, f"{EP} 2 --num-experts 3 --moe-layer-freq [0,1] --moe-aux-loss-coeff 0.1 --zero-stage 2 {UNTIED}"),
]


@pytest.mark.parametrize(("world", "layout", "split"), list(crossed(PREDICTING, BOTH_SPLITS)))
def test_multi_token_prediction(pool, world, layout, split):
    case = Case(world, f"{ROPE} --mtp-num-layers 2 {layout} {BOTH_SPLITS[split]}", steps=1)
    assert {"mtp_1 loss of step 1", "mtp_2 loss of step 1"} <= pool.assert_exact(case)[0].numbers.keys()
