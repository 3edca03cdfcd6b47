"""What the model is. No layout, split or kernel changes any of it."""

import ast
import math
from dataclasses import dataclass, replace
from typing import Literal

from megatron.config.effects import LOGITS, NOTHING, ORDER, TENSORS, Effect
from megatron.config.flag import LARGEST_FLOAT, flag, option

MOST_LAYERS = 10_000
WIDEST = 2**20
LONGEST = 2**26
LARGEST_FACTOR = 65504  # fp16's largest number

# Flags whose value alone does not say what they do. `m` has the fields and properties of this section and of moe.py's.
POSITIONS = Effect("tensors", lambda m: m.position_embedding_type == "learned_absolute" and m.max_position_embeddings)
MLP_WIDTH = Effect("tensors", lambda m: m.mlp_width, when=lambda m: not all(map(m.has_experts, range(m.num_layers))))
HEAD_WIDTH = Effect("tensors", lambda m: m.head_width)
KV_HEADS = Effect("tensors", lambda m: m.kv_heads)
QKV_BIAS = Effect("tensors", when=lambda m: not m.bias)
ACTIVATION = Effect("logits", lambda m: m.activation)
WINDOW = Effect("logits", lambda m: any(m.window_of(i) is not None for i in range(m.num_layers)) and f"{m.window},0")
ROPE = Effect("logits", when=lambda m: m.rope_kind)
ROPE_PAIRS = Effect("logits", when=lambda m: m.rope_kind and not m.multi_latent_attention)
INTERPOLATION = replace(ROPE, meaning=lambda m: m.rotary_seq_len_interpolation_factor or 1)
ROPE_FACTOR = Effect("logits", when=lambda m: ROPE.when(m) and m.use_rope_scaling)
WINDOW_LAYERS = replace(
    LOGITS,
    meaning=lambda m: tuple(int(m.window_of(i) is not None) for i in range(m.num_layers)),
    when=lambda m: m.window is not None,
)
ROPE_LAYERS = replace(ROPE, meaning=lambda m: tuple(int(not m.rotates(i)) for i in range(m.num_layers)))
WINDOW_ROPE = replace(LOGITS, when=lambda m: m.rope_kind and m.window is not None)
WINDOW_BASE = replace(
    WINDOW_ROPE, meaning=lambda m: m.window_rotary_base not in (None, m.rotary_base) and m.window_rotary_base
)
WINDOW_SCALING = replace(WINDOW_ROPE, meaning=lambda m: m.no_window_rope_scaling and m.scales_rope)
YARN = replace(LOGITS, when=lambda m: m.rope_kind == "yarn")
LONGROPE = replace(LOGITS, when=lambda m: m.rope_kind == "longrope")
STRETCHED = replace(LOGITS, when=lambda m: m.rope_kind in ("yarn", "longrope"))
MAGNITUDE = replace(
    ROPE,
    meaning=lambda m: (m.rope_magnitude, m.score_scale) if m.multi_latent_attention else m.rope_magnitude,
)
SCORES = replace(
    LOGITS,  # a damaged checkpoint's heads may have no width
    meaning=lambda m: m.attention_multiplier not in (None, max(m.head_width, 1) ** -0.5) and m.attention_multiplier,
)
GLU = replace(LOGITS, when=lambda m: m.gated)
QK_SCOPE = replace(TENSORS, when=lambda m: m.qk_layernorm)
PREDICTIONS = replace(TENSORS, meaning=lambda m: m.mtp_num_layers or False)
LATENT = replace(TENSORS, when=lambda m: m.multi_latent_attention)
LATENT_RANK = replace(LATENT, meaning=lambda m: m.q_lora_rank or False)
LATENT_ROPE = replace(LATENT, on="logits", meaning=lambda m: m.rope_kind)
LATENT_EPSILON = replace(
    LOGITS,
    meaning=lambda m: m.latent_norm_epsilon or m.norm_epsilon,
    when=lambda m: m.multi_latent_attention and m.qk_layernorm,
)

