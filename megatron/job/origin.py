"""What a run starts from: which checkpoint the flags choose, whether it is resumed, and whether it fits them.

Every rank works this out alone, from the same files, before any process group exists.
"""

import math
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from megatron.checkpoint import Source, open_checkpoint
from megatron.checkpoint.compare import differences, model_differences
from megatron.checkpoint.files import reading
from megatron.checkpoint.folder import beside, iteration_of, tracked
from megatron.checkpoint.opening import open_existing
from megatron.checkpoint.source import LACKING_LOSS
from megatron.config import Config, validate
from megatron.config.checkpoint import hub_advice
from megatron.config.data import DataConfig
from megatron.config.effects import affecting, meanings
from megatron.config.flag import option
from megatron.config.model import ACTIVATIONS, ModelConfig
from megatron.config.model.hybrid import LAYER_CHOICES
from megatron.config.model.positions import PLAIN_ROPE
from megatron.config.moe import MoEConfig
from megatron.config.run import RunConfig
from megatron.data.plan import Plan
from megatron.data.sources import Sources
from megatron.errors import UserError
from megatron.job.adapters import fit_adapters
from megatron.job.branches import restarted_branch
from megatron.job.longer_context import with_context_of
from megatron.job.predictions import with_predictions_of
from megatron.job.restarts import FIRST_START, own_checkpoint

NAMES_A_TOKENIZER = {"tokenizer_type", "tokenizer_model", "vocab_file", "merge_file"}


@dataclass(frozen=True)
class Origin:
    config: Config  # with what the checkpoint supplies
    source: Source | None = None
    resuming: bool = False  # else only the weights are taken
    notices: list[str] = field(default_factory=list)
    restarted: bool = False  # the same command has written `source`
    spent: dict[str, Any] = field(default_factory=dict)  # its flags for a first start, as they were given


def find_origin(config: Config) -> Origin:
    flags, base = config.checkpoint, config.lora.lora_base
    if config.run.saves and (source := own_checkpoint(config) or restarted_branch(flags)):
        return _restart(config, open_existing(str(source.path), base=base) if base else source)
    source, finetune, notices = None, flags.finetune, []
    if flags.load is not None:
        source = open_checkpoint(flags.load, flags.ckpt_step, hub=not flags.is_save(flags.load), base=base)
        if source is None:
            _refuse_empty_load(config, flags.load)
        with suppress(UserError):
            if config.run.skip_train and restarted_branch(flags):
                notices.append(f"warning: this scores the base. For the branch, pass --load {flags.save}.")
    if source is None and flags.pretrained_checkpoint is not None:
        source = open_existing(flags.pretrained_checkpoint, flags.ckpt_step, "--pretrained-checkpoint", base)
        finetune = True
    if source is not None:
        return _fitted(config, source, finetune, notices)
    if flags.load is not None:
        notices.append(f"--load {flags.load} holds no checkpoint; starting from random weights")
    return Origin(validate(config), notices=notices)


def _restart(config: Config, source: Source) -> Origin:
    """Goes on from the command's own newest checkpoint, without the flags that said how the run begins."""
    flags, values = config.checkpoint, dict(FIRST_START)
    if flags.no_save_optim and (flags.no_load_optim or flags.finetune):  # there is no optimizer to go on with
        values["no_load_optim"] = True
    spent = {name: getattr(flags, name) for name, value in values.items() if getattr(flags, name) != value}
    notices = [f"--save {flags.save} holds this command's own later work, so the job goes on from there"]
    if applied := [option(name) for name in spent if not values[name]]:
        notices.append(f"{' and '.join(applied)} applied only to the first start")
    return replace(_fitted(config.replace(**values), source, False, notices), restarted=True, spent=spent)


