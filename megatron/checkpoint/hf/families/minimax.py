"""MiniMax-M2: Mixtral's experts under a sigmoid router, with OLMo's norms over all of Q and K, and partial RoPE."""

from megatron.checkpoint.hf import rope
from megatron.checkpoint.hf.families.llama import DECODER
from megatron.checkpoint.hf.families.mistral import MIXTRAL_EXPERTS
from megatron.checkpoint.hf.family import Settings, Unsupported


def _read(config: Settings) -> Settings:
    if config["num_experts_per_tok"] == 1:
        raise Unsupported("num_experts_per_tok 1, whose weight transformers makes 1")
    if any(kind != 1 for kind in config.get("attn_type_list") or ()):
        raise Unsupported("layers of lightning attention (attn_type_list)")
    share = {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]} if config.get("rotary_dim") else {}
    return rope.read_partial(share | config)


MINIMAX_M2 = DECODER.variant("", **MIXTRAL_EXPERTS).variant(
    "MiniMaxM2ForCausalLM",
    names={r"layers\.(\d+)\.moe\.router\.expert_bias": r"model.layers.\1.block_sparse_moe.e_score_correction_bias"},
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6},
    # The model's own code reads these. transformers computes only these values.
    accepted={
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "shared_intermediate_size": (0,),
    },
    readers=(_read,),
    writers=(rope.write_partial, lambda model, _: {"rotary_dim": model.rotated_width}),
    reads=("rotary_dim", "attn_type_list"),
    harmless={
        **dict.fromkeys(("use_mtp", "*mtp_modules", "mtp_*_layers", "mlp_intermediate_size", "shared_moe_mode"), ...),
        "layernorm_*_beta": 1,
        "auto_map": ...,
    },
    flags={
        "qk_layernorm": True,
        "qk_layernorm_scope": "projection",
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    },
    folded=("moe_router_enable_expert_bias",),
)
