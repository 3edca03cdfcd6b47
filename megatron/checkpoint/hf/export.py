"""A whole Hugging Face folder: the weights, the tokenizer, and the settings that the model came with."""

import json
from pathlib import Path

import safetensors.torch
import torch

from megatron.checkpoint import tokenizer_files
from megatron.checkpoint.hf import multimodal
from megatron.checkpoint.hf.config import config_from_flags, model_of, with_settings
from megatron.checkpoint.hf.families import FAMILIES
from megatron.checkpoint.hf.family import Settings
from megatron.checkpoint.hf.tokenizer import Exported, export_tokenizer
from megatron.checkpoint.hf.weights import write_hf, write_json
from megatron.checkpoint.source import Source
from megatron.checkpoint.tokenizer_files import CONFIG, GENERATION, OTHER_TENSORS, PROCESSORS
from megatron.config.data import TokenizerConfig
from megatron.data.tokenizers import Tokenizer
from megatron.errors import UserError


def export_hf(
    source: Source,
    folder: Path,
    dtype: torch.dtype | None,
    flags: TokenizerConfig,
    built: Tokenizer | None,
    other_ids: bool = False,
) -> list[str]:
    """Returns warnings. `built` is None if the tokenizer is not here, and `other_ids` is --allow-tokenizer-change."""
    carried, warnings = tokenizer_files.model_settings(source, flags)
    outer, generation = (json.loads(carried.get(name, "{}")) for name in (CONFIG, GENERATION))
    earlier = multimodal.text_config(outer)
    config = config_from_flags(source.model, source.moe, prefer=earlier.get("model_type"))
    # Null too, or `transformers` would take the family's usual ids.
    ids: Settings = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if built:
        contents = tokenizer_files.collect(flags)
        tokenizer = export_tokenizer(flags, built, source.model.vocab_size, any(".jinja" in name for name in contents))
        tokenizer_files.write(folder, tokenizer.files(contents))
        config = _keeping_ids(source, config, tokenizer)
        if tokenizer.faults and not other_ids:
            raise UserError(
                f"The export would not tokenise as training did: {'; '.join(tokenizer.faults)}. To write it all the "
                "same, with the tokenizer's own files beside it, pass --allow-tokenizer-change."
            )
        warnings += tokenizer.warnings + tokenizer.faults
        # Without a token for it, a document starts after the end of the one before.
        first = (built.encode("") or [built.eod])[0] if tokenizer.bos is None else tokenizer.bos
        ids = dict(zip(ids, (first, built.eod, built.pad if (built.pad or 0) < built.size else None)))
    config = ids | with_settings(config, earlier)
    if generation:
        generation = {key: config[key] for key in ids if config[key] is not None and key not in earlier} | generation
    for name, settings in ((CONFIG, config), (GENERATION, generation)):
        ends = settings.get("eos_token_id")
        ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
        if built and settings and built.eod not in ends:
            settings["eos_token_id"] = [*ends, built.eod] if ends else built.eod
            warnings += [f"eos_token_id in {name} gains {built.eod}, the tokenizer's end of document"] if ends else []
    if generation:
        write_json(folder / GENERATION, generation)
    others = safetensors.torch.load(carried[OTHER_TENSORS]) if OTHER_TENSORS in carried else {}
    if others and config["model_type"] != earlier["model_type"]:
        warnings.append(f"the model is no longer a {earlier['model_type']}, so its untrained tensors are left behind")
        others = {}
    if others and multimodal.is_multimodal(outer):
        tokenizer_files.write(folder, {name: carried[name] for name in PROCESSORS if name in carried})
        write_hf(source, folder, dtype, multimodal.whole_config(outer, config), others)
    else:
        write_hf(source, folder, dtype, config, others)
    if source.moe.moe_expert_capacity_factor:
        warnings.append("--moe-expert-capacity-factor is left behind: as in generate.py, the export drops no tokens")
    if source.model.mtp_num_layers and not model_of(config)[0].mtp_num_layers:
        warnings.append(f"{config['architectures'][0]} has no multi-token prediction; those layers are left behind")
    return warnings


def _keeping_ids(source: Source, config: Settings, tokenizer: Exported) -> Settings:
    """Returns a config under which `AutoTokenizer` gives training's ids.

    For some families it overrides the tokenizer's class. Another family may then compute the same model.
    """
    forced, architecture = FAMILIES[config["model_type"]].tokenizer_class, config["architectures"][0]
    if tokenizer.survives(forced):
        return config
    other = config_from_flags(source.model, source.moe, avoid=config["model_type"])
    cause = f"for {architecture}, AutoTokenizer always builds {forced}, which gives other ids than this tokenizer"
    if other["model_type"] == config["model_type"]:
        tokenizer.faults.append(f"{cause}. Open it with PreTrainedTokenizerFast.from_pretrained instead")
    else:
        tokenizer.warnings.append(f"the model is written as {other['architectures'][0]}, with the same logits: {cause}")
    return other
