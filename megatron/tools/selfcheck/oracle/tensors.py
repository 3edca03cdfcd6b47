"""Which sublayers each of the oracle's layers has, and the names and shapes of their tensors."""

from itertools import product

from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.tools.selfcheck.oracle.recurrent import MIXERS


def symbols_of(model: ModelConfig, moe: MoEConfig, index: int) -> str:
    """A layer's sublayers, as in Megatron's patterns."""
    last, every = min(index, model.num_layers - 1), model.linear_attention_freq
    if pattern := model.hybrid_layer_pattern:
        return (index > last and model.mtp_hybrid_override_pattern) or pattern[last]
    mixer = model.layer_mixers[last] if model.layer_mixers else "*"
    if model.experimental_attention_variant and every:
        mixer = "G" if (every[last] if isinstance(every, tuple) else (last + 1) % every) else "*"
    return mixer + ("E" if moe.num_experts and moe.has_experts(last) else "-")


def placement_of(model: ModelConfig, symbols: str) -> str:
    return "pre" if model.recurrent_pre_norm and symbols[0] in MIXERS else model.norm_placement


def site_of(symbol: str) -> str:
    return "mlp" if symbol in "-E" else "attention"


def shapes(model: ModelConfig, moe: MoEConfig) -> dict[str, tuple[int, ...]]:
    """Every logical tensor of the model."""
    hidden, width = model.hidden_size, model.head_width
    found: dict[str, tuple[int, ...]] = {"embedding.weight": (model.vocab_size, hidden)}

    def add(name: str, shape: tuple[int, ...], bias: bool) -> None:
        found[f"{name}.weight"] = shape
        if bias:
            found[f"{name}.bias"] = shape[:1]

    def add_norm(name: str, size: int) -> None:
        add(name, (size,), model.normalization == "LayerNorm")

    def add_mlp(name: str, size: int) -> None:
        for part in ("gate", "up") if model.swiglu or model.geglu or model.quick_geglu else ("up",):
            add(f"{name}.{part}", (size, hidden), model.bias)
        add(f"{name}.down", (hidden, size), model.bias)
        for side in ("positive", "negative") if model.xielu else ():
            add(f"{name}.xielu_{side}", (1,), False)

    def add_attention(name: str) -> None:
        heads = model.num_attention_heads
        for part, count in (("q", heads), ("k", model.kv_heads), ("v", model.kv_heads)):
            add(f"{name}.{part}", (count * width, hidden), model.qkv_bias)
            if model.qk_layernorm and part != "v":
                add_norm(f"{name}.{part}_norm", width if model.qk_layernorm_scope == "head" else count * width)
        if model.attention_output_gate:
            add(f"{name}.gate", (heads * width, hidden), model.qkv_bias)
        add(f"{name}.out", (hidden, heads * width), model.bias)

    def add_latent_attention(name: str) -> None:
        heads, still, rotated = model.num_attention_heads, model.qk_head_dim, model.qk_pos_emb_head_dim
        add(
            f"{name}.q_up" if model.q_lora_rank else f"{name}.q",
            (heads * (still + rotated), model.q_lora_rank or hidden),
            False,
        )
        add(f"{name}.kv_up", (heads * (still + model.v_head_dim), model.kv_lora_rank), False)
        for part, rank, more in (("q", model.q_lora_rank, 0), ("kv", model.kv_lora_rank, rotated)):
            if rank:
                add(f"{name}.{part}_down", (rank + more, hidden), False)
            if rank and model.qk_layernorm:
                add_norm(f"{name}.{part}_norm", rank)
        add(f"{name}.out", (hidden, heads * model.v_head_dim), model.bias)

    if model.position_embedding_type == "learned_absolute":
        add("positions", (model.max_position_embeddings, hidden), False)
    for index in range(model.num_layers + (model.mtp_num_layers or 0)):
        layer = f"layers.{index}"
        if index >= model.num_layers:
            add(f"{layer}.join", (hidden, 2 * hidden), False)
            for stem in ("embedding", "hidden", "final"):
                add_norm(f"{layer}.{stem}_norm", hidden)
        symbols = symbols_of(model, moe, index)
        stems = {"pre": ["norm"], "post": ["post_norm"], "both": ["norm", "post_norm"]}[placement_of(model, symbols)]
        for stem, symbol in product(stems, symbols):
            add_norm(f"{layer}.{site_of(symbol)}_{stem}", hidden)
        if mixer := MIXERS.get(symbols[0]):
            found |= {f"{layer}.{mixer.name}.{name}": shape for name, shape in mixer.shapes(model).items()}
        elif symbols[0] in "*+":
            (add_latent_attention if model.multi_latent_attention else add_attention)(f"{layer}.attention")
            if model.softmax_type == "learnable":
                add(f"{layer}.attention.sinks", (model.num_attention_heads,), False)
        if "-" in symbols:
            add_mlp(f"{layer}.mlp", model.mlp_width)
        if "E" not in symbols or not moe.num_experts:
            continue
        add(f"{layer}.moe.router", (moe.num_experts, hidden), moe.moe_router_bias)
        if moe.moe_shared_expert_gate and moe.moe_shared_expert_intermediate_size:
            add(f"{layer}.moe.shared_gate", (1, hidden), False)
        if moe.moe_router_enable_expert_bias:
            found[f"{layer}.moe.router.expert_bias"] = (moe.num_experts,)
        for expert in range(moe.num_experts):
            add_mlp(f"{layer}.moe.experts.{expert}", moe.moe_ffn_hidden_size or model.mlp_width)
        if moe.moe_shared_expert_intermediate_size:
            add_mlp(f"{layer}.moe.shared", moe.moe_shared_expert_intermediate_size)
    add_norm("final_norm", hidden)
    if not model.tied:
        add("output", (model.vocab_size, hidden), False)
    return found
