"""Restarts: the same command is started again, by a requeue or by hand, and must go on with its run.

`--ckpt-step`, `--no-load-optim`, `--finetune` and a `--load` of one iteration or of weights alone all say how a run
begins. A checkpoint keeps the flags of the command that wrote it, so a later start can tell that they have been applied
already. For a run that went on from a position in another folder, see branches.py.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from megatron.checkpoint import Source, open_checkpoint
from megatron.checkpoint.folder import ROLLING, listed
from megatron.config import Config
from megatron.config.effects import affecting
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.config.optimizer import STORAGE, OptimizerConfig
from megatron.config.run import ScheduleConfig
from megatron.errors import UserError
from megatron.job.adapters import SAVED_FLAGS
from megatron.job.branches import forks_of

FIRST_START = {"ckpt_step": None, "no_load_optim": False, "finetune": False}  # with their values at a restart
BLENDS = ("data_path", "train_data_path", "data_args_path", "per_split_data_args_path")
# A start that changes one of these is a new attempt. One that changes only the layout, the logs or the exits is not.
TRAINING = (
    *(
        each.name
        for section in (OptimizerConfig, ScheduleConfig)
        for each in fields(section)
        if each.name not in STORAGE
    ),
    *("seed", "iterations_to_skip", "rampup_batch_size", "step_batch_size_schedule", "split"),
    *("train_iters", "train_samples", "train_epochs", "train_tokens"),
    *("bf16", "fp16", "fp64", "fp32_residual_connection", "main_grads_dtype", "fp8_format"),
    *("compress_activations", "compress_gradients"),
    *("mock_data", "dataloader_type", "eod_mask_loss", "train_on_pad_token", "sft", "sft_tokenizer_prompt_format"),
    *("reset_position_ids", "reset_attention_mask", "dataloader_inter_document_masking"),
)
# So is one that gives other values to these. Where it gives none, they follow from the checkpoint or the layout.
IF_GIVEN = (
    *(each.name for section in (ModelConfig, MoEConfig) for each in fields(section)),
    *SAVED_FLAGS,
    "global_batch_size",
)
# Leaving out one of these, such as a dropout, restores its default, unless the checkpoint supplies the whole model.
BY_DEFAULT = tuple(affecting("nothing", ModelConfig, MoEConfig))


def own_checkpoint(config: Config) -> Source | None:
    """Returns the newest checkpoint in `--save`, if this command has flags for a first start and has written it."""
    flags, wanted = config.checkpoint, config.flags
    if flags.load is None or flags.save is None:
        return None
    start = _start(wanted)
    plain_resume = not start and all(wanted[name] == value for name, value in FIRST_START.items())
    if plain_resume or not listed(Path(flags.save)):
        return None
    with suppress(UserError):  # the user may be going back because the newest is damaged
        newest = open_checkpoint(flags.save, hub=False)
        if newest and newest.format == "native" and newest.progress:
            is_branch = os.path.isabs(start) and forks_of(newest)
            if not is_branch and _is_same_command(newest.flags, config):
                return newest
    return None


def _start(flags: Mapping[str, Any]) -> str:
    """Returns what `--load` names: "" for `--save`, the name of an iteration in it, or else an absolute path."""
    load, save = (Path(os.path.realpath(flags.get(name) or "/")) for name in ("load", "save"))
    if load in (save, save / ROLLING):
        return ""
    if load.parent in (save, save / ROLLING) and re.fullmatch(r"iter_\d+", load.name):
        return load.name
    return str(load)


def _is_same_command(saved: Mapping[str, Any], config: Config) -> bool:
    if (saved.get("own_block"), saved.get("own_loss")) != (config.own_block, config.own_loss):
        return False
    defaults = () if config.checkpoint.supplies_model else BY_DEFAULT
    compared = (*FIRST_START, *TRAINING, *config.given.intersection(IF_GIVEN), *defaults)
    names = [name for name in compared if name in saved]

    def command(flags: Mapping[str, Any]) -> str:
        # Each node may have the data at a path of its own.
        blends = [re.sub(r"[^\s'\"]*/", "", str(flags.get(name))) for name in BLENDS]
        return json.dumps([_start(flags), blends, [flags[name] for name in names]])

    return command(saved) == command(config.flags)
