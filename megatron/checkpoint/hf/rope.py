"""RoPE's settings in config.json as our flags, and back. We write the spelling that transformers 4 and 5 both read."""

import math

from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

LENGTH = "original_max_position_embeddings"
KEYS = ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor", LENGTH)
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, LENGTH: 8192}
COMMON = {"rope_type", "type", "rope_theta", "factor", "partial_rotary_factor", "finetuned", *LLAMA3}
OF_KIND = {
    "default": set(),
    "linear": set(),
    "llama3": set(),
    "yarn": {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    "longrope": {"attention_factor", "short_factor", "long_factor"},
}


def settings(config: Settings) -> Settings:
    """Returns the settings of a model with one RoPE.

    A length at the top level wins over theirs; a base or a share does not.
    """
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}  # before and from transformers 5
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return outer | rope | ({LENGTH: config[LENGTH]} if config.get(LENGTH) else {})


def kind_of(rope: Settings) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


def as_flags(rope: Settings, config: Settings) -> Settings:
    kind, longest = kind_of(rope), config["max_position_embeddings"]
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise Unsupported("partial_rotary_factor")
    if kind not in OF_KIND:
        raise Unsupported(f"rope_scaling of type {kind!r}")
    if odd := rope.keys() - COMMON - OF_KIND[kind]:
        raise Unsupported(f"{', '.join(sorted(odd))} among RoPE's settings")
    flags, rope = {"position_embedding_type": "rope", "rotary_base": rope["rope_theta"]}, {LENGTH: longest} | rope
    if kind == "default":
        return flags
    if kind == "linear":
        return flags | {"rotary_seq_len_interpolation_factor": rope["factor"]}
    if kind == "llama3":
        if any(rope.get(name) != value for name, value in LLAMA3.items()):
            raise Unsupported(f"rope_scaling {rope}")
        return flags | {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    factor = rope.get("factor") or longest / rope[LENGTH]
    flags |= {
        "position_embedding_type": kind,
        "yarn_original_max_position_embeddings": rope[LENGTH],
        "rope_attention_factor": rope.get("attention_factor"),
    }
    if kind == "yarn":
        return flags | _yarn_flags(rope, factor)
    divisors = {f"longrope_{key}": tuple(map(float, rope[key])) for key in ("short_factor", "long_factor")}
    return flags | divisors | {"rotary_scaling_factor": max(factor, 1.0)}


def _yarn_flags(rope: Settings, factor: float) -> Settings:
    flags = {
        "rotary_scaling_factor": factor,
        "yarn_beta_fast": rope.get("beta_fast") or 32.0,
        "yarn_beta_slow": rope.get("beta_slow") or 1.0,
        "no_yarn_correction_range_round_to_int": not rope.get("truncate", True),
        "mscale_all_dim": rope.get("mscale_all_dim") or 0.0,
    }
    # Megatron always scales by the ratio of the two; transformers only when both are given.
    if flags["mscale_all_dim"] and rope.get("mscale"):
        flags["mscale"] = rope["mscale"]
    elif flags["mscale_all_dim"] and rope.get("attention_factor") is None:
        flags["rope_attention_factor"] = 1 + 0.1 * math.log(max(factor, 1))
    return flags


def scaling(model: ModelConfig) -> Settings | None:
    if model.rope_kind in ("yarn", "longrope"):
        return _stretched(model)
    if model.use_rope_scaling:
        return {"rope_type": "llama3", "factor": float(model.rope_scaling_factor), **LLAMA3}
    if model.rotary_seq_len_interpolation_factor is not None:
        return {"rope_type": "linear", "factor": float(model.rotary_seq_len_interpolation_factor)}
    return None


def _stretched(model: ModelConfig) -> Settings:
    rope: Settings = {"rope_type": model.rope_kind, "factor": float(model.rotary_scaling_factor)}
    rope[LENGTH], derived = model.yarn_original_max_position_embeddings, True
    if model.rope_kind == "longrope":
        rope |= {"short_factor": [*model.longrope_short_factor], "long_factor": [*model.longrope_long_factor]}
    else:
        rope |= {"beta_fast": float(model.yarn_beta_fast), "beta_slow": float(model.yarn_beta_slow)}
        if model.no_yarn_correction_range_round_to_int:
            rope["truncate"] = False
        if model.mscale_all_dim:
            rope |= {"mscale": float(model.mscale), "mscale_all_dim": float(model.mscale_all_dim)}
        derived = bool(model.mscale) if model.mscale_all_dim else model.mscale == 1
    if model.rope_attention_factor is not None or not derived:
        rope["attention_factor"] = float(model.rope_magnitude)
    return rope


def read(config: Settings) -> Settings:
    return as_flags(settings(config), config)


def write(model: ModelConfig, _: MoEConfig) -> Settings:
    return {"rope_theta": float(model.rotary_base)} | ({"rope_scaling": scaled} if (scaled := scaling(model)) else {})


def read_partial(config: Settings) -> Settings:
    """Reads the settings of families whose RoPE may rotate only the first entries of each head."""
    rope = settings(config)
    share = rope.pop("partial_rotary_factor", None) or 1.0
    return as_flags(rope, config) | {"rotary_percent": share}


def _sections(config: Settings) -> Settings:
    """Returns the settings that deal RoPE's pairs to an image's axes. For text, all axes have the same position."""
    return {key: value for key, value in settings(config).items() if key in ("mrope_section", "mrope_interleaved")}


def without_sections(config: Settings) -> Settings:
    sections = _sections(config)
    return config | {"rope_scaling": {key: value for key, value in settings(config).items() if key not in sections}}


def with_sections(config: Settings, earlier: Settings) -> Settings:
    """Returns an export's config with the sections that the model came with."""
    if not (sections := _sections(earlier)):
        return config
    others = {key: value for key, value in config.items() if key != "rope_scaling"}
    return others | {"rope_parameters": {"rope_type": "default"} | settings(config) | sections}


def write_partial(model: ModelConfig, moe: MoEConfig) -> Settings:
    return write(model, moe) | {"partial_rotary_factor": float(model.rotary_percent)}


def read_by_layer(config: Settings, window_base: float) -> Settings:
    """Reads the RoPE of families whose windowed layers have a RoPE of their own.

    The older keys describe the other layers'.
    """
    nested = config.get("rope_parameters") or {}
    if odd := nested.keys() - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"{', '.join(sorted(odd))} in rope_parameters, in the place of a kind of layer")
    full = {"rope_theta": config["rope_theta"]} | (nested.get("full_attention") or {"rope_type": "default"})
    full |= config.get("rope_scaling") or {}
    if full.get("type", kind_of(full)) != kind_of(full) or full.get("truncate") is False:
        raise Unsupported(f"rope_scaling {full}, whose type or truncate transformers passes over in this family")
    share = {"partial_rotary_factor": config.get("partial_rotary_factor")}
    flags = as_flags(share | full, config)
    windowed = as_flags(share | {"rope_theta": window_base} | (nested.get("sliding_attention") or {}), config)
    base = windowed.pop("rotary_base")
    plain = windowed == {"position_embedding_type": "rope"}
    if not plain and windowed | {"rotary_base": flags["rotary_base"]} != flags:
        raise Unsupported("one RoPE scaling for windowed layers and another for the rest")
    return flags | {
        "window_rotary_base": None if base == flags["rotary_base"] else base,
        "no_window_rope_scaling": plain and kind_of(full) != "default",
    }


def write_by_layer(model: ModelConfig, moe: MoEConfig, implied_base: float) -> Settings:
    """The older keys give windowed layers plain RoPE at `implied_base`. Anything else needs the newer one too."""
    config, base = write(model, moe), float(model.window_rotary_base or model.rotary_base)
    scaled, plain = config.get("rope_scaling"), {"rope_type": "default"}
    if scaled:
        scaled.pop("truncate", None)  # transformers would round all the same
    windows_scaled = None if model.no_window_rope_scaling else scaled
    if windows_scaled or base != implied_base:
        config["rope_parameters"] = {
            "full_attention": (scaled or plain) | {"rope_theta": config["rope_theta"]},
            "sliding_attention": (windows_scaled or plain) | {"rope_theta": base},
        }
    return config
