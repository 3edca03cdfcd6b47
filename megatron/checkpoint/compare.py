"""How a checkpoint's model differs from the flags', by meaning: `--ffn-hidden-size 128` equals a default of 128."""

from typing import Any

from megatron.checkpoint.source import Source
from megatron.config.model import ModelConfig, MoEConfig


def structure(model: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    """What decides which tensors there are and what their entries mean. It can never change."""
    learned = model.position_embedding_type == "learned_absolute"
    sparse = [int(moe.has_experts(layer)) for layer in range(model.num_layers)]
    values: dict[str, Any] = {
        "--num-layers": model.num_layers,
        "--hidden-size": model.hidden_size,
        "--num-attention-heads": model.num_attention_heads,
        "--num-query-groups (with --group-query-attention)": model.kv_heads,
        "--kv-channels": model.head_width,
        "--ffn-hidden-size": None if all(sparse) else model.mlp_width,
        "--swiglu": model.swiglu,
        "--normalization": model.normalization,
        "--apply-layernorm-1p": model.apply_layernorm_1p,
        "--qk-layernorm": model.qk_layernorm,
        "--disable-bias-linear": not model.bias,
        "--add-qkv-bias": None if model.bias else model.qkv_bias,
        "--untie-embeddings-and-output-weights": not model.tied,
        "--position-embedding-type learned_absolute": learned,
        "--max-position-embeddings": model.max_position_embeddings if learned else None,
        "--num-experts": moe.num_experts or 0,
    }
    if moe.num_experts:
        values["--moe-layer-freq"] = sparse
        values["--moe-ffn-hidden-size"] = moe.moe_ffn_hidden_size or model.mlp_width
        values["--moe-shared-expert-intermediate-size"] = moe.moe_shared_expert_intermediate_size or 0
        values["--moe-router-enable-expert-bias"] = moe.moe_router_enable_expert_bias
    return values


def behaviour(model: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    """What else decides the logits. Fine-tuning may change it; a resume may not."""
    values: dict[str, Any] = {
        "the activation (--squared-relu, --no-bias-gelu-fusion, --openai-gelu)": model.activation,
        "--norm-epsilon": model.norm_epsilon,
        "--position-embedding-type": model.position_embedding_type,
        "--window-size": False if model.window is None else f"{model.window},0",
        "--clip-qkv": model.clip_qkv or False,
        "--apply-residual-connection-post-layernorm": model.apply_residual_connection_post_layernorm,
    }
    if model.position_embedding_type == "rope":
        values["--rotary-base"] = model.rotary_base
        values["--rotary-percent"] = model.rotary_percent
        values["--rotary-interleaved"] = model.rotary_interleaved
        values["--rotary-seq-len-interpolation-factor"] = model.rotary_seq_len_interpolation_factor or 1
        values["--use-rope-scaling"] = model.use_rope_scaling
        values["--rope-scaling-factor"] = model.rope_scaling_factor if model.use_rope_scaling else None
    if moe.num_experts:
        values["--moe-router-topk"] = moe.moe_router_topk
        values["--moe-router-pre-softmax"] = moe.moe_router_pre_softmax
        values["--moe-router-score-function"] = moe.moe_router_score_function
        values["--moe-router-topk-scaling-factor"] = moe.moe_router_topk_scaling_factor or 1
    return values


def differences(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """One phrase for each setting that both sides have, with other values. None means that it does not apply."""

    def shown(value: Any) -> str:
        return ("on" if value else "off") if isinstance(value, bool) else str(value)

    return [
        f"{name} is {shown(value)} in the checkpoint and {shown(wanted[name])} here"
        for name, value in saved.items()
        if value is not None and wanted.get(name) is not None and value != wanted[name]
    ]


def model_differences(source: Source, model: ModelConfig, moe: MoEConfig) -> tuple[list[str], list[str]]:
    """Those of structure, and those of behaviour."""
    saved = (source.model, source.moe)
    return differences(structure(*saved), structure(model, moe)), differences(behaviour(*saved), behaviour(model, moe))
