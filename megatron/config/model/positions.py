"""The flags of positions: learned ones, RoPE, and the ways to stretch it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from megatron.config.effects import LOGITS, Effect
from megatron.config.flag import flag, option
from megatron.config.model.attention import AttentionFlags
from megatron.config.model.base import LARGEST_FACTOR, LONGEST, Idle
from megatron.config.model.patterns import parse_layer_pattern

# Fields that Megatron heeds in some kinds of model only.
STRETCH = ("rotary_scaling_factor", "mscale", "mscale_all_dim")
YARN_SHAPE = (
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "no_yarn_correction_range_round_to_int",
)
PLAIN_ROPE = ("use_rope_scaling", "rotary_seq_len_interpolation_factor")

ROPE = Effect("logits", when=lambda m: m.rope_kind)
ROPE_PAIRS = Effect("logits", when=lambda m: m.rope_kind and m.attention_kind == "attention")
INTERPOLATION = replace(ROPE, meaning=lambda m: m.rotary_seq_len_interpolation_factor or 1)
ROPE_FACTOR = Effect("logits", when=lambda m: ROPE.when(m) and m.use_rope_scaling)
ROPE_LAYERS = replace(ROPE, meaning=lambda m: tuple(int(not m.rotates(i)) for i in range(m.num_layers)))
WINDOW_ROPE = replace(LOGITS, when=lambda m: m.rope_kind and m.window is not None)
WINDOW_BASE = replace(
    WINDOW_ROPE, meaning=lambda m: m.window_rotary_base not in (None, m.rotary_base) and m.window_rotary_base
)
WINDOW_SCALING = replace(WINDOW_ROPE, meaning=lambda m: m.no_window_rope_scaling and m.scales_rope)
YARN = replace(LOGITS, when=lambda m: m.rope_kind == "yarn")
LONGROPE = replace(LOGITS, when=lambda m: m.rope_kind == "longrope")
STRETCHED = replace(LOGITS, when=lambda m: m.rope_kind in ("yarn", "longrope"))
QUERY_INTERVAL = replace(LOGITS, when=lambda m: m.query_scale_beta)
MAGNITUDE = replace(
    ROPE,
    meaning=lambda m: m.rope_magnitude if m.attention_kind == "attention" else (m.rope_magnitude, m.score_scale),
)


def unless_heeded(values: Mapping[str, Any], names: Iterable[str], why: str) -> dict[str, str]:
    """Returns these flags of RoPE with the reason why they are passed over, or none under --heed-rope-flags."""
    if values.get("heed_rope_flags"):
        return {}
    return dict.fromkeys(sorted(names), f"{why}; --heed-rope-flags applies it")


@dataclass(frozen=True, kw_only=True)
class PositionFlags(AttentionFlags):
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
    query_scale_beta: float = flag(
        0.0,
        "Multiply each query by 1 + this x ln(1 + the whole intervals before it in its example).",
        LOGITS,
        least=0,
        most=LARGEST_FACTOR,
    )
    query_scale_interval: int = flag(16384, "Tokens in each of those intervals.", QUERY_INTERVAL, least=1, most=LONGEST)

    @property
    def rope_kind(self) -> str | None:
        """Returns "rope", "yarn", "longrope" or None."""
        return None if self.position_embedding_type in ("learned_absolute", "none") else self.position_embedding_type

    @property
    def rotated_width(self) -> int:
        return int(self.head_width * self.rotary_percent)

    @property
    def scales_rope(self) -> bool:
        return self.rope_kind != "rope" or self.use_rope_scaling or (self.rotary_seq_len_interpolation_factor or 1) != 1

    @property
    def rope_magnitude(self) -> float:
        """Returns the factor on RoPE's cosines and sines."""
        if self.rope_kind == "yarn":
            return self.rope_attention_factor or self._yarn_scale(self.mscale) / self._yarn_scale(self.mscale_all_dim)
        if self.rope_kind == "longrope":
            stretch = math.log(max(self.rotary_scaling_factor, 1), self.yarn_original_max_position_embeddings)
            return self.rope_attention_factor or math.sqrt(1 + stretch)
        return 1.0

    @property
    def yarn_scales_scores(self) -> bool:
        """Says whether --mscale-all-dim acts on attention's scores too, whatever the kind of RoPE is."""
        return False

    @classmethod
    def unheeded(cls, args: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns the flags that Megatron Core does not read in the model that `args` describe."""
        if args.get("position_embedding_type") == "yarn":
            return (*PLAIN_ROPE, "rotary_percent")
        return (*STRETCH, *YARN_SHAPE)

    @classmethod
    def passed_over(cls, values: Mapping[str, Any]) -> dict[str, str]:
        """Returns the flags that would change this model here and not in Megatron, each with its reason."""
        if values.get("position_embedding_type") != "yarn":
            return {}
        return unless_heeded(values, PositionFlags.unheeded(values), "as in Megatron under YaRN")

    def _yarn_scale(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.rotary_scaling_factor, 1))

    def rotates(self, layer: int) -> bool:
        if not (self.rope_kind and (every := self.no_rope_freq)):
            return self.rope_kind is not None
        return not every[layer % len(every)] if isinstance(every, tuple) else (layer + 1) % every > 0

    def idle(self) -> list[Idle]:
        return [*super().idle(), (not self.query_scale_beta, "no --query-scale-beta", ["query_scale_interval"])]

    def problems(self) -> list[str]:
        found = super().problems() + self._list_problems("no_rope_freq")
        if self.mtp_num_layers and self.position_embedding_type == "learned_absolute":
            found.append("--mtp-num-layers cannot shift learned positions; use --position-embedding-type rope or none.")
        return found + self._stretch_problems()

    def _head_problems(self) -> list[str]:
        found, rotated = super()._head_problems(), self.rotated_width
        if not found and self.rope_kind and (rotated == 0 or rotated % 2):
            found.append(
                f"RoPE rotates pairs, but --rotary-percent {self.rotary_percent} of a head of width "
                f"{self.head_width} is {rotated} entries; choose a --kv-channels or share that makes it even."
            )
        return found

    def _stretch_problems(self) -> list[str]:
        found, kind, pairs = [], self.rope_kind, self.rotated_width // 2
        for name in ("use_rope_scaling", "rotary_seq_len_interpolation_factor"):
            if kind in ("yarn", "longrope") and getattr(self, name):
                found.append(f"{option(name)} stretches RoPE, and so does {kind}; keep one.")
        if kind == "yarn" and self.yarn_beta_fast < self.yarn_beta_slow:
            found.append("--yarn-beta-fast must be at least --yarn-beta-slow; 32 and 1 are usual.")
        for name in ("longrope_short_factor", "longrope_long_factor"):
            if kind == "longrope" and (count := len(getattr(self, name))) != pairs:
                found.append(f"{option(name)} needs one number for each of RoPE's {pairs} pairs, and has {count}.")
        return found
