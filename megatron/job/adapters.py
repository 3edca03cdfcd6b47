"""How a job's LoRA flags meet its checkpoint: it gets new adapters, goes on with the saved ones, or merges them."""

from dataclasses import asdict, replace
from functools import partial

import torch

from megatron.checkpoint import Source
from megatron.checkpoint.adapters import adapted
from megatron.checkpoint.pieces import Stored
from megatron.config import Config
from megatron.config.flag import option
from megatron.errors import UserError
from megatron.job.predictions import initial_value
from megatron.spec.adapters import is_factor
from megatron.spec.model import describe_adapted

SAVED_FLAGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets")


def fit_adapters(config: Config, source: Source, resuming: bool) -> tuple[Config, Source]:
    """Returns the flags, with those of the saved adapters that were left out, and a checkpoint that fits them."""
    saved = source.lora
    if saved.lora_rank:
        config = config.replace(**{name: getattr(saved, name) for name in SAVED_FLAGS if name not in config.given})
    lora = config.lora
    if lora.lora_rank:
        _refuse_new_weights(config, source)
    if resuming and bool(lora.lora_rank) != bool(saved.lora_rank):
        raise UserError(
            f"{source.path} was trained with --lora-rank {saved.lora_rank}, and this job has {lora.lora_rank}. Drop "
            "the flag to resume, or start a new run from it with --finetune."
        )
    if not lora.lora_rank:
        notices = (
            [f"--lora-rank 0: the adapters of {source.path} are merged into its weights"] if saved.lora_rank else []
        )
        return config, replace(source.merged(), notices=[*source.notices, *notices])
    if not saved.lora_rank:
        return config, adapted(source, asdict(lora), partial(_new_factors, config.run.seed))
    wanted = describe_adapted(source.model, source.moe, lora)
    same = {
        "lora_rank": lora.lora_rank == saved.lora_rank,
        "lora_alpha": lora.scale == saved.scale,
        "lora_targets": wanted.weights.keys() == source.spec.weights.keys(),
    }
    if name := next((name for name, holds in same.items() if not holds), None):
        value = " ".join(saved.targets) if name == "lora_targets" else getattr(saved, name) or saved.lora_rank
        raise UserError(
            f"The adapters in {source.path} have {option(name)} {value}. Drop the flag to train them on. For other "
            "adapters, merge these first with convert_checkpoint.py --to hf."
        )
    return config, source


def _refuse_new_weights(config: Config, source: Source) -> None:
    new = {
        "--extend-vocab": config.checkpoint.extend_vocab,
        "--mtp-num-layers": (config.model.mtp_num_layers or 0) > (source.model.mtp_num_layers or 0),
    }
    if flag := next((flag for flag, adds in new.items() if adds), None):
        raise UserError(f"{flag} adds weights to the model, and --lora-rank would freeze them untrained. Drop one.")


def _new_factors(seed: int, source: Source) -> dict[str, Stored]:
    factors = [weight for name, weight in source.spec.weights.items() if is_factor(name)]
    return {each.name: Stored.whole(each.shape, torch.float32, partial(initial_value, each, seed)) for each in factors}
