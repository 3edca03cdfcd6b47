"""From a command line to a checked configuration: read, fold other spellings, build, report all problems at once."""

import math
import os
import sys
from collections.abc import Sequence
from typing import Any

from megatron.config import fit
from megatron.config.checkpoint import CheckpointConfig
from megatron.config.deepspeed import DeepSpeedFile, read_deepspeed
from megatron.config.flag import flags_of, option
from megatron.config.foreign import Unused, pass_over
from megatron.config.job import SECTIONS, Config
from megatron.config.model import ACTIVATIONS, ModelConfig
from megatron.config.moe import MoEConfig
from megatron.config.notices import empty_words
from megatron.config.parallel import MOST_RANKS, ParallelConfig
from megatron.config.reader import Reading, exit_if_help_is_asked, raise_problems, read
from megatron.config.spellings import Spellings, fold

ABOUT = """usage: torchrun --nproc-per-node N pretrain_gpt.py FLAGS    (installed: torchrun ... -m megatron FLAGS)

Pretrains a GPT from Megatron's flags, data and checkpoints, with communication hidden behind compute.
--dry-run checks a job on one CPU, and --help WORD shows the flags that mention WORD. Any other flag of Megatron's
is either listed at start-up as ignored, or refused with the alternative."""

TRAINER_SECTIONS = (*SECTIONS.values(), Spellings)


def parse(argv: Sequence[str] | None = None, world_size: int = 1, peak: fit.Peak | None = None) -> Config:
    """The job that `argv` describes on `world_size` ranks. Raises one UserError that lists all its problems.

    Where a checkpoint will supply the model, its flags may be absent. They are then 0, and the checks that need
    them are left to `validate`. With `peak`, an error gives the memory of the expert layouts that it suggests.
    """
    argv = sys.argv[1:] if argv is None else argv
    exit_if_help_is_asked(argv, ABOUT, TRAINER_SECTIONS)
    reading = read(argv, TRAINER_SECTIONS, foreign=True)
    values = reading.values
    if values.get("dry_run"):
        world_size = max(values.get("world_size", world_size), 1)
    unused = _fold(reading, world_size)

    given = frozenset(values)
    _add_megatrons_defaults(values)
    if values.get("recompute_granularity") == "full":
        values.setdefault("recompute_method", "uniform")
        values.setdefault("recompute_num_layers", 1)
    if values.get("skip_train"):
        _spare_training_flags(values)
    reading.problems += _add_sft_defaults(values)
    from_checkpoint = reading.build(CheckpointConfig).supplies_model
    for section in SECTIONS.values():
        if not (from_checkpoint and section in (ModelConfig, MoEConfig)):
            reading.check(section)
    built: dict[str, Any] = {name: reading.build(section) for name, section in SECTIONS.items()}
    config = Config(**built, world_size=world_size, given=given, unused=unused)

    # A layout is judged only when every size that it depends on was read.
    shapes = [each for section in (ModelConfig, MoEConfig, ParallelConfig) for each in flags_of(section)]
    shaping = {each.name for each in shapes if each.type is not float}
    unsure = reading.broken & {*shaping, "micro_batch_size", "world_size", "spmd_2d_sharding"}
    if world_size > MOST_RANKS:
        reading.problems.append(f"--world-size must be at most {MOST_RANKS:,}, not {world_size}.")
    elif not from_checkpoint and not unsure:
        reading.problems += _layout_problems(config, None if reading.problems else peak)
    raise_problems(reading.problems)

    if config.run.global_batch_size is None and not config.run.step_batch_size_schedule:
        config = config.replace(global_batch_size=config.run.full_batch(max(fit.data_parallel_size(config), 1)))
    if config.parallel.tensor_model_parallel_size == 1:
        config = config.replace(activation_sharding="none")
    return config


def validate(config: Config) -> Config:
    """Checks the model and the layout again, once a checkpoint or tokenizer has filled in its part."""
    missing = [each.option for each in flags_of(ModelConfig) if each.required and not getattr(config.model, each.name)]
    if missing:
        raise_problems(
            [
                f"Missing {', '.join(missing)}, and no checkpoint supplies them. Give them, or --load a Hugging Face "
                "model, or add --use-checkpoint-args to a --load that holds a checkpoint."
            ]
        )
    sections = (config.model, config.moe, config.parallel, config.compute)
    raise_problems([*(text for section in sections for text in section.problems()), *_layout_problems(config)])
    return config