Activation = Literal["swiglu", "geglu", "quick_geglu", "squared_relu", "gelu_tanh", "gelu_erf"]
GATED = ("swiglu", "geglu", "quick_geglu")
ACTIVATIONS = (*GATED, "squared_relu", "openai_gelu")  # the flags that choose one


def parse_layer_pattern(text: str) -> int | tuple[int, ...]:
    """A period, or Megatron's list expression such as `([0]*3+[1]*58)`. The text is parsed, never evaluated."""

    def expand(node: ast.expr) -> list[int]:
        match node:
            case ast.Constant(value=0 | 1 as entry):
                return [1 if entry else 0]
            case ast.List(elts=parts):
                pattern = [entry for part in parts for entry in expand(part)]
            case ast.BinOp(left, ast.Add(), right):
                pattern = expand(left) + expand(right)
            case ast.BinOp(part, ast.Mult(), ast.Constant(value=int(times))) | ast.BinOp(
                ast.Constant(value=int(times)), ast.Mult(), part
            ):
                once = expand(part)
                pattern = once * min(times, MOST_LAYERS // max(len(once), 1) + 1)
            case _:
                raise SyntaxError
        if len(pattern) > MOST_LAYERS:
            raise ValueError(f"it lists more than {MOST_LAYERS:,} layers")
        return pattern

    try:
        tree = ast.parse(text.strip().strip("'\""), mode="eval").body
        if isinstance(tree, ast.Constant) and isinstance(tree.value, int) and tree.value > 0:
            return tree.value
        if isinstance(tree, ast.List | ast.BinOp):
            return tuple(expand(tree))
    except (SyntaxError, RecursionError, MemoryError):
        pass
    raise ValueError("give a period of 1 or more, or a list of 0 and 1 such as '[0]*3+[1]*9'")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Model"""

    num_layers: int = flag(
        help="Transformer layers.", affects=TENSORS, aliases=("--encoder-num-layers",), least=1, most=MOST_LAYERS
    )
    hidden_size: int = flag(help="Width of the residual stream.", affects=TENSORS, least=1, most=WIDEST)
    num_attention_heads: int = flag(help="Query heads.", affects=TENSORS, least=1, most=2**14)
    seq_length: int = flag(
        help="Tokens in a training sample.", affects=ORDER, aliases=("--encoder-seq-length",), least=1, most=LONGEST
    )
    max_position_embeddings: int = flag(
        help="Longest sequence that the model takes.", affects=POSITIONS, least=1, most=LONGEST
    )
    ffn_hidden_size: int | None = flag(
        None, "MLP width. Default: 4 x hidden, or about 8/3 x hidden with --swiglu.", MLP_WIDTH, least=1, most=WIDEST
    )
    kv_channels: int | None = flag(None, "Width of a head. Default: hidden / heads.", HEAD_WIDTH, least=1, most=WIDEST)
    group_query_attention: bool = flag(False, "Share keys and values among query heads.", KV_HEADS)
    num_query_groups: int = flag(1, "Key-value heads. Counts only with --group-query-attention.", KV_HEADS, least=1)
    qk_layernorm: bool = flag(False, "Normalise each query and key head; in latent attention, the latents.", TENSORS)
    qk_layernorm_scope: Literal["head", "projection"] = flag(
        "head", "What --qk-layernorm normalises at once: one head, or all of a token's, as in OLMo 2.", QK_SCOPE
    )
    clip_qkv: float | None = flag(
        None, "Clamp queries, keys and values to plus or minus this.", LOGITS, above=0, most=LARGEST_FLOAT
    )
    window_size: tuple[int, int] | None = flag(
        None, "LEFT,0: a query sees itself and the LEFT keys before it.", WINDOW, least=-1
    )
    window_attn_skip_freq: int | tuple[int, ...] | None = flag(
        None,
        "N: every Nth layer from 1 has no window. Or a list, where 1 is windowed.",
        WINDOW_LAYERS,
        parse=parse_layer_pattern,
    )
    attention_output_gate: bool = flag(False, "Multiply attention's output by a sigmoid of its input.", TENSORS)
    softmax_type: Literal["vanilla", "off-by-one", "learnable"] = flag(
        "vanilla", "A sink in each head's softmax: none, one with logit 0, or one with a trained logit.", TENSORS
    )
    multi_latent_attention: bool = flag(
        False, "Expand keys and values from a narrow latent, as DeepSeek does.", TENSORS
    )
    q_lora_rank: int | None = flag(
        None, "Width of the queries' latent, if they have one.", LATENT_RANK, least=0, most=WIDEST
    )
    kv_lora_rank: int = flag(32, "Width of the keys' and values' latent.", LATENT, least=1, most=WIDEST)
    qk_head_dim: int = flag(128, "Entries of a latent head's query and key without RoPE.", LATENT, least=1, most=WIDEST)
    qk_pos_emb_head_dim: int = flag(
        64, "Those with RoPE. All heads share this part of the key.", LATENT, least=1, most=WIDEST
    )
    v_head_dim: int = flag(128, "Width of a latent head's value.", LATENT, least=1, most=WIDEST)
    latent_norm_epsilon: float | None = flag(
        None, "Of the latents' norms. Default: --norm-epsilon.", LATENT_EPSILON, above=0
    )
    swiglu: bool = flag(False, "Gated MLP with SiLU.", TENSORS)
    geglu: bool = flag(False, "Gated MLP with the tanh form of GELU.", TENSORS)
    quick_geglu: bool = flag(False, "Gated MLP with x sigmoid(1.702 x).", TENSORS)
    glu_linear_offset: float = flag(
        0.0, "Added to what a gated MLP's gate multiplies.", GLU, least=-LARGEST_FACTOR, most=LARGEST_FACTOR
    )
    activation_func_clamp_value: float | None = flag(
        None,
        "Clamp an MLP's gate from above, and what it multiplies on both sides.",
        GLU,
        above=0,
        most=LARGEST_FACTOR,
    )
    squared_relu: bool = flag(False, "Squared ReLU in the MLP.", ACTIVATION)
    no_bias_gelu_fusion: bool = flag(False, "Exact (erf) GELU in place of the tanh form.", ACTIVATION)
    openai_gelu: bool = flag(False, "The tanh form of GELU, even without biases.", ACTIVATION)
    disable_bias_linear: bool = flag(False, "No biases in linear layers.", TENSORS)
    add_qkv_bias: bool = flag(False, "Keep the query, key and value biases under --disable-bias-linear.", QKV_BIAS)
    untie_embeddings_and_output_weights: bool = flag(False, "Give the output layer its own weights.", TENSORS)
    normalization: Literal["LayerNorm", "RMSNorm"] = flag("LayerNorm", "Kind of norm.", TENSORS)
    norm_placement: Literal["pre", "post", "both"] = flag(
        "pre",
        "A norm before attention and the MLP, after each and ahead of its residual sum, or both.",
        TENSORS,
    )
    norm_epsilon: float = flag(
        1e-5, "Epsilon inside the norm's root.", LOGITS, aliases=("--layernorm-epsilon",), above=0
    )
    apply_layernorm_1p: bool = flag(False, "Store each norm's gain minus 1.", TENSORS)
    apply_residual_connection_post_layernorm: bool = flag(False, "Take each residual from the norm's output.", LOGITS)
    embedding_multiplier: float = flag(1.0, "Multiply word embeddings by this.", LOGITS, above=0, most=LARGEST_FACTOR)
    residual_multiplier: float = flag(
        1.0, "Multiply each residual branch by this.", LOGITS, above=0, most=LARGEST_FACTOR
    )
    attention_multiplier: float | None = flag(
        None,
        "Multiply attention scores by this. Default: 1 / sqrt(a head's width).",
        SCORES,
        above=0,
        most=LARGEST_FACTOR,
    )
    logits_multiplier: float = flag(1.0, "Multiply the logits by this.", LOGITS, above=0, most=LARGEST_FACTOR)
    position_embedding_type: Literal["learned_absolute", "rope", "yarn", "longrope", "none"] = flag(
        "learned_absolute", "Positions. yarn and longrope are RoPE, stretched.", LOGITS
    )
    rotary_base: float = flag(
        10000, "Base of RoPE's frequencies.", ROPE, aliases=("--rotary-position-embeddings-theta",), above=1
    )
    rotary_percent: float = flag(1.0, "Share of each head that RoPE rotates.", ROPE_PAIRS, above=0, most=1)
    rotary_interleaved: bool = flag(False, "RoPE pairs neighbours, not entries half a head apart.", ROPE_PAIRS)
    rotary_seq_len_interpolation_factor: float | None = flag(
        None, "Divide RoPE's positions by this.", INTERPOLATION, above=0
    )
    use_rope_scaling: bool = flag(False, "Llama 3.1's scaling of RoPE's frequencies.", ROPE)
    rope_scaling_factor: float = flag(8.0, "Factor of --use-rope-scaling.", ROPE_FACTOR, above=0)
    no_rope_freq: int | tuple[int, ...] | None = flag(
        None,
        "N: every Nth layer from 1 has no RoPE. Or a list, where 1 is without.",
        ROPE_LAYERS,
        parse=parse_layer_pattern,
    )
    window_rotary_base: float | None = flag(
        None, "RoPE's base in windowed layers. Default: --rotary-base.", WINDOW_BASE, above=1
    )
    no_window_rope_scaling: bool = flag(
        False, "Windowed layers use plain RoPE, however the others stretch it.", WINDOW_SCALING
    )
    rope_type: Literal["rope", "yarn"] | None = flag(None, "Latent attention's positions. Default: yarn.", LATENT_ROPE)
    rotary_scaling_factor: float = flag(1.0, "How far YaRN or LongRoPE stretches the context.", YARN, above=0)
    yarn_original_max_position_embeddings: int = flag(
        4096,
        "The context before YaRN or LongRoPE.",
        STRETCHED,
        aliases=("--original-max-position-embeddings",),
        least=2,
    )
    yarn_beta_fast: float = flag(32.0, "YaRN keeps waves with more turns than this in that context.", YARN, above=0)
    yarn_beta_slow: float = flag(1.0, "YaRN stretches in full those with fewer turns than this.", YARN, above=0)
    no_yarn_correction_range_round_to_int: bool = flag(False, "Do not round the ends of YaRN's ramp.", YARN)
    mscale: float = flag(
        1.0,
        "YaRN multiplies cosines and sines by 1 + 0.1 x this x ln(stretch).",
        MAGNITUDE,
        least=0,
        most=LARGEST_FACTOR,
    )
    mscale_all_dim: float = flag(
        0.0,
        "The same, but it divides them; latent attention's scores are multiplied by its square.",
        MAGNITUDE,
        least=0,
        most=LARGEST_FACTOR,
    )
    rope_attention_factor: float | None = flag(
        None,
        "Multiply cosines and sines by this, in place of YaRN's or LongRoPE's own factor.",
        MAGNITUDE,
        above=0,
        most=LARGEST_FACTOR,
    )
    longrope_short_factor: tuple[float, ...] = flag((), "LongRoPE's divisor of each frequency.", LONGROPE, above=0)
    longrope_long_factor: tuple[float, ...] = flag(
        (), "The same for sequences longer than the original context.", LONGROPE, above=0
    )
    mtp_num_layers: int | None = flag(
        None,
        "Multi-token prediction: more layers, each trained to predict one token further.",
        PREDICTIONS,
        least=0,
        most=100,
    )
    mtp_loss_scaling_factor: float = flag(
        0.1, "Weight of the mean of their losses.", NOTHING, least=0, most=LARGEST_FACTOR
    )
    attention_dropout: float = flag(0.1, "Dropout on attention weights.", NOTHING, least=0, below=1)
    hidden_dropout: float = flag(0.1, "Dropout on embeddings and on each residual branch.", NOTHING, least=0, below=1)
    init_method_std: float = flag(0.02, "Standard deviation of initial weights.", NOTHING, above=0)
    embedding_init_method_std: float | None = flag(
        None, "The same for embeddings. Default: --init-method-std.", NOTHING, above=0
    )
    make_vocab_size_divisible_by: int = flag(
        128, "Round the tokenizer's size up to a multiple of this.", NOTHING, least=1, most=WIDEST
    )
    padded_vocab_size: int | None = flag(
        None, "Rows of the embedding. Default: the checkpoint's or tokenizer's.", TENSORS, least=1, most=2**26
    )

    @property
    def head_width(self) -> int:
        """Of queries and keys."""
        if self.multi_latent_attention:
            return self.qk_head_dim + self.qk_pos_emb_head_dim
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def value_width(self) -> int:
        return self.v_head_dim if self.multi_latent_attention else self.head_width

    @property
    def score_scale(self) -> float:
        stretch = self._yarn_scale(self.mscale_all_dim) ** 2 if self.multi_latent_attention else 1
        return self.attention_multiplier or stretch * self.head_width**-0.5

    @property
    def rope_kind(self) -> str | None:
        """rope, yarn, longrope or None. Latent attention's YaRN is plain RoPE until a flag stretches it."""
        if self.multi_latent_attention:
            stretched = self.rotary_scaling_factor != 1 or self.rope_attention_factor
            return "yarn" if stretched and self.rope_type != "rope" else "rope"
        return None if self.position_embedding_type in ("learned_absolute", "none") else self.position_embedding_type

    @property
    def scales_rope(self) -> bool:
        return self.rope_kind != "rope" or self.use_rope_scaling or (self.rotary_seq_len_interpolation_factor or 1) != 1

    @property
    def rotated_width(self) -> int:
        return self.qk_pos_emb_head_dim if self.multi_latent_attention else int(self.head_width * self.rotary_percent)

    @property
    def rope_magnitude(self) -> float:
        """Of cosines and sines."""
        if self.rope_kind == "yarn":
            return self.rope_attention_factor or self._yarn_scale(self.mscale) / self._yarn_scale(self.mscale_all_dim)
        if self.rope_kind == "longrope":
            stretch = math.log(max(self.rotary_scaling_factor, 1), self.yarn_original_max_position_embeddings)
            return self.rope_attention_factor or math.sqrt(1 + stretch)
        return 1.0

    def _yarn_scale(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.rotary_scaling_factor, 1))

    def rotates(self, layer: int) -> bool:
        if not (self.rope_kind and (every := self.no_rope_freq)):
            return self.rope_kind is not None
        return not every[layer % len(every)] if isinstance(every, tuple) else (layer + 1) % every > 0

    def window_of(self, layer: int) -> int | None:
        if not (every := self.window_attn_skip_freq):
            return self.window
        return self.window if (every[layer % len(every)] if isinstance(every, tuple) else (layer + 1) % every) else None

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
    def embeds_at_both_ends(self) -> bool:
        """Whether a pipeline's last stage holds the embedding too."""
        return self.tied or bool(self.mtp_num_layers)

    @property
    def window(self) -> int | None:
        """How many keys before itself a query sees, or None for all."""
        return self.window_size[0] if self.window_size and self.window_size[0] >= 0 else None

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    @property
    def activation(self) -> Activation:
        if self.swiglu:
            return "swiglu"
        if self.geglu or self.quick_geglu:
            return "geglu" if self.geglu else "quick_geglu"
        if self.squared_relu:
            return "squared_relu"
        return "gelu_tanh" if self.openai_gelu or (self.bias and not self.no_bias_gelu_fusion) else "gelu_erf"

    def problems(self) -> list[str]:
        found = []
        heads, hidden = self.num_attention_heads, self.hidden_size
        if self.multi_latent_attention:
            found += self._latent_problems()
        elif self.kv_channels is None and hidden % heads:
            found.append(
                f"--hidden-size {hidden} is not a multiple of --num-attention-heads {heads}; "
                "change one, or set a head's width with --kv-channels."
            )
        elif self.rope_kind:
            rotated = self.rotated_width
            if rotated == 0 or rotated % 2:
                found.append(
                    f"RoPE rotates pairs, but --rotary-percent {self.rotary_percent} of a head of width "
                    f"{self.head_width} is {rotated} entries; choose a --kv-channels or share that makes it even."
                )
        if heads % self.kv_heads:
            fits = ", ".join(str(groups) for groups in range(1, heads + 1) if heads % groups == 0)
            found.append(f"--num-query-groups {self.kv_heads} must divide --num-attention-heads {heads}: use {fits}.")
        if self.mlp_width == 0:
            found.append(f"--swiglu at --hidden-size {hidden} rounds the MLP's width to 0; give --ffn-hidden-size.")
        if self.seq_length > self.max_position_embeddings:
            found.append(
                f"--seq-length {self.seq_length} is above --max-position-embeddings {self.max_position_embeddings}; "
                "raise the second."
            )
        if self.window_size and self.window_size[1] > 0:
            found.append(f"A query sees no later key; write --window-size {self.window_size[0]},0.")
        if self.norm_placement == "post" and self.apply_residual_connection_post_layernorm:
            found.append(
                "--apply-residual-connection-post-layernorm reads the norm before each branch, which "
                "--norm-placement post leaves out; a model has one or the other."
            )
        if len(chosen := [option(name) for name in ACTIVATIONS if getattr(self, name)]) > 1:
            found.append(f"{' and '.join(chosen)} each choose the MLP's activation; keep one.")
        if self.qk_layernorm and self.qk_layernorm_scope == "projection" and self.normalization != "RMSNorm":
            found.append("--qk-layernorm-scope projection needs --normalization RMSNorm; give that, or use head.")
        for name in ("window_attn_skip_freq", "no_rope_freq"):
            if isinstance(pattern := getattr(self, name), tuple) and len(pattern) != self.num_layers:
                found.append(f"{option(name)} lists {len(pattern)} layers, but --num-layers is {self.num_layers}.")
        if self.mtp_num_layers and self.position_embedding_type == "learned_absolute":
            found.append("--mtp-num-layers cannot shift learned positions; use --position-embedding-type rope or none.")
        return found + self._stretch_problems()

    def _stretch_problems(self) -> list[str]:
        found, kind, pairs = [], self.rope_kind, self.rotated_width // 2
        if self.rope_type == "yarn" and not self.multi_latent_attention:
            found.append("--rope-type is for --multi-latent-attention; use --position-embedding-type yarn.")
        for name in ("use_rope_scaling", "rotary_seq_len_interpolation_factor"):
            if kind in ("yarn", "longrope") and getattr(self, name):
                found.append(f"{option(name)} stretches RoPE, and so does {kind}; keep one.")
        if kind == "yarn" and self.yarn_beta_fast < self.yarn_beta_slow:
            found.append("--yarn-beta-fast must be at least --yarn-beta-slow; 32 and 1 are usual.")
        for name in ("longrope_short_factor", "longrope_long_factor"):
            if kind == "longrope" and (count := len(getattr(self, name))) != pairs:
                found.append(f"{option(name)} needs one number for each of RoPE's {pairs} pairs, and has {count}.")
        return found

    def _latent_problems(self) -> list[str]:
        clashes = {
            "--group-query-attention": self.kv_heads != self.num_attention_heads,
            "--attention-output-gate": self.attention_output_gate,
            "--clip-qkv": self.clip_qkv,
            "--add-qkv-bias": self.add_qkv_bias,
            "--no-rope-freq": self.no_rope_freq,
            "--rotary-percent": self.rotary_percent != 1,
            "--qk-layernorm-scope": self.qk_layernorm_scope != "head",
        }
        found = [
            f"--multi-latent-attention cannot take {name}; a model has one or the other."
            for name in clashes
            if clashes[name]
        ]
        if self.position_embedding_type != "rope":
            found.append(
                "--multi-latent-attention needs --position-embedding-type rope; --rotary-scaling-factor adds YaRN."
            )
        if self.qk_pos_emb_head_dim % 2:
            found.append(f"RoPE rotates pairs, but --qk-pos-emb-head-dim is {self.qk_pos_emb_head_dim}; make it even.")
        return found
