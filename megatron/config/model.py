"""What the model is. No layout, split or kernel changes any of it."""

from dataclasses import dataclass
from typing import Literal

from megatron.config.flag import flag


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Model"""

    num_layers: int = flag(help="Transformer layers.")
    hidden_size: int = flag(help="Width of the residual stream.")
    num_attention_heads: int = flag(help="Query heads.")
    seq_length: int = flag(help="Tokens in a training sample.")
    max_position_embeddings: int = flag(help="Longest sequence that the model takes.")
    ffn_hidden_size: int | None = flag(None, "MLP width. Default: 4 x hidden, or about 8/3 x hidden with --swiglu.")
    kv_channels: int | None = flag(None, "Width of a head. Default: hidden / heads.")
    group_query_attention: bool = flag(False, "Share keys and values among query heads.")
    num_query_groups: int = flag(1, "Key-value heads. Counts only with --group-query-attention.")
    qk_layernorm: bool = flag(False, "Normalise each query and key head.")
    clip_qkv: float | None = flag(None, "Clamp queries, keys and values to plus or minus this.")
    window_size: tuple[int, int] | None = flag(None, "LEFT,0: a query sees itself and the LEFT keys before it.")
    swiglu: bool = flag(False, "Gated MLP with SiLU.")
    squared_relu: bool = flag(False, "Squared ReLU in the MLP.")
    no_bias_gelu_fusion: bool = flag(False, "Exact (erf) GELU in place of the tanh form.")
    openai_gelu: bool = flag(False, "The tanh form of GELU, even without biases.")
    disable_bias_linear: bool = flag(False, "No biases in linear layers.")
    add_qkv_bias: bool = flag(False, "Keep the query, key and value biases under --disable-bias-linear.")
    untie_embeddings_and_output_weights: bool = flag(False, "Give the output layer its own weights.")
    normalization: Literal["LayerNorm", "RMSNorm"] = flag("LayerNorm", "Kind of norm.")
    norm_epsilon: float = flag(1e-5, "Epsilon inside the norm's root.", aliases=("--layernorm-epsilon",))
    apply_layernorm_1p: bool = flag(False, "Store each norm's gain minus 1.")
    apply_residual_connection_post_layernorm: bool = flag(False, "Take each residual from the norm's output.")
    position_embedding_type: Literal["learned_absolute", "rope", "none"] = flag("learned_absolute", "Positions.")
    rotary_base: float = flag(10000, "Base of RoPE's frequencies.", aliases=("--rotary-position-embeddings-theta",))
    rotary_percent: float = flag(1.0, "Share of each head that RoPE turns.")
    rotary_interleaved: bool = flag(False, "RoPE pairs neighbours, not entries half a head apart.")
    rotary_seq_len_interpolation_factor: float | None = flag(None, "Divide RoPE's positions by this.")
    use_rope_scaling: bool = flag(False, "Llama 3.1's scaling of RoPE's frequencies.")
    rope_scaling_factor: float = flag(8.0, "Factor of --use-rope-scaling.")
    attention_dropout: float = flag(0.1, "Dropout on attention weights.")
    hidden_dropout: float = flag(0.1, "Dropout on embeddings and on each residual branch.")
    init_method_std: float = flag(0.02, "Standard deviation of initial weights.")
    embedding_init_method_std: float | None = flag(None, "The same for embeddings. Default: --init-method-std.")
    make_vocab_size_divisible_by: int = flag(128, "Round the tokenizer's size up to a multiple of this.")
    padded_vocab_size: int | None = flag(None, "Rows of the embedding. Default: the checkpoint's or tokenizer's.")

    @property
    def head_width(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @property
    def mlp_width(self) -> int:
        default = int(8 * self.hidden_size / 3 / 64) * 64 if self.swiglu else 4 * self.hidden_size
        return self.ffn_hidden_size or default

    @property
    def vocab_size(self) -> int:
        assert self.padded_vocab_size is not None, "the tokenizer or the checkpoint sets it before a model is built"
        return self.padded_vocab_size

    @property
    def bias(self) -> bool:
        return not self.disable_bias_linear

    @property
    def qkv_bias(self) -> bool:
        return self.bias or self.add_qkv_bias

    @property
    def tied(self) -> bool:
        return not self.untie_embeddings_and_output_weights

    @property
    def window(self) -> int | None:
        """How many keys before itself a query sees, or None for all."""
        return self.window_size[0] if self.window_size and self.window_size[0] >= 0 else None

    @property
    def activation(self) -> Literal["swiglu", "squared_relu", "gelu_tanh", "gelu_erf"]:
        if self.swiglu:
            return "swiglu"
        if self.squared_relu:
            return "squared_relu"
        return "gelu_tanh" if self.openai_gelu or (self.bias and not self.no_bias_gelu_fusion) else "gelu_erf"


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """Mixture of experts"""

    num_experts: int | None = flag(None, "Experts in each MoE layer.")
    moe_router_topk: int = flag(2, "Experts that each token visits.")
    moe_ffn_hidden_size: int | None = flag(None, "Width of an expert. Default: the MLP's.")
    moe_layer_freq: int | tuple[int, ...] = flag(1, "N: every Nth layer from 0 has experts. Or a list of 0 and 1.")
    moe_shared_expert_intermediate_size: int | None = flag(None, "Width of an MLP that every token visits too.")
    moe_router_load_balancing_type: Literal["aux_loss", "seq_aux_loss", "none"] = flag("aux_loss", "Balancing loss.")
    moe_aux_loss_coeff: float = flag(0.0, "Weight of the balancing loss.")
    moe_z_loss_coeff: float | None = flag(None, "Weight of the router's z-loss.")
    moe_router_pre_softmax: bool = flag(False, "Softmax over all experts, then the top k, not renormalised.")
    moe_router_score_function: Literal["softmax", "sigmoid"] = flag("softmax", "Turns router logits into scores.")
    moe_router_topk_scaling_factor: float | None = flag(None, "Multiply the chosen experts' weights by this.")
    moe_router_dtype: Literal["fp32", "fp64"] | None = flag(None, "Type of the router's product.")
    moe_router_enable_expert_bias: bool = flag(False, "Balance by a bias on the sigmoid scores that pick experts.")
    moe_router_bias_update_rate: float = flag(1e-3, "Step of that bias per iteration.")
    moe_expert_capacity_factor: float | None = flag(None, "Drop tokens past this multiple of an expert's fair share.")

    def has_experts(self, layer: int) -> bool:
        if self.num_experts is None:
            return False
        every = self.moe_layer_freq
        return layer % every == 0 if isinstance(every, int) else bool(every[layer])
