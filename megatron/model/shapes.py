"""The model's logical tensors: its weights as one process would hold them, whatever the layout."""

from megatron.config.model import ModelConfig, MoEConfig


def logical_shapes(model: ModelConfig, moe: MoEConfig) -> dict[str, tuple[int, ...]]:
    """Names and shapes, in the model's order. Matrices are [out, in]."""
    shapes: dict[str, tuple[int, ...]] = {}
    hidden, width = model.hidden_size, model.head_width

    def linear(name: str, outputs: int, inputs: int, bias: bool) -> None:
        shapes[f"{name}.weight"] = (outputs, inputs)
        if bias:
            shapes[f"{name}.bias"] = (outputs,)

    def norm(name: str, size: int) -> None:
        shapes[f"{name}.weight"] = (size,)
        if model.normalization == "LayerNorm":
            shapes[f"{name}.bias"] = (size,)

    def mlp(name: str, size: int) -> None:
        for part in ("gate", "up") if model.swiglu else ("up",):
            linear(f"{name}.{part}", size, hidden, model.bias)
        linear(f"{name}.down", hidden, size, model.bias)

    linear("embedding", model.vocab_size, hidden, False)
    if model.position_embedding_type == "learned_absolute":
        linear("positions", model.max_position_embeddings, hidden, False)
    for index in range(model.num_layers):
        layer = f"layers.{index}"
        norm(f"{layer}.attention_norm", hidden)
        for part, heads in (("q", model.num_attention_heads), ("k", model.kv_heads), ("v", model.kv_heads)):
            linear(f"{layer}.attention.{part}", heads * width, hidden, model.qkv_bias)
        if model.qk_layernorm:
            norm(f"{layer}.attention.q_norm", width)
            norm(f"{layer}.attention.k_norm", width)
        linear(f"{layer}.attention.out", hidden, model.num_attention_heads * width, model.bias)
        norm(f"{layer}.mlp_norm", hidden)
        if moe.num_experts is None or not moe.has_experts(index):
            mlp(f"{layer}.mlp", model.mlp_width)
            continue
        linear(f"{layer}.moe.router", moe.num_experts, hidden, False)
        if moe.moe_router_enable_expert_bias:
            shapes[f"{layer}.moe.router.expert_bias"] = (moe.num_experts,)
        for expert in range(moe.num_experts):
            mlp(f"{layer}.moe.experts.{expert}", moe.moe_ffn_hidden_size or model.mlp_width)
        if moe.moe_shared_expert_intermediate_size:
            mlp(f"{layer}.moe.shared", moe.moe_shared_expert_intermediate_size)
    norm("final_norm", hidden)
    if not model.tied:
        linear("output", model.vocab_size, hidden, False)
    return shapes
