"""Seed-OSS: Llama with biases on Q, K and V, and dropout on each branch."""

from megatron.checkpoint.hf.families.llama import LLAMA_LIKE
from megatron.checkpoint.hf.family import Settings, Unsupported

BIASES = ("attention_bias", "attention_out_bias", "mlp_bias")


def _read_biases(config: Settings) -> Settings:
    qkv, out, mlp = (bool(config[key]) for key in BIASES)
    if (out or mlp) and not (qkv and out and mlp):
        raise Unsupported(f"only some of {', '.join(BIASES)} (we read the first alone, all or none)")
    return {"disable_bias_linear": not mlp, "add_qkv_bias": qkv and not mlp}


SEED_OSS = LLAMA_LIKE.variant(
    "SeedOssForCausalLM",
    keys={"residual_dropout": "hidden_dropout"},
    defaults=dict(zip(BIASES, (True, False, False)))
    | {"num_key_value_heads": 8, "head_dim": 128, "attention_dropout": 0.1, "residual_dropout": 0.1},
    readers=(_read_biases,),
    writers=(lambda model, _: dict(zip(BIASES, (model.qkv_bias, model.bias, model.bias))),),
    reads=BIASES,
)
