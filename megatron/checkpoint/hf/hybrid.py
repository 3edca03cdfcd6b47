"""What the hybrid families share: their lists of layers, and the settings and tensors of each recurrent sublayer."""

import math

from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.config.model import ModelConfig

LAYER = r"layers\.(\d+)\."
FULL, LINEAR = "full_attention", "linear_attention"
OLDER_NAMES = {"attention": FULL, "mamba": LINEAR}
DELTA_NET_KEYS = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)
MAMBA_INPUTS = {r".*\.in_proj\.weight": ("z", "x", "b", "c", "dt")}


def symbols_of(types: list[str], symbols: dict[str, str], layers: int) -> str:
    """Returns the pattern for a config's list of layers. `symbols` has each type of layer that its family knows."""
    types = [OLDER_NAMES.get(each, each) for each in types]
    if odd := [each for each in types if each not in symbols]:
        raise Unsupported(f"layers of type {odd[0]!r}")
    if len(types) != layers:
        raise Unsupported(f"{len(types)} layer_types for {layers} layers")
    return "".join(symbols[each] for each in types)


def read_mixers(config: Settings, symbols: dict[str, str], default: list[str]) -> Settings:
    """`default` is the list of layers that `transformers` takes if the config has none."""
    types = config.get("layer_types") or default
    return {"layer_mixers": symbols_of(types, {FULL: "*", **symbols}, config["num_hidden_layers"])}


def write_mixers(model: ModelConfig, recurrent: str, attention: str = FULL) -> Settings:
    """An export is read back and compared, which finds a recurrent layer of another kind."""
    return {
        "layer_types": [attention if each in "*+" else recurrent for each in model.mixers or "*" * model.num_layers]
    }


def delta_net_names(prefix: str) -> dict[str, str]:
    return {
        LAYER + r"delta_net\.a_log\.weight": prefix + "A_log",
        LAYER + r"delta_net\.dt_bias\.weight": prefix + "dt_bias",
    }


def mamba_names(prefix: str) -> dict[str, str]:
    return {
        LAYER + r"mamba\.(?:z|x|b|c|dt)": prefix + "in_proj",
        LAYER + r"mamba\.conv_[xbc]": prefix + "conv1d",
        LAYER + r"mamba\.a_log\.weight": prefix + "A_log",
        LAYER + r"mamba\.dt_bias\.weight": prefix + "dt_bias",
        LAYER + r"mamba\.skip\.weight": prefix + "D",
        LAYER + r"mamba\.norm": prefix + "norm",
        LAYER + r"mamba\.out": prefix + "out_proj",
    }


def check_steps(limit: list[object] | None) -> None:
    """Refuses a limit that would clamp Mamba's steps. JSON has no infinity, so `transformers` has its own spelling."""
    low, high = limit or (0, math.inf)
    if low != 0 or high not in (math.inf, {"__float__": "Infinity"}):
        raise Unsupported(f"time_step_limit {limit!r}")
