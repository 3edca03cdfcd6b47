"""DeepSeek-V2 and V3: latent attention, and experts chosen within groups. Moonlight and Kimi K2 are V3's family.

The layers of multi-token prediction follow the others, under the next numbers.
"""

from collections.abc import Callable

from megatron.checkpoint.hf import rope
from megatron.checkpoint.hf.families.llama import DECODER, ROUTER
from megatron.checkpoint.hf.family import Family, Settings, Unsupported, uneven_heads
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

LATENT_EPSILON = 1e-6  # whatever rms_norm_eps is
GROUP_SCORE = 2  # experts
DEPTHS = "num_nextn_predict_layers"


def _read_attention(config: Settings) -> Settings:
    rotated = config["qk_rope_head_dim"]
    for key, width in {"head_dim": rotated, "qk_head_dim": config["qk_nope_head_dim"] + rotated}.items():
        if config.get(key) not in (None, width):
            raise Unsupported(f"{key} {config[key]!r}, where qk_nope_head_dim and qk_rope_head_dim give {width}")
    flags = rope.read(config)
    if (kind := flags["position_embedding_type"]) == "longrope":
        raise Unsupported("LongRoPE with latent attention")
    epsilon = None if config["rms_norm_eps"] == LATENT_EPSILON else LATENT_EPSILON
    return flags | {"position_embedding_type": "rope", "rope_type": kind, "latent_norm_epsilon": epsilon}


def _read_experts(config: Settings, router: Callable[[Settings], Settings]) -> Settings:
    layers, dense = config["num_hidden_layers"], config["first_k_dense_replace"]
    if dense >= layers:
        return {"num_experts": None}
    return router(config) | {
        "moe_layer_freq": tuple(int(layer >= dense) for layer in range(layers)) if dense else 1,
        "moe_shared_expert_intermediate_size": config["n_shared_experts"] * config["moe_intermediate_size"] or None,
        "moe_router_dtype": "fp32",
    }


def _read_groups(config: Settings, scored: int) -> Settings:
    """A group's score is the sum of its best `scored` experts."""
    if (kept := config["topk_group"]) == config["n_group"]:
        return {}
    return {
        "moe_router_num_groups": config["n_group"],
        "moe_router_group_topk": kept,
        "moe_router_group_score_topk": None if config["num_experts_per_tok"] // kept == scored else scored,
    }


def read_sigmoid_router(config: Settings) -> Settings:
    if bool(config["norm_topk_prob"]) != ((topk := config["num_experts_per_tok"]) > 1):
        raise Unsupported(f"norm_topk_prob {config['norm_topk_prob']!r} with num_experts_per_tok {topk}")
    flags = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    return flags | _read_groups(config, GROUP_SCORE)


def _read_softmax_router(config: Settings) -> Settings:
    if (method := config["topk_method"]) not in ("greedy", "group_limited_greedy"):
        raise Unsupported(f"topk_method {method!r}")
    return {"moe_router_pre_softmax": True} | ({} if method == "greedy" else _read_groups(config, 1))


def dense_layers(model: ModelConfig, moe: MoEConfig) -> int:
    """Returns the number of layers before the first that has experts."""
    return next(filter(moe.has_experts, range(model.num_layers)), model.num_layers)


def shared_experts(model: ModelConfig, moe: MoEConfig) -> int:
    """Returns the shared expert's width as a number of routed experts."""
    return (moe.moe_shared_expert_intermediate_size or 0) // (moe.moe_ffn_hidden_size or model.mlp_width)


def _write_experts(model: ModelConfig, moe: MoEConfig) -> Settings:
    groups, kept, _ = moe.expert_groups or (1, 1, None)
    return {
        "first_k_dense_replace": dense_layers(model, moe),
        "n_routed_experts": moe.num_experts or moe.moe_router_topk,
        "n_shared_experts": shared_experts(model, moe),
        "routed_scaling_factor": float(moe.moe_router_topk_scaling_factor or 1),
        "n_group": groups,
        "topk_group": kept,
    }


