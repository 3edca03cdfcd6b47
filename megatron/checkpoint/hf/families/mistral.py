"""Mistral, which is Llama with a window, Mixtral, which adds experts, and Ministral 3, which scales its queries."""

from megatron.checkpoint.hf import rope, windows
from megatron.checkpoint.hf.families.llama import DECODER, LLAMA_LIKE, ROUTER
from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

BETA = "llama_4_scaling_beta"
# Ministral 3's, unless a config says otherwise.
YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0, rope.LENGTH: 16384}


def _read_window(config: Settings) -> Settings:
    if (window := config["sliding_window"]) and "full_attention" in (config.get("layer_types") or ()):
        raise Unsupported("a sliding window on some layers only (layer_types)")
    return {"window_size": (window - 1, 0) if window else None}


def _read_scaled_queries(config: Settings) -> Settings:
    settings = rope.settings(config | {"rope_parameters": config.get("rope_parameters") or YARN | {BETA: 0.1}})
    settings.pop("max_position_embeddings", None)  # a copy, which nothing reads
    beta = settings.pop(BETA)
    scale = {"query_scale_beta": beta, "query_scale_interval": settings[rope.LENGTH]} if beta else {}
    return rope.as_flags(settings, config) | scale


def _write_scaled_queries(model: ModelConfig, _: MoEConfig) -> Settings:
    settings = {"rope_type": "default", "rope_theta": float(model.rotary_base), rope.LENGTH: model.query_scale_interval}
    return {"rope_parameters": settings | (rope.scaling(model) or {}) | {BETA: float(model.query_scale_beta)}}


MISTRAL = LLAMA_LIKE.variant(
    "MistralForCausalLM",
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    readers=(_read_window,),
    reads=windows.KEYS,
    writers=(lambda model, _: {"sliding_window": windows.size(model)},),
)
MINISTRAL3 = DECODER.variant(
    "Ministral3ForCausalLM",
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None},
    readers=(_read_window, _read_scaled_queries),
    reads=windows.KEYS,
    writers=(_write_scaled_queries, lambda model, _: {"sliding_window": windows.size(model)}),
)
MIXTRAL_EXPERTS: Settings = dict(
    names={
        r"layers\.(\d+)\.moe\.router": r"model.layers.\1.block_sparse_moe.gate",
        r"layers\.(\d+)\.moe\.experts\.(\d+)\.gate": r"model.layers.\1.block_sparse_moe.experts.\2.w1",
        r"layers\.(\d+)\.moe\.experts\.(\d+)\.down": r"model.layers.\1.block_sparse_moe.experts.\2.w2",
        r"layers\.(\d+)\.moe\.experts\.(\d+)\.up": r"model.layers.\1.block_sparse_moe.experts.\2.w3",
    },
    keys={"num_local_experts": "num_experts", "num_experts_per_tok": "moe_router_topk"},
    aliases={"num_experts": "num_local_experts"},
    harmless=ROUTER,
    writers=(lambda model, moe: {"intermediate_size": moe.moe_ffn_hidden_size or model.mlp_width},),
)
MIXTRAL = MISTRAL.variant(
    "MixtralForCausalLM", **MIXTRAL_EXPERTS, defaults={"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
)
