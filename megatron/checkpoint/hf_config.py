"""Hugging Face's config.json as our model flags, and back.

Whatever one side has and the other cannot compute is refused by name: a model that loads and gives other logits is
worse than none. Defaults are those of `transformers`, for configs that leave a setting out.
"""

import math
from typing import Any

from megatron.config.flag import flags_of
from megatron.config.model import ModelConfig, MoEConfig
from megatron.errors import UserError

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"tie_word_embeddings": True},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
    "mixtral": {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen3_moe": {"num_key_value_heads": 4, "sliding_window": 4096},
}
SIZES = {
    **dict.fromkeys(("n_layer", "num_hidden_layers", "num_experts", "num_local_experts", "num_experts_per_tok"), 10**4),
    **dict.fromkeys(("n_embd", "n_head", "n_inner", "n_positions", "hidden_size", "num_attention_heads"), 10**9),
    **dict.fromkeys(("num_key_value_heads", "head_dim", "intermediate_size", "moe_intermediate_size"), 10**9),
    **dict.fromkeys(("max_position_embeddings", "vocab_size"), 10**9),
}
GPT2_ACTIVATIONS = {"gelu_tanh": "gelu_new", "gelu_erf": "gelu", "squared_relu": "relu2"}
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class Unsupported(UserError):
    """The text is the setting that we cannot compute."""


def flags_from_config(config: dict[str, Any]) -> dict[str, Any]:
    family = config.get("model_type")
    if family not in ARCHITECTURES:
        raise Unsupported(f"model_type {family!r} (we read {', '.join(ARCHITECTURES)})")
    if config.get("quantization_config"):
        raise Unsupported("quantization_config")
    config = DEFAULTS.get(family, {}) | config
    for name, most in SIZES.items():
        if config.get(name) is not None and (type(config[name]) is not int or not 1 <= config[name] <= most):
            raise Unsupported(f"{name} {config[name]!r} (not a whole number from 1 to {most:,})")
    flags = _from_gpt2(config) if family == "gpt2" else _from_llama(config) | _from_rope(config) | _from_moe(config)
    flags["padded_vocab_size"] = config["vocab_size"]
    flags["untie_embeddings_and_output_weights"] = not config.get("tie_word_embeddings", False)
    for each in flags_of(ModelConfig):
        value = flags.get(each.name, 0)
        if each.type in (int, float) and not (value is None and each.default is None) and not _is_amount(value):
            raise Unsupported(f"{value!r} in the place of {each.option}")
    return flags


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _from_gpt2(config: dict[str, Any]) -> dict[str, Any]:
    activation = config.get("activation_function", "gelu_new")
    if activation not in (*GPT2_ACTIVATIONS.values(), "gelu_pytorch_tanh", "gelu_fast"):
        raise Unsupported(f"activation_function {activation!r}")
    plain = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    for name, value in plain.items():
        if config.get(name, value) != value:
            raise Unsupported(f"{name} {config[name]}")
    return {
        "num_layers": config["n_layer"],
        "hidden_size": config["n_embd"],
        "num_attention_heads": config["n_head"],
        "max_position_embeddings": config["n_positions"],
        "ffn_hidden_size": config.get("n_inner"),
        "no_bias_gelu_fusion": activation == "gelu",
        "squared_relu": activation == "relu2",
        "norm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "attention_dropout": config.get("attn_pdrop", 0.1),
        "hidden_dropout": config.get("resid_pdrop", 0.1),
    }


