"""Qwen3-Next and Qwen3.5: Gated DeltaNet, and gated attention in every fourth layer. Norms store their gain minus 1."""

from megatron.checkpoint.hf import hybrid, rope
from megatron.checkpoint.hf.families.llama import DECODER, ROUTER
from megatron.checkpoint.hf.families.qwen import EXPERTS
from megatron.checkpoint.hf.family import Settings
from megatron.checkpoint.hf.hybrid import FULL, LAYER, LINEAR

THEIRS = r"model.layers.\1.linear_attn."


def _read(config: Settings) -> Settings:
    every = config["full_attention_interval"]
    types = [LINEAR if (layer + 1) % every else FULL for layer in range(config["num_hidden_layers"])]
    return hybrid.read_mixers(config, {LINEAR: "G"}, types) | rope.read_partial(rope.without_sections(config))


QWEN = DECODER.variant(
    "",
    names={
        **hybrid.delta_net_names(THEIRS),
        LAYER + r"delta_net\.conv_[qkv]": THEIRS + "conv1d",
        LAYER + r"delta_net\.norm": THEIRS + "norm",
        LAYER + r"delta_net\.out": THEIRS + "out_proj",
        LAYER + r"attention\.gate": r"model.layers.\1.self_attn.q_proj",
        LAYER + r"moe\.shared\.(\w+)": r"model.layers.\1.mlp.shared_expert.\2_proj",
        LAYER + r"moe\.shared_gate": r"model.layers.\1.mlp.shared_expert_gate",
    },
    keys={key: key for key in hybrid.DELTA_NET_KEYS},
    defaults=dict(
        zip(hybrid.DELTA_NET_KEYS, (16, 32, 128, 128, 4)),
        head_dim=256,
        num_key_value_heads=2,
        partial_rotary_factor=0.25,
        full_attention_interval=4,
    ),
    accepted={"attention_bias": (False, None)},
    readers=(_read,),
    writers=(rope.write_partial, lambda model, _: hybrid.write_mixers(model, LINEAR)),
    reads=("layer_types", "full_attention_interval"),
    harmless={"attn_output_gate": True, "output_gate_type": "swish", "use_sliding_window": False}
    | dict.fromkeys(("mamba_ssm_dtype", "mtp_*"), ...),
    flags={"apply_layernorm_1p": True, "qk_layernorm": True, "attention_output_gate": True},
    grouped={r".*\.self_attn\.q_proj\.weight": lambda model: model.num_attention_heads},
    untrained=r"mtp\..*",
)
SHARED_EXPERT: Settings = dict(
    keys={"shared_expert_intermediate_size": "moe_shared_expert_intermediate_size"},
    flags={"moe_shared_expert_gate": True},
)
QWEN3_NEXT = (
    QWEN.variant("", **EXPERTS)
    .variant("", **SHARED_EXPERT)
    .variant(
        "Qwen3NextForCausalLM",
        names={
            LAYER + r"delta_net\.[qkvz]": THEIRS + "in_proj_qkvz",
            LAYER + r"delta_net\.[ba]": THEIRS + "in_proj_ba",
        },
        defaults={"norm_topk_prob": True},
        grouped={r".*\.in_proj_(qkvz|ba)\.weight": lambda model: model.linear_num_key_heads},
    )
)
QWEN3_5 = QWEN.variant(
    "Qwen3_5ForCausalLM",
    names={LAYER + r"delta_net\.[qkv]": THEIRS + "in_proj_qkv", LAYER + r"delta_net\.([zba])": THEIRS + r"in_proj_\2"},
    defaults={"num_key_value_heads": 4},
    harmless={"mlp_only_layers": []},
)
QWEN3_5_MOE = QWEN3_5.variant("", **SHARED_EXPERT).variant(
    "Qwen3_5MoeForCausalLM",
    without=("intermediate_size",),
    keys=EXPERTS["keys"],
    defaults={"num_key_value_heads": 2},
    readers=(lambda config: {"ffn_hidden_size": config["moe_intermediate_size"]},),
    harmless=ROUTER | {"intermediate_size": ...},
)
