"""LFM2: a short convolution or attention, and then an MLP or experts."""

from megatron.checkpoint.hf import hybrid
from megatron.checkpoint.hf.families.deepseek import dense_layers
from megatron.checkpoint.hf.families.llama import LLAMA_LIKE, ROUTER
from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.checkpoint.hf.hybrid import FULL, LAYER
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

THEIRS = r"model.layers.\1."
MATRICES = {"gate": "w1", "down": "w2", "up": "w3"}


def _read_mixers(config: Settings) -> Settings:
    attending, layers = config.get("full_attn_idxs"), range(config["num_hidden_layers"])
    types = [FULL if attending is None or layer in attending else "conv" for layer in layers]
    return hybrid.read_mixers(config, {"conv": "C"}, types)


def _read_width(config: Settings) -> Settings:
    """The config may give the width of an MLP without a gate, from which the real one follows."""
    width, multiple = config["intermediate_size"], config["block_multiple_of"]
    if config["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if (factor := config["block_ffn_dim_multiplier"]) is not None:
            width = -(-int(factor * width) // multiple) * multiple
    return {"ffn_hidden_size": width}


def _write_width(model: ModelConfig, _: MoEConfig) -> Settings:
    """Without the adjustment the last two keys change nothing, but the published configs have them all."""
    return {
        "block_ff_dim": model.mlp_width,
        "block_auto_adjust_ff_dim": False,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }


def _read_experts(config: Settings) -> Settings:
    layers, dense, topk = config["num_hidden_layers"], config["num_dense_layers"], config["num_experts_per_tok"]
    if dense >= layers:
        return {"num_experts": None}
    if bool(config["norm_topk_prob"]) != (topk > 1):
        raise Unsupported(f"norm_topk_prob {config['norm_topk_prob']!r} with num_experts_per_tok {topk}")
    return {"moe_layer_freq": tuple(int(layer >= dense) for layer in range(layers))}


def _write_experts(model: ModelConfig, moe: MoEConfig) -> Settings:
    return {
        "num_dense_layers": dense_layers(model, moe),
        "norm_topk_prob": moe.moe_router_topk > 1,
        "routed_scaling_factor": float(moe.moe_router_topk_scaling_factor or 1),
    }


LFM = LLAMA_LIKE.variant(
    "",
    names={
        "final_norm": "model.embedding_norm",
        LAYER + "attention_norm": THEIRS + "operator_norm",
        LAYER + "mlp_norm": THEIRS + "ffn_norm",
        LAYER + r"attention\.([qk])_norm": THEIRS + r"self_attn.\2_layernorm",
        LAYER + r"attention\.out": THEIRS + "self_attn.out_proj",
        LAYER + r"short_conv\.[bcx]": THEIRS + "conv.in_proj",
        LAYER + r"short_conv\.conv_x": THEIRS + "conv.conv",
        LAYER + r"short_conv\.out": THEIRS + "conv.out_proj",
        **{LAYER + rf"mlp\.{ours}": THEIRS + f"feed_forward.{name}" for ours, name in MATRICES.items()},
    },
    without=("rms_norm_eps", "attention_dropout", "hidden_act"),
    keys={"norm_eps": "norm_epsilon", "conv_L_cache": "short_conv_kernel_dim"},
    defaults=dict(num_key_value_heads=8, norm_eps=1e-5, conv_L_cache=3, rope_theta=1e6, tie_word_embeddings=True),
    accepted={"conv_bias": (False, None)},
    readers=(_read_mixers,),
    writers=(lambda model, _: hybrid.write_mixers(model, "conv"),),
    reads=("layer_types", "full_attn_idxs"),
    aliases={"tie_embedding": "tie_word_embeddings"},
    harmless={"block_use_swiglu": True, "use_pos_enc": True}
    | dict.fromkeys(("*_init_scale", "*_xavier_init", "block_dim", "block_norm_eps", "conv_dim*", "num_heads"), ...),
    flags={"qk_layernorm": True},
    orders={r".*\.in_proj\.weight": ("b", "c", "x")},
)
LFM2 = LFM.variant(
    "Lfm2ForCausalLM",
    defaults=dict(block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.0, block_multiple_of=256),
    readers=(_read_width,),
    writers=(_write_width,),
    reads=("block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"),
    aliases={"block_ff_dim": "intermediate_size"},
)
LFM2_MOE = LFM.variant(
    "Lfm2MoeForCausalLM",
    names={
        LAYER + r"moe\.router": THEIRS + "feed_forward.gate",
        LAYER + r"moe\.router\.expert_bias": THEIRS + "feed_forward.expert_bias",
        **{
            LAYER + rf"moe\.experts\.(\d+)\.{ours}": THEIRS + rf"feed_forward.experts.\2.{name}"
            for ours, name in MATRICES.items()
        },
    },
    keys={
        "num_experts": "num_experts",
        "num_experts_per_tok": "moe_router_topk",
        "moe_intermediate_size": "moe_ffn_hidden_size",
        "routed_scaling_factor": "moe_router_topk_scaling_factor",
        "use_expert_bias": "moe_router_enable_expert_bias",
    },
    defaults=dict(num_dense_layers=2, norm_topk_prob=True, routed_scaling_factor=1.0, use_expert_bias=True),
    readers=(_read_experts,),
    writers=(_write_experts,),
    reads=("num_dense_layers", "norm_topk_prob"),
    harmless=ROUTER,
    flags={"moe_router_score_function": "sigmoid"},
)