def _from_llama(config: dict[str, Any]) -> dict[str, Any]:
    family, layers, heads = config["model_type"], config["num_hidden_layers"], config["num_attention_heads"]
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise Unsupported(f"hidden_act {config['hidden_act']!r}")
    bias = bool(config.get("attention_bias")) and family in ("llama", "qwen3", "qwen3_moe")
    if bias != (bool(config.get("mlp_bias")) and family == "llama"):
        raise Unsupported("attention_bias without mlp_bias" if bias else "mlp_bias without attention_bias")
    window = config.get("sliding_window") if family in ("mistral", "mixtral") else None
    if window and "full_attention" in (config.get("layer_types") or ()):
        raise Unsupported("a sliding window on some layers only (layer_types)")
    if family.startswith("qwen") and config.get("use_sliding_window") and config["sliding_window"]:
        kinds = config.get("layer_types") or []
        sliding = {kind == "sliding_attention" for kind in kinds}
        if family == "qwen3_moe":
            sliding = {True}
        sliding = sliding or {layer >= config["max_window_layers"] for layer in range(layers)}
        if len(sliding) > 1:
            raise Unsupported("a sliding window on some layers only (max_window_layers, layer_types)")
        window = config["sliding_window"] if sliding == {True} else None
    groups = config.get("num_key_value_heads") or heads
    return {
        "num_layers": layers,
        "hidden_size": config["hidden_size"],
        "num_attention_heads": heads,
        "max_position_embeddings": config["max_position_embeddings"],
        "ffn_hidden_size": config["intermediate_size"],
        "kv_channels": config.get("head_dim"),
        "group_query_attention": groups != heads,
        "num_query_groups": groups if groups != heads else 1,
        "qk_layernorm": family.startswith("qwen3"),
        "window_size": (window - 1, 0) if window else None,  # theirs counts the query itself
        "swiglu": True,
        "disable_bias_linear": not bias,
        "add_qkv_bias": family == "qwen2",
        "normalization": "RMSNorm",
        "norm_epsilon": config.get("rms_norm_eps", 1e-6),
        "attention_dropout": config.get("attention_dropout") or 0.0,
        "hidden_dropout": 0.0,
    }


