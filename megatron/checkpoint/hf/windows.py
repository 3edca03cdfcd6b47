"""Sliding windows, on all layers or on some. Hugging Face's window counts the query itself."""

from collections.abc import Callable

from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

KEYS = ("sliding_window", "layer_types")
FULL, SLIDING = "full_attention", "sliding_attention"


def read(config: Settings, slides: Callable[[int], object]) -> Settings:
    """`slides` tells of a layer's index, for a config without layer_types."""
    layers, size = config["num_hidden_layers"], config["sliding_window"]
    kinds = config.get("layer_types") or [SLIDING if slides(layer) else FULL for layer in range(layers)]
    if odd := set(kinds) - {FULL, SLIDING}:
        raise Unsupported(f"layers of type {min(odd)!r}")
    if len(kinds) < layers:
        raise Unsupported(f"{len(kinds)} layer_types for {layers} layers")
    pattern = tuple(int(kind == SLIDING) for kind in kinds[:layers])
    if not size or not any(pattern):
        return {}
    return {"window_size": (size - 1, 0), "window_attn_skip_freq": None if all(pattern) else pattern}


def size(model: ModelConfig) -> int | None:
    return None if model.window is None else model.window + 1


def layer_types(model: ModelConfig) -> list[str]:
    return [FULL if model.window_of(layer) is None else SLIDING for layer in range(model.num_layers)]


def write(model: ModelConfig, _: MoEConfig) -> Settings:
    """Returns the config's keys for windows. A size is always given, since an unused window's mask is built too."""
    return {"sliding_window": size(model) or model.max_position_embeddings, "layer_types": layer_types(model)}
