"""Hugging Face's config.json as our model flags, and back.

Whatever one side has and the other cannot compute is refused by name: a model that loads and gives other logits is
worse than none. Every key is used, or is known to be harmless, or is named to the user.

An export is read back and compared with the model, so a flag that no table knows stops it too.
"""

import math
from dataclasses import asdict
from fnmatch import fnmatchcase

from megatron.checkpoint.compare import Meanings, differences
from megatron.checkpoint.hf import rope
from megatron.checkpoint.hf.families import FAMILIES
from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.checkpoint.hf.lacking import lacking
from megatron.checkpoint.hf.multimodal import OTHER_NAMES, TEXT_TYPES, text_config
from megatron.checkpoint.hf.quantized import method_of
from megatron.config.effects import meanings
from megatron.config.flag import flags_of, option, quoted
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.errors import UserError

COUNTS = ("num_layers", "num_experts", "moe_router_topk")  # loops run over these
# Of every family: what the flags take, what must be absent or plain, and what changes neither logits nor training.
USED = ("model_type", "architectures", "vocab_size", "tie_word_embeddings", "quantization_config")
PLAIN: Settings = {
    "is_causal": (True,),
    "per_layer_config": (None, {}),
    "pruned_heads": (None, {}),
}
ABOUT_THE_FILES = ("_name_or_path", "transformers_version", "torch_dtype", "dtype", "auto_map", "tokenizer_class")
HARMLESS: Settings = dict.fromkeys(
    """*_token_id _name_or_path _from_model_config transformers* torch_dtype dtype tokenizer_class initializer_range
    use_cache output_attentions output_hidden_states output_past return_dict gradient_checkpointing id2label label2id
    _num_labels task_specific_params chunk_size_feed_forward _attn_implementation* do_sample temperature top_k top_p
    max_length repetition_penalty unsloth_*""".split(),  # noqa: SIM905
    ...,
) | {"is_encoder_decoder": False, "add_cross_attention": False}


def flags_from_config(config: Settings) -> Settings:
    config = text_config(config)
    if (family := FAMILIES.get(config.get("model_type", ""))) is None:
        needs = f"it needs {features}; " if (features := lacking(config)) else ""
        known = [*FAMILIES, *(name for name, text in (OTHER_NAMES | TEXT_TYPES).items() if text in FAMILIES)]
        way = f"The families that load are {', '.join(sorted(known))}."
        raise Unsupported(f"model_type {config.get('model_type')!r} ({needs}we do not read this family)", way)
    method_of(config)
    accepted = PLAIN | family.accepted
    config = family.defaults | {key: values[0] for key, values in accepted.items()} | config
    config |= {key: config[alias] for alias, key in family.aliases.items() if alias in config}
    for key in (key for key, values in accepted.items() if config[key] not in values):
        raise Unsupported(f"{key} {config[key]!r}")
    keys = family.keys | {"vocab_size": "padded_vocab_size"}
    whole = {each.name for section in (ModelConfig, MoEConfig) for each in flags_of(section) if each.type is int}
    for key, name in keys.items():
        most = 10**4 if name in COUNTS else 10**9
        given = config[key] is not None or key == "vocab_size"
        if name in whole and given and (type(config[key]) is not int or not 1 <= config[key] <= most):
            raise Unsupported(f"{key} {config[key]!r} (not a whole number from 1 to {most:,})")
    flags = family.flags | {name: config[key] for key, name in keys.items()}
    for read in family.readers:
        flags |= read(config)
    for each in (*flags_of(ModelConfig), *flags_of(MoEConfig)):
        value = flags.get(each.name, 0)
        amount = isinstance(value, int | float) and 0 <= value < math.inf
        if each.type in (int, float) and not each.parse and not (amount or value is each.default is None):
            raise Unsupported(f"{value!r} in the place of {each.option}")
    untied = not config.get("tie_word_embeddings", False)
    return flags | {"seq_length": flags["max_position_embeddings"], "untie_embeddings_and_output_weights": untied}


def _unused(config: Settings) -> Settings:
    family = FAMILIES[config["model_type"]]
    used = {*USED, *PLAIN, *family.keys, *family.accepted, *family.reads, *family.aliases}
    return {key: value for key, value in config.items() if key not in used}