def _from_rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}  # before and from transformers 5
    kind = rope.get("rope_type", rope.get("type", "default"))
    flags = {"position_embedding_type": "rope", "rotary_base": rope.get("rope_theta", config.get("rope_theta", 1e4))}
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise Unsupported("partial_rotary_factor")
    if kind == "linear":
        return flags | {"rotary_seq_len_interpolation_factor": rope["factor"]}
    if kind == "llama3" and all(rope.get(name) == value for name, value in LLAMA3_ROPE.items()):
        return flags | {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    if kind != "default":
        raise Unsupported(f"rope_scaling {rope}")
    return flags


def _from_moe(config: dict[str, Any]) -> dict[str, Any]:
    if config["model_type"] == "mixtral":
        return {"num_experts": config["num_local_experts"], "moe_router_topk": config["num_experts_per_tok"]}
    if config["model_type"] != "qwen3_moe":
        return {}
    dense, step = config.get("mlp_only_layers") or [], config.get("decoder_sparse_step", 1)
    pattern = tuple(int(i not in dense and (i + 1) % step == 0) for i in range(config["num_hidden_layers"]))
    return {
        "num_experts": config.get("num_local_experts") or config["num_experts"],
        "moe_router_topk": config["num_experts_per_tok"],
        "moe_ffn_hidden_size": config["moe_intermediate_size"],
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_router_pre_softmax": not config.get("norm_topk_prob", False),
    }


def config_from_flags(model: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    """The config of the Hugging Face family that computes this model."""
    family = _family(model, moe)
    if missing := [feature for feature, used in _beyond(family, model, moe).items() if used]:
        raise UserError(
            f"Hugging Face cannot express this model: the nearest class, {ARCHITECTURES[family]}, has no "
            f"{', no '.join(missing)}. Use --to native."
        )
    config = {
        "model_type": family,
        "architectures": [ARCHITECTURES[family]],
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tied,
    }
    if family != "gpt2":
        return config | _to_llama(family, model, moe)
    return config | {
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_head": model.num_attention_heads,
        "n_positions": model.max_position_embeddings,
        "n_inner": model.mlp_width,
        "activation_function": GPT2_ACTIVATIONS[model.activation],
        "layer_norm_epsilon": model.norm_epsilon,
        "attn_pdrop": model.attention_dropout,
        "resid_pdrop": model.hidden_dropout,
        "embd_pdrop": model.hidden_dropout,
    }


def _family(model: ModelConfig, moe: MoEConfig) -> str:
    if moe.num_experts:
        return "qwen3_moe" if model.qk_layernorm else "mixtral"
    if model.position_embedding_type == "learned_absolute":
        return "gpt2"
    if model.qk_layernorm:
        return "qwen3"
    if model.qkv_bias and not model.bias:
        return "qwen2"
    return "llama" if model.window is None else "mistral"


def _beyond(family: str, model: ModelConfig, moe: MoEConfig) -> dict[str, bool]:
    """Features that the family lacks, and whether the model uses each."""
    positions, norm = ("learned_absolute", "LayerNorm") if family == "gpt2" else ("rope", "RMSNorm")
    features = {
        "--clip-qkv": model.clip_qkv is not None,
        "--apply-residual-connection-post-layernorm": model.apply_residual_connection_post_layernorm,
        f"--position-embedding-type {model.position_embedding_type}": model.position_embedding_type != positions,
        f"--normalization {model.normalization}": model.normalization != norm,
    }
    if family == "gpt2":
        return features | {
            "--swiglu": model.swiglu,
            "--group-query-attention": model.kv_heads != model.num_attention_heads,
            "--kv-channels": model.head_width * model.num_attention_heads != model.hidden_size,
            "--qk-layernorm": model.qk_layernorm,
            "--window-size": model.window is not None,
        }
    features |= {
        "--squared-relu" if model.squared_relu else "GELU (it needs --swiglu)": not model.swiglu,
        "--rotary-percent": model.rotary_percent != 1,
        "--rotary-interleaved": model.rotary_interleaved,
        "--use-rope-scaling with --rotary-seq-len-interpolation-factor": model.use_rope_scaling
        and model.rotary_seq_len_interpolation_factor is not None,
        "biases (it needs --disable-bias-linear)": model.bias and family != "llama",
        "--add-qkv-bias": model.qkv_bias and not model.bias and family != "qwen2",
    }
    if not moe.num_experts:
        return features
    return features | {
        "--moe-shared-expert-intermediate-size": bool(moe.moe_shared_expert_intermediate_size),
        "--moe-router-score-function sigmoid": moe.moe_router_score_function == "sigmoid",
        "--moe-router-topk-scaling-factor": moe.moe_router_topk_scaling_factor not in (None, 1),
        "--moe-router-enable-expert-bias": moe.moe_router_enable_expert_bias,
        "--moe-router-pre-softmax": moe.moe_router_pre_softmax and family == "mixtral",
        "--moe-layer-freq": family == "mixtral" and not all(map(moe.has_experts, range(model.num_layers))),
    }


def _to_llama(family: str, model: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    config: dict[str, Any] = {
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.mlp_width,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_width,
        "max_position_embeddings": model.max_position_embeddings,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        "attention_dropout": model.attention_dropout,
        "rope_theta": float(model.rotary_base),  # the spelling that transformers 4 and 5 both read
    }
    if model.use_rope_scaling:
        config["rope_scaling"] = {"rope_type": "llama3", "factor": float(model.rope_scaling_factor), **LLAMA3_ROPE}
    if model.rotary_seq_len_interpolation_factor is not None:
        config["rope_scaling"] = {"rope_type": "linear", "factor": float(model.rotary_seq_len_interpolation_factor)}
    if family == "llama":
        return config | {"attention_bias": model.bias, "mlp_bias": model.bias}
    config["sliding_window"] = None if model.window is None else model.window + 1
    if family.startswith("qwen"):
        config |= {"use_sliding_window": model.window is not None, "max_window_layers": 0}
    width = moe.moe_ffn_hidden_size or model.mlp_width
    if family == "mixtral":
        config |= {"num_local_experts": moe.num_experts, "num_experts_per_tok": moe.moe_router_topk}
        config["intermediate_size"] = width
    if family == "qwen3_moe":
        config |= {"num_experts": moe.num_experts, "num_experts_per_tok": moe.moe_router_topk}
        config |= {"moe_intermediate_size": width, "norm_topk_prob": not moe.moe_router_pre_softmax}
        config["mlp_only_layers"] = [layer for layer in range(model.num_layers) if not moe.has_experts(layer)]
    return config
