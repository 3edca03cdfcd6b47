"""OLMo Hybrid: OLMo 2's layers, with their norms after the branches, among Gated DeltaNet layers with theirs before."""

from megatron.checkpoint.hf import hybrid, rope
from megatron.checkpoint.hf.families.olmo import OLMO
from megatron.checkpoint.hf.family import Settings
from megatron.checkpoint.hf.hybrid import FULL, LAYER, LINEAR
from megatron.checkpoint.pieces import Stored, join
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

THEIRS = r"model.layers.\1.linear_attn."


def _read(config: Settings) -> Settings:
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    types = [FULL if layer % 4 == 3 or layer == layers - 1 < 3 else LINEAR for layer in range(layers)]
    key_heads = config.get("linear_num_key_heads") or heads
    key_width = config.get("linear_key_head_dim") or int(0.75 * config["hidden_size"] / key_heads)
    rotates = rope.settings(config)["rope_theta"] is not None
    return {
        **hybrid.read_mixers(config, {LINEAR: "G"}, types),
        **(rope.read(config) if rotates else {"position_embedding_type": "none"}),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": config.get("linear_num_value_heads") or heads,
        "linear_key_head_dim": key_width,
        "linear_value_head_dim": config.get("linear_value_head_dim") or 2 * key_width,
    }


def _write(model: ModelConfig, moe: MoEConfig) -> Settings:
    positions = rope.write(model, moe) if model.rope_kind else {"rope_parameters": {"rope_theta": None}}
    return hybrid.write_mixers(model, LINEAR) | positions | {key: getattr(model, key) for key in hybrid.DELTA_NET_KEYS}


def _recut_convolutions(tensors: dict[str, Stored], model: ModelConfig) -> dict[str, Stored]:
    """`transformers` joins a layer's three convolutions, and saves them so or in equal thirds, whatever their sizes."""
    keys, found = model.linear_num_key_heads * model.linear_key_head_dim, dict(tensors)
    for layer in range(model.num_layers):
        joined, *names = (f"model.layers.{layer}.linear_attn.{x}conv1d.weight" for x in ("", "q_", "k_", "v_"))
        if parts := [found.pop(name) for name in (joined, *names) if name in found]:
            whole = join(parts)
            rows = (0, keys), (keys, keys), (2 * keys, whole.shape[0] - 2 * keys)
            found |= {name: whole.rows(*span) for name, span in zip(names, rows)}
    return found


def _one_kind(model: ModelConfig) -> str | None:
    return None if model.symbols >= {"G", "*"} else "needs both attention and Gated DeltaNet layers"


OLMO_HYBRID = OLMO.variant(
    "OlmoHybridForCausalLM",
    names={
        **hybrid.delta_net_names(THEIRS),
        LAYER + "attention_norm": r"model.layers.\1.attention_layer_norm",
        LAYER + "mlp_norm": r"model.layers.\1.feedforward_layer_norm",
        LAYER + r"delta_net\.([qkvab])": THEIRS + r"\2_proj",
        LAYER + r"delta_net\.z": THEIRS + "g_proj",
        LAYER + r"delta_net\.conv_([qkv])": THEIRS + r"\2_conv1d",
        LAYER + r"delta_net\.norm": THEIRS + "o_norm",
        LAYER + r"delta_net\.out": THEIRS + "o_proj",
    },
    keys={key: key for key in ("linear_conv_kernel_dim", "linear_allow_neg_eigval")},
    defaults={"rms_norm_eps": 1e-6, "linear_conv_kernel_dim": 4, "linear_allow_neg_eigval": True},
    readers=(_read,),
    writers=(_write,),
    reads=("layer_types", *hybrid.DELTA_NET_KEYS),
    harmless={"linear_a_log_*": ..., "linear_dt_*": ...},  # they only draw the initial values
    mends=(_recut_convolutions,),
    rejects=(_one_kind,),
    flags={"recurrent_pre_norm": True, "gated_norm_epsilon": 1e-5},
)
