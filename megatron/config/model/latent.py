"""The flags of latent attention, and what they change in those of attention and RoPE."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from megatron.config.effects import LOGITS, TENSORS
from megatron.config.flag import flag
from megatron.config.model.base import WIDEST, Idle
from megatron.config.model.positions import PLAIN_ROPE, YARN_SHAPE, PositionFlags, unless_heeded

# The fields that Megatron has too, and reads only under --multi-latent-attention.
MEGATRON_FIELDS = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type")

LATENT = replace(TENSORS, when=lambda m: m.multi_latent_attention)
LATENT_RANK = replace(LATENT, meaning=lambda m: m.q_lora_rank or False)
LATENT_ROPE = replace(LATENT, on="logits", meaning=lambda m: m.rope_kind)
LATENT_EPSILON = replace(
    LOGITS,
    meaning=lambda m: m.latent_norm_epsilon or m.norm_epsilon,
    when=lambda m: m.multi_latent_attention and m.qk_layernorm,
)


@dataclass(frozen=True, kw_only=True)
class LatentFlags(PositionFlags):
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
    rope_type: Literal["rope", "yarn"] | None = flag(None, "Latent attention's positions. Default: yarn.", LATENT_ROPE)

    @property
    def attention_kind(self) -> str:
        return "latent" if self.multi_latent_attention else super().attention_kind

    @property
    def head_width(self) -> int:
        return self.qk_head_dim + self.qk_pos_emb_head_dim if self.multi_latent_attention else super().head_width

    @property
    def value_width(self) -> int:
        return self.v_head_dim if self.multi_latent_attention else super().value_width

    @property
    def rotated_width(self) -> int:
        return self.qk_pos_emb_head_dim if self.multi_latent_attention else super().rotated_width

    @property
    def score_scale(self) -> float:
        if self.multi_latent_attention and not self.attention_multiplier:
            return self._yarn_scale(self.mscale_all_dim) ** 2 * super().score_scale
        return super().score_scale

    @property
    def rope_kind(self) -> str | None:
        """Latent attention's YaRN is plain RoPE until a flag stretches it."""
        if not self.multi_latent_attention:
            return super().rope_kind
        stretched = self.rotary_scaling_factor != 1 or self.rope_attention_factor
        return "yarn" if stretched and self.rope_type != "rope" else "rope"

    @property
    def yarn_scales_scores(self) -> bool:
        return self.multi_latent_attention

    @classmethod
    def unheeded(cls, args: Mapping[str, Any]) -> tuple[str, ...]:
        if args.get("multi_latent_attention"):
            return (*YARN_SHAPE, *PLAIN_ROPE, "no_rope_freq")
        return (*MEGATRON_FIELDS, *super().unheeded(args))

    @classmethod
    def passed_over(cls, values: Mapping[str, Any]) -> dict[str, str]:
        if not values.get("multi_latent_attention"):
            return super().passed_over(values)
        why = "as in Megatron under latent attention"
        names = set(cls.unheeded(values)) - {"yarn_original_max_position_embeddings"}  # read from Megatron Core 0.21
        return unless_heeded(values, names, why) | dict.fromkeys(("add_qkv_bias", "no_rope_freq"), why)

    def idle(self) -> list[Idle]:
        latent, own = self.multi_latent_attention, [*MEGATRON_FIELDS, "latent_norm_epsilon"]
        replaced = ["kv_channels", "rotary_interleaved", "no_fused_qkv", "muon_no_split_qkv"]
        return [
            *super().idle(),
            (not latent, "no --multi-latent-attention", own),
            (latent, "--multi-latent-attention", replaced),
            (not self.qk_layernorm, "no --qk-layernorm", ["latent_norm_epsilon"]),
        ]

    def problems(self) -> list[str]:
        found = super().problems()
        if self.rope_type == "yarn" and not self.multi_latent_attention:
            found.append("--rope-type is for --multi-latent-attention; use --position-embedding-type yarn.")
        return found

    def _head_problems(self) -> list[str]:
        if not self.multi_latent_attention:
            return super()._head_problems()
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
