"""GPT-OSS. A layer's experts share one tensor, in which each is [in, out], with gate and up in alternate columns."""

from megatron.checkpoint.hf import rope, windows
from megatron.checkpoint.hf.families.llama import DECODER, ROUTER
from megatron.checkpoint.hf.family import Settings
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, rope.LENGTH: 4096}  # unless a config says otherwise
EXPERT, EXPERTS = r"layers\.(\d+)\.moe\.experts\.\d+\.", r"model.layers.\1.mlp.experts."


def _read(config: Settings) -> Settings:
    scaled = {"rope_parameters": YARN} if config.get("rope_parameters") is None else {}
    return rope.read(config | scaled) | windows.read(config, lambda layer: layer % 2 == 0)


def _write(model: ModelConfig, moe: MoEConfig) -> Settings:
    return {
        "rope_scaling": {"rope_type": "default"},
        **rope.write(model, moe),
        "intermediate_size": moe.moe_ffn_hidden_size or model.mlp_width,
        "swiglu_limit": float(model.activation_func_clamp_value or 7),
    }


GPT_OSS = DECODER.variant(
    "GptOssForCausalLM",
    names={
        r"layers\.(\d+)\.attention\.sinks\.weight": r"model.layers.\1.self_attn.sinks",
        r"layers\.(\d+)\.moe\.router": r"model.layers.\1.mlp.router",
        EXPERT + r"(gate|up)\.weight": EXPERTS + "gate_up_proj",
        EXPERT + r"(gate|up)\.bias": EXPERTS + "gate_up_proj_bias",
        EXPERT + r"down\.weight": EXPERTS + "down_proj",
        EXPERT + r"down\.bias": EXPERTS + "down_proj_bias",
    },
    stacked=r".*\.experts\..*",
    alternating=r".*\.experts\..*",
    transposed=r".*\.experts\..*",
    keys={
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "moe_router_topk",
        "swiglu_limit": "activation_func_clamp_value",
    },
    defaults=dict(
        num_key_value_heads=8,
        head_dim=64,
        rms_norm_eps=1e-5,
        rope_theta=1.5e5,
        sliding_window=128,
        num_experts_per_tok=4,
        swiglu_limit=7.0,
    ),
    accepted={"attention_bias": (True,), "swiglu_alpha": (1.702,)},
    readers=(_read,),
    writers=(_write, windows.write),
    reads=windows.KEYS,
    aliases={"num_experts": "num_local_experts"},
    harmless=ROUTER | {"experts_per_token": ..., "initial_context_length": ...},
    flags={
        "swiglu": False,
        "quick_geglu": True,
        "glu_linear_offset": 1.0,
        "disable_bias_linear": False,
        "softmax_type": "learnable",
        "moe_router_bias": True,
    },
    folded=("moe_router_bias", "disable_bias_linear"),
)
