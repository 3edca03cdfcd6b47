"""Llama, and what the families after it share."""

from megatron.checkpoint.hf import rope
from megatron.checkpoint.hf.family import Family, Settings, Unsupported, uneven_heads

# Their balancing loss counts only with output_router_logits.
ROUTER = {"output_router_logits": False, "router_aux_loss_coef": ..., "router_jitter_noise": 0}
POST_NORMS = {
    r"layers\.(\d+)\.attention_post_norm": r"model.layers.\1.post_attention_layernorm",
    r"layers\.(\d+)\.mlp_post_norm": r"model.layers.\1.post_feedforward_layernorm",
}


def _read_heads(config: Settings) -> Settings:
    grouped = config["num_key_value_heads"] not in (None, config["num_attention_heads"])
    return {"group_query_attention": True} if grouped else {"num_query_groups": 1}


def _read_biases(config: Settings) -> Settings:
    attention, mlp = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
    if mlp and not attention:
        raise Unsupported("mlp_bias without attention_bias")
    return {"disable_bias_linear": not mlp, "add_qkv_bias": attention and not mlp}


def _output_biases(config: Settings) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of attention's output biases, which attention_bias brings and --add-qkv-bias lacks."""
    layers = range(config["num_hidden_layers"] if _read_biases(config)["add_qkv_bias"] else 0)
    return {f"model.layers.{layer}.self_attn.o_proj.bias": (config["hidden_size"],) for layer in layers}


DECODER = Family(
    "",
    names={
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "output": "lm_head",
        r"layers\.(\d+)\.attention_norm": r"model.layers.\1.input_layernorm",
        r"layers\.(\d+)\.attention\.([qkv])": r"model.layers.\1.self_attn.\2_proj",
        r"layers\.(\d+)\.attention\.([qk]_norm)": r"model.layers.\1.self_attn.\2",
        r"layers\.(\d+)\.attention\.out": r"model.layers.\1.self_attn.o_proj",
        r"layers\.(\d+)\.mlp_norm": r"model.layers.\1.post_attention_layernorm",
        r"layers\.(\d+)\.mlp\.(\w+)": r"model.layers.\1.mlp.\2_proj",
        r"layers\.(\d+)\.moe\.router": r"model.layers.\1.mlp.gate",
        r"layers\.(\d+)\.moe\.experts\.(\d+)\.(\w+)": r"model.layers.\1.mlp.experts.\2.\3_proj",
    },
    keys={
        **{key: key for key in ("hidden_size", "num_attention_heads", "max_position_embeddings", "attention_dropout")},
        "num_hidden_layers": "num_layers",
        "intermediate_size": "ffn_hidden_size",
        "num_key_value_heads": "num_query_groups",
        "head_dim": "kv_channels",
        "rms_norm_eps": "norm_epsilon",
    },
    defaults=dict(num_key_value_heads=None, head_dim=None, rms_norm_eps=1e-6, attention_dropout=0.0, rope_theta=1e4),
    accepted={"hidden_act": ("silu", "swish")},
    readers=(_read_heads, lambda config: {"attention_dropout": config["attention_dropout"] or 0.0}),
    writers=(),
    reads=rope.KEYS,
    harmless={"pretraining_tp": ..., "is_llama_config": ..., "rope_interleaved": False, "use_mrope": False},
    flags={"swiglu": True, "normalization": "RMSNorm", "disable_bias_linear": True, "hidden_dropout": 0.0},
)
LLAMA_LIKE = DECODER.variant("", readers=(rope.read,), writers=(rope.write,))
LLAMA = LLAMA_LIKE.variant(
    "LlamaForCausalLM",
    readers=(_read_biases,),
    writers=(lambda model, _: {"attention_bias": model.qkv_bias, "mlp_bias": model.bias},),
    reads=("attention_bias", "mlp_bias"),
    rejects=(uneven_heads,),
    zeros=(_output_biases,),
)
