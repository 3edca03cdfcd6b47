"""Which version of our format a checkpoint is written in, and which checkpoints this release can open.

A release that meets a model flag which it does not know would drop it, and load another model. So a checkpoint that
sets any flag or choice that version 3 did not have is of version 4, which lists those flags as `needs`. Every reader
of version 4 refuses a need that it lacks. A new flag therefore needs no edit here.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from megatron.checkpoint.pieces import Damaged
from megatron.config.flag import Flag, flags_of, option
from megatron.config.model import ModelConfig
from megatron.config.model.lora import LoraConfig
from megatron.config.moe import MoEConfig

VERSIONS = (1, 3, 4)

# What the readers of version 3 know. They are released, so these two tables never change.
FLAGS_OF_VERSION_3 = frozenset(
    """num_layers hidden_size num_attention_heads seq_length max_position_embeddings ffn_hidden_size kv_channels
    group_query_attention num_query_groups qk_layernorm qk_layernorm_scope clip_qkv window_size window_attn_skip_freq
    attention_output_gate softmax_type multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim
    v_head_dim latent_norm_epsilon swiglu geglu quick_geglu glu_linear_offset activation_func_clamp_value squared_relu
    no_bias_gelu_fusion openai_gelu disable_bias_linear add_qkv_bias untie_embeddings_and_output_weights normalization
    norm_placement norm_epsilon apply_layernorm_1p apply_residual_connection_post_layernorm embedding_multiplier
    residual_multiplier attention_multiplier logits_multiplier position_embedding_type rotary_base rotary_percent
    rotary_interleaved rotary_seq_len_interpolation_factor use_rope_scaling rope_scaling_factor no_rope_freq
    window_rotary_base no_window_rope_scaling rope_type rotary_scaling_factor yarn_original_max_position_embeddings
    yarn_beta_fast yarn_beta_slow no_yarn_correction_range_round_to_int mscale mscale_all_dim rope_attention_factor
    longrope_short_factor longrope_long_factor mtp_num_layers padded_vocab_size num_experts moe_router_topk
    moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_router_pre_softmax moe_router_score_function moe_router_topk_scaling_factor moe_router_num_groups
    moe_router_group_topk moe_router_group_score_topk moe_router_bias moe_router_enable_expert_bias""".split()  # noqa: SIM905
)
CHOICES_OF_VERSION_3 = {
    "qk_layernorm_scope": ("head", "projection"),
    "softmax_type": ("vanilla", "off-by-one", "learnable"),
    "normalization": ("LayerNorm", "RMSNorm"),
    "norm_placement": ("pre", "post", "both"),
    "position_embedding_type": ("learned_absolute", "rope", "yarn", "longrope", "none"),
    "rope_type": ("rope", "yarn"),
    "moe_router_score_function": ("softmax", "sigmoid"),
}


def model_flags() -> dict[str, Flag]:
    """Returns, by name, the flags that decide what a model computes."""
    declared = (*flags_of(ModelConfig), *flags_of(MoEConfig), *flags_of(LoraConfig))
    return {flag.name: flag for flag in declared if flag.affects is None or flag.affects.on != "nothing"}


def version_keys(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the manifest's `version` for a checkpoint with these flags, and its `needs` if it has any."""
    needs = []
    for name, flag in model_flags().items():
        value = flags.get(name, flag.default)
        new_choice = isinstance(value, str) and value not in CHOICES_OF_VERSION_3.get(name, ())
        if value != flag.default and (name not in FLAGS_OF_VERSION_3 or new_choice):
            needs.append(name)
    return {"version": 4, "needs": needs} if needs else {"version": 3}


def check_version(path: Path, version: int) -> None:
    if version not in VERSIONS:
        raise Damaged(
            f"{path} has format version {version}, and this release reads {', '.join(map(str, VERSIONS))}. "
            "Upgrade megatron-domino."
        )


def check_needs(path: Path, manifest: Mapping[str, Any]) -> None:
    known = model_flags()
    for name in manifest.get("needs", ()):
        flag, value = known.get(name), manifest["flags"][name]
        if flag is None or (get_origin(flag.type) is Literal and value not in get_args(flag.type)):
            raise Damaged(f"{path} has {option(name)} {value}, which this release lacks. Upgrade megatron-domino.")
