"""Nemotron-H and Nemotron 3. A layer is one norm and one of Mamba-2, attention, an MLP or experts."""

from megatron.checkpoint.hf import hybrid
from megatron.checkpoint.hf.families.deepseek import read_sigmoid_router
from megatron.checkpoint.hf.families.llama import DECODER, ROUTER
from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.checkpoint.hf.hybrid import FULL, LAYER, LINEAR
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

THEIRS = r"backbone.layers.\1.mixer."
SYMBOLS = {LINEAR: "M", FULL: "*", "mlp": "-", "moe": "E"}
EXPERTS = {
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
}


def _read(config: Settings) -> Settings:
    kinds = {symbol: kind for kind, symbol in SYMBOLS.items()}
    types = config.get("layers_block_type") or [kinds.get(each, each) for each in config["hybrid_override_pattern"]]
    pattern = hybrid.symbols_of(types, SYMBOLS, len(types))
    hybrid.check_steps(config.get("time_step_limit"))
    flags = {"hybrid_layer_pattern": pattern, "num_layers": len(pattern)}
    flags["gated_norm_epsilon"] = config["layer_norm_epsilon"]
    if "E" not in pattern:
        return flags
    if not config["moe_shared_expert_intermediate_size"]:
        raise Unsupported("experts without a shared one")
    experts = {name: config[key] for key, name in EXPERTS.items()}
    return flags | experts | read_sigmoid_router(config) | {"moe_router_dtype": "fp32"}


def _write(model: ModelConfig, moe: MoEConfig) -> Settings:
    config: Settings = {
        "hybrid_override_pattern": model.hybrid_layer_pattern or "",
        "mamba_num_heads": model.mamba_heads,
    }
    config["num_hidden_layers"] = model.num_layers
    if not moe.num_experts:
        return config
    groups, kept, _ = moe.expert_groups or (1, 1, None)
    return config | {
        **{key: getattr(moe, name) for key, name in EXPERTS.items()},
        "moe_intermediate_size": moe.moe_ffn_hidden_size or model.mlp_width,
        "routed_scaling_factor": float(moe.moe_router_topk_scaling_factor or 1),
        "norm_topk_prob": moe.moe_router_topk > 1,
        "n_group": groups,
        "topk_group": kept,
    }


NEMOTRON_H = DECODER.variant(
    "NemotronHForCausalLM",
    names={
        **hybrid.mamba_names(THEIRS),
        "embedding": "backbone.embeddings",
        "final_norm": "backbone.norm_f",
        LAYER + "(?:attention|mlp)_norm": r"backbone.layers.\1.norm",
        LAYER + r"(?:attention|mlp)\.(q|k|v|up|down)": THEIRS + r"\2_proj",
        LAYER + r"attention\.out": THEIRS + "o_proj",
        LAYER + r"moe\.router": THEIRS + "gate",
        LAYER + r"moe\.router\.expert_bias": THEIRS + "gate.e_score_correction_bias",
        LAYER + r"moe\.experts\.(\d+)\.(\w+)": THEIRS + r"experts.\2.\3_proj",
        LAYER + r"moe\.shared\.(\w+)": THEIRS + r"shared_experts.\2_proj",
    },
    without=("num_hidden_layers", "rms_norm_eps", "hidden_act"),
    keys={
        **{key: key for key in ("mamba_num_heads", "mamba_head_dim")},
        "layer_norm_epsilon": "norm_epsilon",
        "ssm_state_size": "mamba_state_dim",
        "n_groups": "mamba_num_groups",
        "conv_kernel": "mamba_conv_kernel_dim",
    },
    defaults=dict(
        head_dim=128,
        num_key_value_heads=8,
        layer_norm_epsilon=1e-5,
        mamba_num_heads=128,
        mamba_head_dim=64,
        ssm_state_size=128,
        n_groups=8,
        conv_kernel=4,
        num_experts_per_tok=2,
        routed_scaling_factor=1.0,
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
    ),
    accepted={
        **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias"), (False, None)),
        **dict.fromkeys(("sliding_window", "moe_latent_size"), (None,)),
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "use_conv_bias": (True,),
    },
    readers=(_read,),
    writers=(_write,),
    reads=(
        *("layers_block_type", "hybrid_override_pattern", "num_hidden_layers", "time_step_limit"),
        *(*EXPERTS, "norm_topk_prob", "n_group", "topk_group"),
    ),
    aliases={
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
    },
    harmless=ROUTER
    | {"hidden_dropout": 0, "mamba_proj_bias": False}
    | dict.fromkeys(
        """auto_map num_logits_to_keep use_mamba_kernels expand chunk_size time_step_m* time_step_floor time_step_rank
        mamba_ssm_cache_dtype n_shared_experts moe_shared_expert_overlap num_nextn_predict_layers mtp_* residual_in_fp32
        rescale_prenorm_residual rms_norm_eps norm_eps attention_head_dim mamba_num_groups mamba_state_dim
        num_query_groups""".split(),  # noqa: SIM905
        ...,
    ),
    flags={"swiglu": False, "squared_relu": True, "position_embedding_type": "none"},
    orders=hybrid.MAMBA_INPUTS,
    untrained=r"mtp\..*",
    folded=("moe_router_enable_expert_bias",),
)
