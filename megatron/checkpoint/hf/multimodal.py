"""The text model inside a multimodal checkpoint: its part of config.json and of the tensors' names, out and back in."""

import re
from collections.abc import Iterable

from megatron.checkpoint.hf.family import Settings

# The model_type of each multimodal family, and that of its text model unless text_config names another.
TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# These name another family's class. `transformers` opens an export of them only under that family's model_type.
OTHER_NAMES = {"kimi_k2": "deepseek_v3"}
# Where the outer config has one of these, it holds for the text model.
OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id", "pad_token_id")
TEXT_PREFIX = re.compile(r"^(model\.language_model|language_model\.model|language_model(?!\.lm_head))\.")


def is_multimodal(config: Settings) -> bool:
    return config.get("model_type") in TEXT_TYPES


def text_config(config: Settings) -> Settings:
    """Returns the config of the text model alone, under the model_type by which we know its family."""
    if is_multimodal(config):
        outer = {key: config[key] for key in OUTER_KEYS if config.get(key) is not None}
        config = {"model_type": TEXT_TYPES[config["model_type"]]} | config["text_config"] | outer
    if config.get("model_type") in OTHER_NAMES:
        return config | {"model_type": OTHER_NAMES[config["model_type"]]}
    return config


def leaves_tying_to_files(config: Settings) -> bool:
    """Says whether `transformers` ties the head to the embedding exactly if the files have no head of their own.

    Mistral 3's outer config ties them by default, whatever its text model's says, and Mistral Small 3.1 has a head.
    """
    unsaid = config.get("model_type") == "mistral3" and "tie_word_embeddings" not in config
    return unsaid and not config["text_config"].get("tie_word_embeddings")


def whole_config(outer: Settings, text: Settings) -> Settings:
    """Returns the multimodal config `outer` with `text` as its text model."""
    stale = ("quantization_config", "dtype", "torch_dtype", "transformers_version", "_name_or_path", "auto_map")
    config = {key: value for key, value in outer.items() if key not in stale}
    config |= {key: text[key] for key in OUTER_KEYS if key in text and (key in config or key == "tie_word_embeddings")}
    return config | {"text_config": {key: value for key, value in text.items() if key != "architectures"}}


def text_name(name: str) -> str | None:
    """Returns the name that a multimodal model's tensor has in the text model alone, or None if it is not of that."""
    if name in ("lm_head.weight", "language_model.lm_head.weight"):
        return "lm_head.weight"
    return TEXT_PREFIX.sub("model.", name) if TEXT_PREFIX.match(name) else None


def module_name(config: Settings, name: str) -> str:
    """Returns the name of a text model's module in the model that `transformers` builds to generate text."""
    if config.get("model_type") in ("gemma3", "mistral3"):  # of the others it builds the text model alone
        return re.sub(r"^model\.", "model.language_model.", name)
    return name


def whole_name(name: str, others: Iterable[str]) -> str:
    """Undoes `text_name`. There are two spellings, and the names of the model's other tensors show which it has."""
    if any(other.startswith("model.") for other in others):
        return re.sub(r"^model\.", "model.language_model.", name)
    return f"language_model.{name}"
