"""Granite: Llama with multipliers on the embedding, the branches and the scores, and a divisor of the logits.

Granite 4 has the same multipliers. Its layer is Mamba-2 or attention, and then an MLP that may have experts beside it.
"""

from megatron.checkpoint.hf import hybrid, rope
from megatron.checkpoint.hf.families.llama import DECODER, LLAMA, ROUTER
from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.checkpoint.hf.hybrid import LAYER, LINEAR
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier")

MULTIPLIED: Settings = dict(
    keys={key: key for key in MULTIPLIERS},
    defaults=dict.fromkeys((*MULTIPLIERS, "logits_scaling"), 1.0),
    readers=(lambda config: {"logits_multiplier": 1 / config["logits_scaling"]},),
    writers=(
        lambda model, _: {"attention_multiplier": model.score_scale, "logits_scaling": 1 / model.logits_multiplier},
    ),
    reads=("logits_scaling",),
)
GRANITE = LLAMA.variant("GraniteForCausalLM", **MULTIPLIED)

THEIRS = r"model.layers.\1."


def _read_mixers(config: Settings) -> Settings:
    hybrid.check_steps(config.get("time_step_limit"))
    rotates = config.get("position_embedding_type") == "rope"
    return {
        **hybrid.read_mixers(config, {LINEAR: "M"}, [LINEAR] * config["num_hidden_layers"]),
        **(rope.read(config) if rotates else {"position_embedding_type": "none"}),
        "mamba_num_heads": config["mamba_n_heads"],
        "mamba_num_groups": config["mamba_n_groups"],
        "mamba_head_dim": config["mamba_expand"] * config["hidden_size"] // config["mamba_n_heads"],
        "gated_norm_epsilon": config["rms_norm_eps"],
    }


def _write_mixers(model: ModelConfig, moe: MoEConfig) -> Settings:
    heads, groups, expand = 1, 1, 1  # transformers checks them even if no layer is Mamba
    if "M" in model.symbols:
        heads, groups = model.mamba_heads, model.mamba_num_groups
        expand = heads * model.mamba_head_dim // model.hidden_size
    return {
        **hybrid.write_mixers(model, "mamba", "attention"),
        **rope.write(model, moe),
        "position_embedding_type": "rope" if model.rope_kind else "nope",
        "mamba_n_heads": heads,
        "mamba_n_groups": groups,
        "mamba_expand": expand,
        "mamba_d_head": expand * model.hidden_size // heads,
    }


def _uneven_mamba(model: ModelConfig) -> str | None:
    uneven = "M" in model.symbols and model.mamba_heads * model.mamba_head_dim % model.hidden_size
    return "needs Mamba heads that add up to a multiple of --hidden-size" if uneven else None


def _read_mlps(config: Settings) -> Settings:
    if not (shared := config["shared_intermediate_size"]):
        raise Unsupported("experts without a shared one")
    if not config["num_local_experts"]:
        return {"ffn_hidden_size": shared}
    return {
        "ffn_hidden_size": config["intermediate_size"],
        "num_experts": config["num_local_experts"],
        "moe_router_topk": config["num_experts_per_tok"],
        "moe_shared_expert_intermediate_size": shared,
    }


def _write_mlps(model: ModelConfig, moe: MoEConfig) -> Settings:
    return {
        "intermediate_size": moe.moe_ffn_hidden_size or model.mlp_width,
        "shared_intermediate_size": moe.moe_shared_expert_intermediate_size if moe.num_experts else model.mlp_width,
        "num_local_experts": moe.num_experts or 0,
        "num_experts_per_tok": moe.moe_router_topk if moe.num_experts else 0,
    }


GRANITE_HYBRID = DECODER.variant("", **MULTIPLIED).variant(
    "GraniteMoeHybridForCausalLM",
    names={
        **hybrid.mamba_names(THEIRS + "mamba."),
        LAYER + r"(?:mlp|moe\.shared)\.(?:gate|up)": THEIRS + "shared_mlp.input_linear",
        LAYER + r"(?:mlp|moe\.shared)\.down": THEIRS + "shared_mlp.output_linear",
        LAYER + r"moe\.router": THEIRS + "block_sparse_moe.router.layer",
        LAYER + r"moe\.experts\.\d+\.(?:gate|up)": THEIRS + "block_sparse_moe.input_linear",
        LAYER + r"moe\.experts\.\d+\.down": THEIRS + "block_sparse_moe.output_linear",
    },
    without=("intermediate_size",),
    keys={"mamba_d_state": "mamba_state_dim", "mamba_d_conv": "mamba_conv_kernel_dim"},
    defaults=dict(
        mamba_n_heads=128,
        mamba_n_groups=1,
        mamba_d_state=256,
        mamba_d_conv=4,
        mamba_expand=2,
        num_local_experts=8,
        num_experts_per_tok=2,
        shared_intermediate_size=1024,
    ),
    accepted={"attention_bias": (False, None), "mamba_proj_bias": (False, None), "mamba_conv_bias": (True,)},
    readers=(_read_mixers, _read_mlps),
    writers=(_write_mixers, _write_mlps),
    reads=(
        *("layer_types", "position_embedding_type", "time_step_limit"),
        *("mamba_n_heads", "mamba_n_groups", "mamba_expand", "mamba_d_head"),
        *("intermediate_size", "shared_intermediate_size", "num_local_experts", "num_experts_per_tok"),
    ),
    aliases={"layers_block_type": "layer_types"},
    harmless=ROUTER | {"mamba_chunk_size": ..., "init_method": ..., "normalization_function": "rmsnorm"},
    rejects=(_uneven_mamba,),
    stacked=r".*\.block_sparse_moe\.(in|out)put_linear\.weight",
    orders=hybrid.MAMBA_INPUTS,
)
