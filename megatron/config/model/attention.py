"""The flags of attention: its heads, its norms and its windows."""

from dataclasses import dataclass, replace
from typing import Literal

from megatron.config.effects import LOGITS, NOTHING, TENSORS, Effect
from megatron.config.flag import LARGEST_FLOAT, flag
from megatron.config.model.base import LARGEST_FACTOR, WIDEST
from megatron.config.model.mlp import MlpFlags
from megatron.config.model.patterns import parse_layer_pattern

HEAD_WIDTH = Effect("tensors", lambda m: m.head_width)
KV_HEADS = Effect("tensors", lambda m: m.kv_heads)
QKV_BIAS = Effect("tensors", when=lambda m: not m.bias)
WINDOW = Effect("logits", lambda m: any(m.window_of(i) is not None for i in range(m.num_layers)) and f"{m.window},0")
WINDOW_LAYERS = replace(
    LOGITS,
    meaning=lambda m: tuple(int(m.window_of(i) is not None) for i in range(m.num_layers)),
    when=lambda m: m.window is not None,
)
SCORES = replace(
    LOGITS,  # a damaged checkpoint's heads may have no width
    meaning=lambda m: m.attention_multiplier not in (None, max(m.head_width, 1) ** -0.5) and m.attention_multiplier,
)
QK_SCOPE = replace(TENSORS, when=lambda m: m.qk_layernorm)


@dataclass(frozen=True, kw_only=True)
class AttentionFlags(MlpFlags):
    num_attention_heads: int = flag(help="Query heads.", affects=TENSORS, least=1, most=2**14)
    kv_channels: int | None = flag(None, "Width of a head. Default: hidden / heads.", HEAD_WIDTH, least=1, most=WIDEST)
    group_query_attention: bool = flag(False, "Share keys and values among query heads.", KV_HEADS)
    num_query_groups: int = flag(1, "Key-value heads. Counts only with --group-query-attention.", KV_HEADS, least=1)
    add_qkv_bias: bool = flag(False, "Keep the query, key and value biases under --disable-bias-linear.", QKV_BIAS)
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
    attention_multiplier: float | None = flag(
        None,
        "Multiply attention scores by this. Default: 1 / sqrt(a head's width).",
        SCORES,
        above=0,
        most=LARGEST_FACTOR,
    )
    attention_dropout: float = flag(0.1, "Dropout on attention weights.", NOTHING, least=0, below=1)

    @property
    def attention_kind(self) -> str:
        """The kind of sublayer that attends, by the name of its module in megatron/spec/."""
        return "attention"

    @property
    def head_width(self) -> int:
        """The width of a query or a key."""
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def value_width(self) -> int:
        return self.head_width

    @property
    def score_scale(self) -> float:
        return self.attention_multiplier or self.head_width**-0.5

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @property
    def qkv_bias(self) -> bool:
        return self.bias or self.add_qkv_bias

    @property
    def window(self) -> int | None:
        """How many keys before itself a query sees, or None for all."""
        return self.window_size[0] if self.window_size and self.window_size[0] >= 0 else None

    def window_of(self, layer: int) -> int | None:
        if not (every := self.window_attn_skip_freq):
            return self.window
        return self.window if (every[layer % len(every)] if isinstance(every, tuple) else (layer + 1) % every) else None

    def grouped_heads(self) -> dict[str, tuple[int, int]]:
        """Returns each number of heads that TP cuts, by its flag, with the number of key heads that they read."""
        return {"--num-attention-heads": (self.num_attention_heads, self.kv_heads)}

    def problems(self) -> list[str]:
        found, heads = super().problems() + self._head_problems(), self.num_attention_heads
        if heads % self.kv_heads:
            fits = ", ".join(str(groups) for groups in range(1, heads + 1) if heads % groups == 0)
            found.append(f"--num-query-groups {self.kv_heads} must divide --num-attention-heads {heads}: use {fits}.")
        if self.window_size and self.window_size[1] > 0:
            found.append(f"A query sees no later key; write --window-size {self.window_size[0]},0.")
        if self.qk_layernorm and self.qk_layernorm_scope == "projection" and self.normalization != "RMSNorm":
            found.append("--qk-layernorm-scope projection needs --normalization RMSNorm; give that, or use head.")
        return found + self._list_problems("window_attn_skip_freq")

    def _head_problems(self) -> list[str]:
        heads, hidden = self.num_attention_heads, self.hidden_size
        if self.kv_channels is None and hidden % heads:
            return [
                f"--hidden-size {hidden} is not a multiple of --num-attention-heads {heads}; "
                "change one, or set a head's width with --kv-channels."
            ]
        return []
