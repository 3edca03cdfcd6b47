"""Reads a DeepSpeed JSON file as the flags that it stands for."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.config.flag import Flag, quoted
from megatron.config.spellings import Implied

LARGEST_FILE = 2**20
OFFLOAD_DEVICE = "zero_optimization.offload_optimizer.device"
OLD_OFFLOAD = "zero_optimization.cpu_offload"
GRADIENT_TYPE = "data_types.grad_accum_dtype"

FIELD_OF_KEY = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_clipping": "clip_grad",
    "zero_optimization.stage": "zero_stage",
    OLD_OFFLOAD: "optimizer_cpu_offload",
    OFFLOAD_DEVICE: "optimizer_cpu_offload",
    "zero_optimization.offload_optimizer.ratio": "optimizer_offload_fraction",
    "activation_checkpointing.partition_activations": "distribute_saved_activations",
    "activation_checkpointing.cpu_checkpointing": "checkpoint_in_cpu",
    GRADIENT_TYPE: "main_grads_dtype",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "fp16.loss_scale": "loss_scale",
    "fp16.initial_scale_power": "initial_loss_scale",
    "fp16.loss_scale_window": "loss_scale_window",
    "fp16.min_loss_scale": "min_loss_scale",
    "fp16.hysteresis": "hysteresis",
}
OFFLOADED_WEIGHTS = tuple(
    f"zero_optimization.{key}" for key in ("offload_param.device", "cpu_offload_param", "cpu_offload_params")
)
# Sections that would change what is trained, each with the way to say it here.
REFUSED = {
    "optimizer": "use --optimizer, --lr, --adam-beta1 and their like",
    "scheduler": "use --lr-decay-style and --lr-warmup-iters",
    "curriculum_learning": "remove it; every sample has --seq-length tokens",
    "data_efficiency": "remove it; every sample has --seq-length tokens and meets every layer",
    "progressive_layer_drop": "remove it; every sample meets every layer",
    "compression_training": "remove it",
    "sparse_attention": "use --window-size",
}


@dataclass
class DeepSpeedFile:
    implied: list[Implied] = field(default_factory=list)
    accumulation_steps: int | None = None
    unused: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_deepspeed(path: str, flags: Mapping[str, Flag]) -> DeepSpeedFile:
    """`flags`, by field name, check each value as they would on the command line."""
    found = DeepSpeedFile()
    try:
        with Path(path).open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise ValueError("it is larger than 1 MiB")
        tree = json.loads(content)
        if not isinstance(tree, dict):
            raise ValueError("it holds no JSON object")
        settings = dict(_flatten(tree))
    except (OSError, ValueError, RecursionError) as error:
        found.problems.append(f"Cannot read --deepspeed_config {path}: {error}. Point it at DeepSpeed's JSON file.")
        return found

    for section, fix in REFUSED.items():
        if isinstance(tree.get(section), dict) and tree[section].get("enabled", bool(tree[section])):
            found.problems.append(f'"{section}" in {path} is not supported; {fix}.')
    for key, value in settings.items():
        try:
            if value == "auto" or (
                key.startswith("fp16.") and key != "fp16.enabled" and not settings.get("fp16.enabled")
            ):
                continue
            if _asks_for_nothing(key, value):
                continue
            if key == "gradient_accumulation_steps":
                found.accumulation_steps = flags["global_batch_size"].read([str(value)])
            elif key in OFFLOADED_WEIGHTS and str(settings.get("zero_optimization.stage")) not in ("0", "1", "2"):
                raise ValueError(
                    "is not supported: each GPU keeps its shard of the 16-bit weights, 2 bytes a parameter. Remove it; "
                    "--main-grads-dtype bf16 saves as much, and --optimizer-cpu-offload saves 12"
                )
            elif key not in FIELD_OF_KEY:
                found.unused.append(key if key.isprintable() else quoted(key))
            elif not (key == "fp16.loss_scale" and str(value) == "0"):  # 0 asks for the dynamic scale, our default
                name = FIELD_OF_KEY[key]
                found.implied.append((f'"{key}" in {path}', {name: _read(key, value, flags[name])}))
        except ValueError as error:
            found.problems.append(f'"{key}" in {path} {error}.')
    return found


def _asks_for_nothing(key: str, value: Any) -> bool:
    """Says whether a key that saves memory is switched off, which leaves the choice to the command line."""
    keys = OFFLOAD_DEVICE, OLD_OFFLOAD, GRADIENT_TYPE, *OFFLOADED_WEIGHTS
    optional = key.startswith("activation_checkpointing.") or key in keys
    return optional and (value is None or value is False or value == "none")


def _read(key: str, value: Any, flag: Flag) -> Any:
    if key == OFFLOAD_DEVICE:
        if value != "cpu":
            raise ValueError(f'must be "cpu" or "none", not {quoted(json.dumps(value))}')
        return True
    if key == GRADIENT_TYPE and value == "fp16":  # bf16 takes as little memory
        return "bf16"
    if flag.type is bool:
        if not isinstance(value, bool):
            raise ValueError(f"must be true or false, not {quoted(json.dumps(value))}")
        return value
    if key == "fp16.initial_scale_power":
        if str(value) not in map(str, range(128)):
            raise ValueError(f"must be a whole number from 0 to 127, not {quoted(json.dumps(value))}")
        value = 2 ** int(value)
    return flag.read([str(value)])


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key.lower()}.")
        else:
            yield prefix + key.lower(), int(value) if isinstance(value, float) and value.is_integer() else value
