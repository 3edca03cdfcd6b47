"""EXAONE 4, with norms after the branches. If it has a window, only the windowed layers have RoPE."""

from megatron.checkpoint.hf import windows
from megatron.checkpoint.hf.families.llama import LLAMA_LIKE, POST_NORMS
from megatron.checkpoint.hf.family import Settings


def _read_windows(config: Settings) -> Settings:
    if config["sliding_window"] is None:
        return {}
    every = config["sliding_window_pattern"]  # a period, or letters for local and global layers, such as LLLG
    flags = windows.read(config, lambda i: every[i % len(every)] == "L" if isinstance(every, str) else (i + 1) % every)
    if not flags:
        return {"no_rope_freq": 1}
    slides = flags["window_attn_skip_freq"]
    return flags | {"no_rope_freq": tuple(1 - each for each in slides) if slides else None}


EXAONE4 = LLAMA_LIKE.variant(
    "Exaone4ForCausalLM",
    names=POST_NORMS,
    defaults={"num_key_value_heads": 32, "rms_norm_eps": 1e-5, "sliding_window": 4096, "sliding_window_pattern": 4},
    readers=(_read_windows,),
    writers=(lambda model, _: {"sliding_window": windows.size(model), "layer_types": windows.layer_types(model)},),
    reads=(*windows.KEYS, "sliding_window_pattern"),
    harmless={"cache_implementation": ...},
    flags={"norm_placement": "post", "qk_layernorm": True},
)