def _refuse_empty_load(config: Config, load: str) -> None:
    """An empty `--load` is expected only at the first start of a job that saves there."""
    flags = config.checkpoint
    if flags.pretrained_checkpoint is None:
        needy = {
            "--exit-on-missing-checkpoint": flags.exit_on_missing_checkpoint,
            "naming an iteration": re.search(r"(^|/)iter_\d+/?$", load),
            "--ckpt-step": flags.ckpt_step is not None,
            "--skip-train": config.run.skip_train,
            "--finetune": flags.finetune,
            "--extend-vocab": flags.extend_vocab,
        }
        if why := next((name for name, given in needy.items() if given), None):
            raise UserError(f"--load {load} holds no checkpoint, and {why} needs one.{hub_advice(load)}")
    if not flags.is_save(load):
        raise UserError(
            f"--load {load} holds no checkpoint. Check the path.{hub_advice(load)} To start a new run, drop --load, or "
            "give it the folder of --save."
        )


def _fitted(config: Config, source: Source, finetune: bool, notices: list[str]) -> Origin:
    """Completes the flags from the checkpoint, and refuses those that do not fit it."""
    flags, given = config.checkpoint, config
    if config.health.verify_integrity and source.format != "native":
        raise UserError(
            f"--verify-integrity cannot verify {source.path}: only checkpoints in our own format have checksums that "
            "are read. Check its files by other means, and start once without the flag."
        )
    config = validate(_adopted(config, source))
    if not flags.supplies_model and (taken := _left_out(given, config)):
        notices.append(f"not given, so taken from the checkpoint: {', '.join(taken)}")
    resuming = source.progress is not None and not finetune
    config, source = fit_adapters(config, source, resuming)
    if not resuming or config.run.skip_train:
        source = with_predictions_of(config, source)
    structure, behaviour = model_differences(source, config.model, config.moe)
    only_context = not any(model_differences(source, with_context_of(source, config.model), config.moe))
    on_purpose = (
        not resuming or (config.run.skip_train and flags.supplies_model) or (only_context and flags.extend_context)
    )
    if structure or (behaviour and not on_purpose):
        way = "go on with --extend-context, or " if only_context else ""
        fix = "Correct the flags, or leave them out (with --use-checkpoint-args, the sizes too)"
        fix += "." if structure else f". To change them on purpose, {way}start a new run from it with --finetune."
        raise UserError(f"The model in {source.path} is not the flags': {'; '.join(structure + behaviour)}. {fix}")
    notices += [f"warning: {difference}" for difference in behaviour]
    notices += _recipe_changes(config, source, resuming)
    if resuming and (latest := _tracked_before(source)):
        notices.append(f"{source.path.name} is whole and newer than the tracker's {latest}; --ckpt-step picks another")
    return Origin(config, source, resuming, notices)


def _recipe_changes(config: Config, source: Source, resuming: bool) -> list[str]:
    """Refuses to go on with a run without a part of its Recipe, and returns a line for each other change."""
    lines = []
    for part, wanted in {"block": config.own_block, "loss": config.own_loss}.items():
        if (saved := source.flags.get(f"own_{part}")) == wanted:
            continue
        there, here = (f"the {part} {name}" if name else f"the stock {part}" for name in (saved, wanted))
        change = f"{source.path} was trained with {there}, and this job has {here}"
        must_stay = part == "block" if config.run.skip_train else resuming  # a score is always the cross-entropy
        if saved and must_stay and not config.checkpoint.allow_recipe_change:
            raise UserError(f"{change}. Start it from the program that has its Recipe, or pass --allow-recipe-change.")
        lines.append(f"warning: {change}")
    return lines


def _tracked_before(source: Source) -> str | None:
    if source.format != "native" or source.path not in beside(source.path):
        return None
    try:
        named = tracked(source.path.parent)
    except UserError:  # the user went round a damaged tracker with --ckpt-step
        return None
    return named.name if named and iteration_of(named) < iteration_of(source.path) else None


