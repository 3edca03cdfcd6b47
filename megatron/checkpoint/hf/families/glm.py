"""GLM-4, with norms on both sides of each branch, and GLM-4.5, with DeepSeek-V3's experts and multi-token prediction.

GLM-4.7-Flash (glm4_moe_lite) has DeepSeek-V3's attention too. Only its config differs from that family's.
"""

from megatron.checkpoint.hf import rope
from megatron.checkpoint.hf.families import deepseek
from megatron.checkpoint.hf.families.llama import DECODER
from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

DENSE, SPARSE = "dense", "sparse"


def _read_layers(config: Settings) -> Settings:
    """Reads which layers are dense. transformers uses mlp_layer_types, and GLM's own code first_k_dense_replace."""
    layers = config["num_hidden_layers"]
    kinds = config.get("mlp_layer_types") or [DENSE] + [SPARSE] * (layers - 1)
    dense = kinds.count(DENSE)
    if kinds != [DENSE] * dense + [SPARSE] * (layers - dense):
        raise Unsupported(f"mlp_layer_types {kinds} (we read dense layers and then sparse ones, {layers} in all)")
    if config["first_k_dense_replace"] not in (None, dense):
        raise Unsupported(f"first_k_dense_replace {config['first_k_dense_replace']!r} with mlp_layer_types {kinds}")
    return config | {"first_k_dense_replace": dense}


def _write_layers(model: ModelConfig, moe: MoEConfig) -> Settings:
    dense = deepseek.dense_layers(model, moe)
    return {"mlp_layer_types": [DENSE] * dense + [SPARSE] * (model.num_layers - dense)}


GLM = DECODER.variant(
    "",
    keys={"attention_bias": "add_qkv_bias"},
    defaults={"partial_rotary_factor": 0.5, "max_position_embeddings": 131072},
    readers=(rope.read_partial,),
    writers=(rope.write_partial,),
)
GLM4 = GLM.variant(
    "Glm4ForCausalLM",
    names={
        r"layers\.(\d+)\.attention_post_norm": r"model.layers.\1.post_self_attn_layernorm",
        r"layers\.(\d+)\.mlp_post_norm": r"model.layers.\1.post_mlp_layernorm",
        r"layers\.(\d+)\.mlp\.(gate|up)": r"model.layers.\1.mlp.gate_up_proj",
    },
    defaults={"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-7, "attention_bias": True},
    flags={"norm_placement": "both", "rotary_interleaved": True},
)
GLM_EXPERTS = dict(rms_norm_eps=1e-5, n_shared_experts=1, n_group=1, topk_group=1, norm_topk_prob=True)
GLM4_MOE = deepseek.with_sigmoid_experts(GLM).variant(
    "Glm4MoeForCausalLM",
    keys={"use_qk_norm": "qk_layernorm"},
    defaults=GLM_EXPERTS
    | dict(
        num_key_value_heads=8,
        attention_bias=False,
        use_qk_norm=False,
        first_k_dense_replace=1,
        routed_scaling_factor=1.0,
        num_nextn_predict_layers=1,
    ),
)
GLM4_MOE_LITE = deepseek.with_sigmoid_experts(deepseek.LATENT, _read_layers).variant(
    "Glm4MoeLiteForCausalLM",
    defaults=GLM_EXPERTS
    | dict(
        num_key_value_heads=20,
        q_lora_rank=768,
        first_k_dense_replace=None,
        routed_scaling_factor=1.8,
        num_nextn_predict_layers=0,
    ),
    writers=(_write_layers,),
    reads=("mlp_layer_types",),
)