def parse_sections(
    argv: Sequence[str] | None,
    *sections: type,
    about: str | None = "",
    trainer_flags: bool = False,
    abbreviations: bool = False,
) -> tuple[Any, ...]:
    """One instance of each dataclass in `sections`, for a tool.

    With `trainer_flags`, a whole training command line is accepted too, and none of it is required.
    With `abbreviations`, a flag may be cut to any prefix that no other flag shares.
    """
    argv = sys.argv[1:] if argv is None else argv
    exit_if_help_is_asked(argv, about or "", sections)
    accepted = (*TRAINER_SECTIONS, *sections) if trainer_flags else sections
    reading = read(argv, accepted, foreign=trainer_flags, abbreviations=abbreviations)
    if trainer_flags:
        _fold(reading, world_size=1)
    for section in sections:
        reading.check(section)
    raise_problems(reading.problems)
    for line in empty_words(reading.empty.values()):
        print(line, file=sys.stderr)
    return tuple(reading.build(section) for section in sections)


def _add_megatrons_defaults(values: dict[str, Any]) -> None:
    """Sets what follows from other flags in Megatron. It does not count as given, so a checkpoint's own value wins."""
    if values.get("num_experts") and not values.get("disable_bias_linear"):
        values.setdefault("moe_router_bias", True)
    shards_weights = ("use_megatron_fsdp", "use_torch_fsdp2", "tensor_parallel_num_weight_shards")
    if (
        values.get("zero_stage") == 3
        and values.get("expert_model_parallel_size", 1) > 1
        and any(map(values.get, shards_weights))
    ):
        values.setdefault("attention_weight_sharding", "both")
    if values.get("use_te_activation_func") and not values.keys() & ACTIVATIONS:
        values["openai_gelu"] = True


def _add_sft_defaults(values: dict[str, Any]) -> list[str]:
    """Sets what --sft implies, and returns the flags that contradict it."""
    if not values.get("sft"):
        return ["--train-epochs counts conversations, so it needs --sft."] if "train_epochs" in values else []
    values.setdefault("micro_batch_size", 1)
    values.setdefault("calculate_per_token_loss", not values.get("no_calculate_per_token_loss"))
    values.update(dataloader_inter_document_masking=True, dataloader_type="single", eod_mask_loss=False)
    problems = [
        f"{option(name)} would cut a conversation wherever a turn ends with the end token. Drop it: --sft keeps "
        "examples apart by itself."
        for name in ("reset_attention_mask", "reset_position_ids")
        if values.get(name)
    ]
    if values.get("mock_data"):
        problems.append("--sft reads conversations from --data-path, and --mock-data has none; keep one.")
    if values["calculate_per_token_loss"] and values.get("no_calculate_per_token_loss"):
        problems.append("Pass only one of --calculate-per-token-loss and --no-calculate-per-token-loss.")
    return problems


def _spare_training_flags(values: dict[str, Any]) -> None:
    """An evaluation needs no rate, and a checkpoint can describe the model."""
    values.setdefault("lr", max(values.get("min_lr", 0.0), values.get("lr_warmup_init", 0.0)))
    values.setdefault("micro_batch_size", 1)
    if "num_layers" not in values and values.keys() & {"load", "pretrained_checkpoint"}:
        values["use_checkpoint_args"] = True


def _fold(reading: Reading, world_size: int) -> Unused:
    """Rewrites other spellings and DeepSpeed's JSON as canonical fields."""
    values, spellings = reading.values, reading.build(Spellings)
    if values.get("tokenizer_type") == "SFTTokenizer" and "chat_template" not in values:
        values.setdefault("sft_tokenizer_prompt_format", "nemotron-h-aligned")
    path, file = spellings.deepspeed_config, DeepSpeedFile()
    assumed = path is not None and bool(values.get("dry_run")) and not os.path.exists(path)
    if path is not None and not assumed:
        file = read_deepspeed(path, {each.name: each for section in TRAINER_SECTIONS for each in flags_of(section)})
    if file.problems and "micro_batch_size" not in values:
        reading.broken.add("micro_batch_size")  # the file may well have it
    reading.problems += file.problems + fold(values, spellings, file.implied)
    model_parallel = math.prod(values.get(axis, 1) for axis in fit.AXES[:3])
    if file.accumulation_steps and "micro_batch_size" in values and world_size % model_parallel == 0:
        batch = file.accumulation_steps * values["micro_batch_size"] * world_size // model_parallel
        source = f'"gradient_accumulation_steps" in {path}'
        reading.problems += fold(values, Spellings(), [(source, {"global_batch_size": batch})])
    flags = tuple((each, tuple(words)) for each, words in reading.foreign)
    return Unused(
        flags, tuple(file.unused), path if assumed else None, tuple(reading.empty.values()), pass_over(values)
    )


def _layout_problems(config: Config, peak: fit.Peak | None = None) -> list[str]:
    others, problems = [*fit.other_problems(config), *fit.range_problems(config)], list(fit.size_problems(config))
    if problems and (advice := fit.advice(config, peak if config.moe.num_experts and not others else None)):
        problems[-1] += "\n    " + advice
    return [*others, *problems]