def _adopted(config: Config, source: Source) -> Config:
    """Takes from the checkpoint the model's flags that the user left out. A conflict with the others is reported."""
    values = asdict(source.model) | asdict(source.moe)
    if not config.checkpoint.supplies_model:
        values = {name: values[name] for on in ("tensors", "logits") for name in affecting(on, ModelConfig, MoEConfig)}
    elif not config.run.skip_train:
        if source.format == "hf":  # its limit is no choice of a training length
            del values["seq_length"]
        if (loss := source.flags.get(LACKING_LOSS)) and "moe_aux_loss_coeff" not in config.given:
            raise UserError(
                f"{source.path} was balanced by {loss}, which megatron-domino cannot train with. Choose one loss with "
                "--moe-router-load-balancing-type and --moe-aux-loss-coeff."
            )
    if config.checkpoint.supplies_model and not config.given & NAMES_A_TOKENIZER:
        values |= asdict(source.tokenizer)
    decided = set(config.given)  # a flag that is given also rules out its alternatives
    if config.given.intersection(ACTIVATIONS):
        decided.update(ACTIVATIONS)
    if config.given.intersection(LAYER_CHOICES):
        decided.update(LAYER_CHOICES)
    if config.model.position_embedding_type in ("yarn", "longrope"):
        decided.update(PLAIN_ROPE)
    return config.replace(**{name: value for name, value in values.items() if name not in decided})


def _left_out(given: Config, adopted: Config) -> list[str]:
    """Returns the flags that the checkpoint has supplied, where their defaults would have made another model."""
    before, after, found = given.flags, adopted.flags, []
    for on in ("tensors", "logits"):
        defaults = meanings(on, given.model, given.moe)
        for names, meaning in meanings(on, adopted.model, adopted.moe).items():
            if defaults.get(names) != meaning:
                found += [name for name in names if before[name] != after[name] and name != "padded_vocab_size"]
    return [option(name) if after[name] is True else f"{option(name)} {after[name] or 'off'}" for name in found]


def vocabulary_rows(origin: Origin, tokenizer_size: int) -> int:
    """A checkpoint's own row count wins over the rounding rule: its padding rows take part in the softmax."""
    model, source = origin.config.model, origin.source
    asked = model.padded_vocab_size if "padded_vocab_size" in origin.config.given else None
    if asked is not None and asked < tokenizer_size:
        raise UserError(
            f"--padded-vocab-size {asked} is below the tokenizer's {tokenizer_size} tokens. Raise or drop it."
        )
    rounded = math.ceil(tokenizer_size / model.make_vocab_size_divisible_by) * model.make_vocab_size_divisible_by
    if source is None:
        return asked or rounded
    saved = source.model.vocab_size
    rows = asked or (saved if tokenizer_size <= saved else rounded)
    if rows < saved:
        raise UserError(f"--padded-vocab-size {rows} would cut the {saved} embedding rows of {source.path}. Drop it.")
    if rows > saved and not origin.config.checkpoint.extend_vocab:
        need = f"--padded-vocab-size is {asked}" if asked else f"the tokenizer has {tokenizer_size} tokens"
        raise UserError(
            f"{source.path} has {saved} embedding rows, but {need}. Use the checkpoint's tokenizer, or pass "
            "--extend-vocab to add rows."
        )
    return rows


def megatron_order_changes(source: Source, config: Config, train_samples: int) -> list[str]:
    """Returns how this job's sample order differs from that of Megatron's run, which is recorded only as flags."""
    assert source.progress is not None
    seed, length, data = config.run.seed, config.model.seq_length, config.data
    with reading(source.path):
        run = source.section(RunConfig, micro_batch_size=1)
        saved = meanings("order", run, source.model, source.section(DataConfig))
        saved_samples = int(source.progress["schedule"].get("train_samples", train_samples))
    if config.checkpoint.extend_context and data.mock_data:  # it has no text to repeat
        saved["seq_length",], saved_samples = length, train_samples
    changes = differences(saved, meanings("order", config.run, config.model, data))
    if changes or saved_samples == train_samples or data.mock_data or not data.given_sources:
        return changes
    # A run's length matters only where it changes a dataset's epochs.
    plan = Plan(origin="files", seed=seed, seq_length=length, sampler=data.dataloader_type, stop=0)
    files, surplus = Sources(data).of("train"), data.mid_level_dataset_surplus
    before, after = (replace(plan, stop=n).reading(files, surplus).stretches for n in (saved_samples, train_samples))
    if before == after:
        return []
    return [f"the run asks for {train_samples:,} samples where it asked for {saved_samples:,}"]