def ignored_settings(config: Settings) -> list[str]:
    """Returns the settings that may change the model or its training in `transformers`, and that we ignore."""
    config = text_config(config)
    family = FAMILIES[config["model_type"]]
    harmless = HARMLESS | family.harmless
    ours = _written(config["model_type"], *model_of(config))  # such as GPT-2's embd_pdrop, which follows another key
    return [
        f"{key} {quoted(str(value))}"
        for key, value in ({key: family.defaults[key] for key in _unused(ours)} | _unused(config)).items()
        if value not in (None, ours.get(key))
        and not any(fnmatchcase(key, pattern) and plain in (..., value) for pattern, plain in harmless.items())
    ]


def with_settings(config: Settings, earlier: Settings) -> Settings:
    """An export's config, with what the one that the model came with had besides. Another family takes only its ids."""
    if earlier.get("model_type") != config["model_type"]:
        return {key: value for key, value in earlier.items() if key.endswith("_token_id")} | config
    kept = {key: value for key, value in _unused(earlier).items() if key not in ABOUT_THE_FILES}
    return kept | rope.with_sections(config, earlier)


def model_of(config: Settings) -> tuple[ModelConfig, MoEConfig]:
    flags = flags_from_config(config)
    moe = {each.name: flags.pop(each.name) for each in flags_of(MoEConfig) if each.name in flags}
    return ModelConfig(**flags), MoEConfig(**moe)


def config_from_flags(model: ModelConfig, moe: MoEConfig, avoid: str | None = None, prefer: object = None) -> Settings:
    """The config of a family that computes this model. Given a choice: the model_type `prefer`, not `avoid`."""
    ours = _meanings(model, moe)

    def computed(config: Settings) -> Meanings:
        # Multi-token prediction changes no logit, so a family without it leaves those layers behind.
        folded = {*FAMILIES[config["model_type"]].folded, "mtp_num_layers"}
        return {
            names: ours[names] if names in ours and (folded >= {*names} or _close(value, ours[names])) else value
            for names, value in _meanings(*model_of(config)).items()
        }

    def objections(config: Settings) -> list[str]:
        family = FAMILIES[config["model_type"]]
        unset = [name for key, name in family.keys.items() if config[key] is None and key not in family.nullable]
        return [f"needs {option(name)}" for name in unset] + [why for check in family.rejects if (why := check(model))]

    def merit(config: Settings) -> tuple[int, bool, bool, bool]:
        kind = config["model_type"]
        return len(ours.items() & computed(config).items()), not objections(config), kind != avoid, kind == prefer

    nearest = max(filter(_readable, (_written(model_type, model, moe) for model_type in FAMILIES)), key=merit)
    if lost := differences(computed(nearest), ours, "there") or [f"it {reason}" for reason in objections(nearest)]:
        raise UserError(
            f"Hugging Face cannot express this model. The nearest class is {nearest['architectures'][0]}, but "
            f"{'; '.join(lost)}. Use --to native."
        )
    return nearest


def _readable(config: Settings) -> bool:
    try:
        return bool(flags_from_config(config))
    except Unsupported:
        return False


def _close(one: object, other: object) -> bool:
    """A config may hold a number's inverse or square, which does not come back to the last bit."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-7)
    return one == other


def _meanings(model: ModelConfig, moe: MoEConfig) -> Meanings:
    return meanings("tensors", model, moe) | meanings("logits", model, moe)


def _written(model_type: str, model: ModelConfig, moe: MoEConfig) -> Settings:
    family, flags = FAMILIES[model_type], asdict(model) | asdict(moe)
    flags |= {"ffn_hidden_size": model.mlp_width, "kv_channels": model.head_width, "num_query_groups": model.kv_heads}
    flags["moe_ffn_hidden_size"] = moe.moe_ffn_hidden_size or model.mlp_width
    config: Settings = {"model_type": model_type, "architectures": [family.architecture]}
    config |= {"vocab_size": model.vocab_size, "tie_word_embeddings": model.tied}
    config |= {key: values[0] for key, values in family.accepted.items()}
    config |= {key: flags[name] for key, name in family.keys.items()}
    return config | {key: value for write in family.writers for key, value in write(model, moe).items()}