def _empty_shared_experts(config: Settings) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of an absent shared expert, which transformers builds with width 0."""
    hidden, last = config["hidden_size"], config["num_hidden_layers"] + (config.get(DEPTHS) or 0)
    layers = () if config["n_shared_experts"] else range(config["first_k_dense_replace"], last)
    shapes = {"gate": (0, hidden), "up": (0, hidden), "down": (hidden, 0)}
    return {f"model.layers.{i}.mlp.shared_experts.{x}_proj.weight": shapes[x] for i in layers for x in shapes}


def _with_experts(
    family: Family, router: Callable[[Settings], Settings], respell: Callable[[Settings], Settings] = dict
) -> Family:
    return family.variant(
        "",
        names={r"layers\.(\d+)\.moe\.shared\.(\w+)": r"model.layers.\1.mlp.shared_experts.\2_proj"},
        keys={
            "n_routed_experts": "num_experts",
            "num_experts_per_tok": "moe_router_topk",
            "moe_intermediate_size": "moe_ffn_hidden_size",
            "routed_scaling_factor": "moe_router_topk_scaling_factor",
        },
        accepted={"moe_layer_freq": (1,)},
        readers=(lambda config: _read_experts(respell(config), router),),
        writers=(_write_experts,),
        reads=("first_k_dense_replace", "n_shared_experts", "n_group", "topk_group"),
        harmless=ROUTER | dict.fromkeys(("auto_map", "ep_size", "aux_loss_alpha", "seq_aux"), ...),
        zeros=(lambda config: _empty_shared_experts(respell(config)),),
    )


def with_sigmoid_experts(family: Family, respell: Callable[[Settings], Settings] = dict) -> Family:
    """Adds V3's experts and its multi-token prediction. `respell` turns the family's config into V3's."""
    return _with_experts(family, read_sigmoid_router, respell).variant(
        "",
        names={
            r"layers\.(\d+)\.moe\.router\.expert_bias": r"model.layers.\1.mlp.gate.e_score_correction_bias",
            r"layers\.(\d+)\.(e)mbedding_norm": r"model.layers.\1.\2norm",
            r"layers\.(\d+)\.(h)idden_norm": r"model.layers.\1.\2norm",
            r"layers\.(\d+)\.join": r"model.layers.\1.eh_proj",
            r"layers\.(\d+)\.final_norm": r"model.layers.\1.shared_head.norm",
        },
        # The model's own code reads these two. transformers computes only these values.
        accepted={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
        readers=(lambda config: {"mtp_num_layers": config[DEPTHS] or None},),
        writers=(lambda model, moe: {"norm_topk_prob": moe.moe_router_topk > 1, DEPTHS: model.mtp_num_layers or 0},),
        reads=("norm_topk_prob", DEPTHS),
        aliases={"num_local_experts": "n_routed_experts"},
        optional={DEPTHS: "eh_proj.weight"},
        folded=("moe_router_enable_expert_bias",),
    )


LATENT = DECODER.variant(
    "",
    names={
        r"layers\.(\d+)\.attention\.q_down": r"model.layers.\1.self_attn.q_a_proj",
        r"layers\.(\d+)\.attention\.kv_down": r"model.layers.\1.self_attn.kv_a_proj_with_mqa",
        r"layers\.(\d+)\.attention\.(q|kv)_norm": r"model.layers.\1.self_attn.\2_a_layernorm",
        r"layers\.(\d+)\.attention\.(q|kv)_up": r"model.layers.\1.self_attn.\2_b_proj",
    },
    without=("head_dim",),
    keys={
        **{key: key for key in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
        "qk_nope_head_dim": "qk_head_dim",
        "qk_rope_head_dim": "qk_pos_emb_head_dim",
    },
    defaults={"q_lora_rank": 1536},
    accepted={"attention_bias": (False, None), "rope_interleave": (True,)},
    readers=(_read_attention,),
    writers=(rope.write, lambda model, _: {"q_lora_rank": model.q_lora_rank or None}),
    nullable=("q_lora_rank",),
    reads=("head_dim", "qk_head_dim"),
    flags={"multi_latent_attention": True, "qk_layernorm": True},
)
DEEPSEEK_V3 = with_sigmoid_experts(LATENT).variant(
    "DeepseekV3ForCausalLM",
    defaults=dict(
        num_key_value_heads=128,
        first_k_dense_replace=3,
        n_shared_experts=1,
        n_group=8,
        topk_group=4,
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        num_nextn_predict_layers=1,
    ),
)
DEEPSEEK_V2 = _with_experts(LATENT, _read_softmax_router).variant(
    "DeepseekV2ForCausalLM",
    defaults=dict(first_k_dense_replace=0, n_shared_experts=2, routed_scaling_factor=1.0, topk_method="greedy"),
    # The model's own code reads the last two. transformers computes only these values.
    accepted={"mlp_bias": (False,), "scoring_func": ("softmax",), "norm_topk_prob": (False, None)},
    writers=(lambda _, moe: {"topk_method": "group_limited_greedy" if moe.expert_groups else "greedy"},),
    reads=("topk_method",),
    aliases={"num_experts": "n_routed_experts"},
    rejects=(uneven_heads,),
)
