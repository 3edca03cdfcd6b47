"""ERNIE 4.5: Llama whose RoPE pairs neighbours. With experts, a bias on the softmax's scores picks them."""

from megatron.checkpoint.hf.families.deepseek import dense_layers, shared_experts
from megatron.checkpoint.hf.families.llama import LLAMA_LIKE, ROUTER
from megatron.checkpoint.hf.family import Settings
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

LAYERS = ("moe_layer_start_index", "moe_layer_end_index", "moe_layer_interval")


def _read_experts(config: Settings) -> Settings:
    layers, (first, last, every) = config["num_hidden_layers"], (config[key] for key in LAYERS)
    last = layers - 1 if last == -1 else last
    pattern = tuple(int((layer + 1) % every == 0 and first <= layer <= last) for layer in range(layers))
    shared = config["moe_num_shared_experts"] * config["moe_intermediate_size"]
    return {"moe_layer_freq": 1 if all(pattern) else pattern, "moe_shared_expert_intermediate_size": shared or None}


def _write_experts(model: ModelConfig, moe: MoEConfig) -> Settings:
    first = dense_layers(model, moe)
    sparse = [layer for layer in range(model.num_layers) if moe.has_experts(layer)] or [first]
    every = sparse[1] - first if len(sparse) > 1 else 1
    return dict(zip(LAYERS, (first, sparse[-1], every))) | {"moe_num_shared_experts": shared_experts(model, moe)}


ERNIE = LLAMA_LIKE.variant(
    "",
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": True},
    harmless={"use_rmsnorm": True},
    flags={"rotary_interleaved": True},
)
ERNIE4_5 = ERNIE.variant(
    "Ernie4_5ForCausalLM",
    defaults={"num_key_value_heads": 2, "head_dim": 128},
    readers=(lambda config: {"disable_bias_linear": not config.get("use_bias")},),
    writers=(lambda model, _: {"use_bias": model.bias},),
    reads=("use_bias",),
)
ERNIE4_5_MOE = ERNIE.variant(
    "Ernie4_5_MoeForCausalLM",
    names={
        r"layers\.(\d+)\.moe\.router\.expert_bias": r"model.layers.\1.mlp.moe_statics.e_score_correction_bias",
        r"layers\.(\d+)\.moe\.shared\.(\w+)": r"model.layers.\1.mlp.shared_experts.\2_proj",
    },
    one_row=r".*\.e_score_correction_bias",
    untrained=r"model\.mtp_.*",
    keys={"moe_num_experts": "num_experts", "moe_k": "moe_router_topk", "moe_intermediate_size": "moe_ffn_hidden_size"},
    defaults=dict(zip(LAYERS, (1, -1, 1))) | {"num_key_value_heads": 4, "moe_num_shared_experts": 2},
    accepted={"use_bias": (False, None), "moe_norm_min": (1e-12,)},
    readers=(_read_experts,),
    writers=(_write_experts,),
    reads=(*LAYERS, "moe_num_shared_experts"),
    aliases={"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"},
    harmless=ROUTER
    | dict.fromkeys(("num_nextn_predict_layers", "num_mtp_layers", "moe_capacity"), ...)
    | {"moe_gate": "topk", "moe_use_aux_free": True},
    flags={"moe_router_enable_expert_bias": True, "moe_router_dtype": "fp32"},
    folded=("moe_router_enable_expert_bias",),
)
