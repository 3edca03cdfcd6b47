"""PEFT's adapter files, in both directions.

Where `transformers` fuses projections into one module, PEFT has one adapter for them all. Ours become one of their
summed rank, with the A's one under another and each B in its own columns. All other adapters are padded with zeros to
that rank, since vLLM knows only one. In the other direction each projection gets a copy of the fused A.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint import files, tokenizer_files
from megatron.checkpoint.adapters import OpenBase, adapted, checked_base
from megatron.checkpoint.compare import model_differences
from megatron.checkpoint.files import DTYPES, Entry
from megatron.checkpoint.hf.config import config_from_flags, model_of
from megatron.checkpoint.hf.families import FAMILIES
from megatron.checkpoint.hf.multimodal import module_name, text_config
from megatron.checkpoint.hf.packing import Packed, packing
from megatron.checkpoint.hf.weights import write_json
from megatron.checkpoint.pieces import Damaged, Stored
from megatron.checkpoint.source import Base, Source
from megatron.config.flag import quoted
from megatron.errors import UserError
from megatron.spec.adapters import factor_names, is_projection, kind_of, path_of
from megatron.spec.weights import Weight

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The settings that are followed here, and those that change nothing in a trained adapter. Any other must be unset.
KNOWN = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|peft_(type|version)|task_type|base_model_name_or_path|auto_mapping|"
    r"target_(modules|parameters)|exclude_modules|layers_(pattern|to_transform)|fan_in_fan_out|inference_mode|"
    r"megatron_core|qalora_group_size"
)
PLAIN: dict[str, tuple[Any, ...]] = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


@dataclass(frozen=True)
class Target:
    """A module of `transformers`, or a parameter that stacks all experts, and the projections of ours in it."""

    name: str
    parts: list[tuple[Weight, Tensor]]  # each with its places among the outputs
    experts: int | None = None
    transposed: bool = False

    def paths(self, weights: Mapping[str, object]) -> list[str]:
        """Returns the projections in it that have adapters among `weights`."""
        return list(dict.fromkeys(path_of(part) for part, _ in self.parts if factor_names(part.name)[0] in weights))

    def shapes(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the shapes of A and B in PEFT's file."""
        count = self.experts or 1
        outputs = sum(part.shape[0] for part, _ in self.parts) // count
        return (count * rank, self.parts[0][0].shape[1]), (outputs, rank * count)

    def unflattened(self, a: Tensor, b: Tensor, part: Weight) -> tuple[Tensor, Tensor]:
        """Returns views of the A and B of a part's expert, which has consecutive rows of A and strided columns of B."""
        count = self.experts or 1
        expert = part.expert[0] if self.experts and part.expert else 0
        return a.chunk(count)[expert], b[:, expert::count]


def _places(packed: Packed) -> list[tuple[Weight, Tensor]]:
    """Finds where each part's outputs lie in their tensor, by unpacking one that holds its outputs' numbers."""
    column = replace(packed, parts=[replace(part, shape=(part.shape[0], 1)) for part in packed.parts], transposed=False)
    numbers = torch.arange(column.shape[-2]).unsqueeze(1).expand(column.shape)
    stored = column.unpack(Stored.whole(column.shape, numbers.dtype, lambda: numbers))
    return [(part, each.read()[:, 0]) for part, each in zip(packed.parts, stored)]


def _targets(source: Source, base: Source) -> tuple[list[Target], list[Target]]:
    """Returns the targets as `transformers` builds them, and the single experts that older releases built."""
    settings = tokenizer_files.model_settings(base, base.tokenizer)[0].get(tokenizer_files.CONFIG, "{}")
    whole = json.loads(settings)
    config = config_from_flags(source.model, source.moe, prefer=text_config(whole).get("model_type"))
    modules: list[Target] = []
    singles: list[Target] = []
    for packed in packing(FAMILIES[config["model_type"]], *model_of(config)):
        first = packed.parts[0]
        if is_projection(first) and first.layer.depth < source.model.num_layers:  # it builds no prediction layers
            name = module_name(whole, packed.name.removesuffix(".weight"))
            target = Target(name, _places(packed), packed.experts, packed.transposed)
            (singles if first.expert and not packed.experts else modules).append(target)

    def stack_of(single: Target) -> str:
        module = re.sub(r"\.\d+\.\w+$", "", single.name).replace("block_sparse_moe", "mlp")
        if path_of(single.parts[0][0]).endswith(".down"):
            return f"{module}.down_proj"
        return f"{module}.gate_up_proj" if source.model.gated else f"{module}.up_proj"

    for name, group in groupby(singles, stack_of):
        parts = [part for single in group for part, _ in single.parts]
        starts = [part.shape[0] if source.model.gated and path_of(part).endswith(".up") else 0 for part in parts]
        places = [(part, torch.arange(start, start + part.shape[0])) for part, start in zip(parts, starts)]
        modules.append(Target(name, places, source.moe.num_experts))
    return modules, singles


def _key(target: Target, parameters: set[str]) -> str:
    """Returns the start of a target's keys. PEFT wraps a module once for each of its `parameters`, `down_proj` last."""
    if not target.experts:
        return f"base_model.model.{target.name}"
    module, _, leaf = target.name.rpartition(".")
    wrapped_again = leaf != "down_proj" and f"{module}.down_proj" in parameters
    return f"base_model.model.{module}.base_layer" if wrapped_again else f"base_model.model.{module}"


def write_peft(source: Source, folder: Path, dtype: torch.dtype | None) -> list[str]:
    """Writes the adapters of a checkpoint, and returns warnings."""
    lora = source.lora
    if not lora.lora_rank:
        raise UserError(f"{source.path} was trained without --lora-rank, so it has no adapters. Use --to hf.")
    if source.open_base is None:
        raise UserError(f"{source.path} holds its base itself, so PEFT would have none to load. Use --to hf.")
    base, named = source.open_base(), checked_base(source)
    if changes := model_differences(base, source.model, source.moe)[1]:
        raise UserError(
            f"An adapter cannot carry what the run changed in its base {base.path}: {'; '.join(changes)}. Use --to hf."
        )
    held = source.refusing_non_finite(dtype).tensors["weight"]
    modules = _targets(source, base)[0]
    targets = [target for target in modules if target.paths(held)]
    if not targets:
        raise UserError(f"{source.path} has adapters only in layers that transformers does not build. Use --to hf.")
    rank = lora.lora_rank * max(len(target.paths(held)) for target in targets)

    def values(target: Target, side: int) -> Tensor:
        wholes, paths = [torch.zeros(shape, dtype=dtype) for shape in target.shapes(rank)], target.paths(held)
        for part, places in (each for each in target.parts if path_of(each[0]) in paths):
            a, b = target.unflattened(wholes[0], wholes[1], part)
            start, factor = paths.index(path_of(part)) * lora.lora_rank, held[factor_names(part.name)[side]].read()
            if side == 0:
                a[start : start + lora.lora_rank] = factor
            else:
                b[places, start : start + lora.lora_rank] = factor.to(b.dtype)
        return wholes[side]

    dtype = dtype or torch.float32
    parameters = {target.name for target in targets if target.experts}
    entries = [
        Entry(f"{_key(target, parameters)}.lora_{letter}.weight", shape, dtype, partial(values, target, side))
        for target in targets
        for side, (letter, shape) in enumerate(zip("AB", target.shapes(rank)))
    ]
    files.write_tensors(folder / WEIGHTS, entries)
    names = [target.name for target in targets if not target.experts]
    leaves = {name.rpartition(".")[2] for name in names}
    if len(names) == sum(target.name.rpartition(".")[2] in leaves for target in modules):
        names = sorted(leaves)
    alpha = float(lora.lora_alpha or lora.lora_rank) * (rank // lora.lora_rank)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": named.name,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0 if parameters else lora.lora_dropout,  # PEFT refuses dropout on parameters
        "target_modules": names,
        "target_parameters": sorted(parameters) or None,
        "fan_in_fan_out": any(target.transposed and not target.experts for target in targets),
        "bias": "none",
    }
    write_json(folder / CONFIG, config)
    warnings = []
    if rank > lora.lora_rank:
        warnings.append(
            f"transformers fuses some of these projections, so the same adapters are written at rank {rank}"
        )
    if base.format != "hf":
        warnings.append(f"convert the base {base.path} --to hf, and give PEFT that folder as the base")
    return warnings


def open_peft(folder: Path, open_base: OpenBase) -> Source:
    """Returns the adapter's base model with the adapter on it."""
    config = _read_config(folder)
    rank, name = config["r"], str(config.get("base_model_name_or_path") or "")
    base = open_base(Base(name, name))
    theirs, (modules, singles) = _read_tensors(folder / WEIGHTS), _targets(base, base)
    ends = tuple(f".{end}" for end in config.get("target_parameters") or ())
    parameters = {target.name for target in modules if target.experts and f".{target.name}".endswith(ends)}
    factors: dict[str, Stored] = {}
    for target in (each for each in (*modules, *singles) if not each.experts or each.name in parameters):
        key = _key(target, parameters)
        a, b = (theirs.pop(f"{key}.lora_{letter}.weight", None) for letter in "AB")
        if a is None and b is None:
            continue
        if a is None or b is None or (a.shape, b.shape) != target.shapes(rank):
            raise UserError(f"{key} in {folder / WEIGHTS} is no adapter of rank {rank} for the model in {base.path}.")
        for part, places in target.parts:
            shapes = (rank, part.shape[1]), (part.shape[0], rank)
            for side, own in enumerate(factor_names(part.name)):
                factors[own] = Stored.whole(shapes[side], a.dtype, partial(_factor, target, a, b, part, places, side))
    if theirs or not factors:
        found = f"{min(theirs)}, which is no adapter on a layer's projection" if theirs else "no adapter"
        raise UserError(f"{folder / WEIGHTS} holds {found} of {base.path}. Merge it with PEFT, and load the result.")
    projections = [each for each in base.spec.weights.values() if is_projection(each)]
    chosen = [each for each in projections if factor_names(each.name)[0] in factors]
    kinds = set(map(kind_of, chosen))
    in_every_layer = len(chosen) == sum(kind_of(each) in kinds for each in projections)
    alpha = config["lora_alpha"] * math.sqrt(rank) if config.get("use_rslora") else config["lora_alpha"]
    flags = {
        "lora_rank": rank,
        "lora_alpha": float(alpha),
        "lora_dropout": float(config.get("lora_dropout") or 0),
        "lora_targets": tuple(dict.fromkeys(map(kind_of if in_every_layer else path_of, chosen))),
    }
    source = adapted(base, flags, lambda _: factors)
    if (folder / "tokenizer.json").is_file():  # it has the chat template that the adapters were trained with
        tokenizer = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(folder)}
        source = replace(source, flags=source.flags | tokenizer)
    return replace(source, notices=[*base.notices, f"{folder} holds PEFT's adapters for {base.path}"])


def _factor(target: Target, a: Tensor, b: Tensor, part: Weight, places: Tensor, side: int) -> Tensor:
    own_a, own_b = target.unflattened(a, b, part)
    return own_b[places] if side else own_a


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise Damaged(f"{path.parent} has an {CONFIG} but no {WEIGHTS}. Save the adapter with safe_serialization=True.")
    header = files.read_header(path)
    return {key: files.read_tensor(path, at, shape, DTYPES[kind]) for key, (kind, shape, at) in header.items()}


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    config = {"r": 8, "lora_alpha": 8} | files.read_json(path)
    rank, alpha, dropout = config["r"], config["lora_alpha"], config.get("lora_dropout") or 0
    wrong = [
        key for key, value in config.items() if value and not KNOWN.fullmatch(key) and value not in PLAIN.get(key, ())
    ]
    checks = {
        "peft_type": config.get("peft_type") == "LORA",
        "r": type(rank) is int and rank > 0,
        "lora_alpha": isinstance(alpha, int | float) and 0 < alpha < math.inf,
        "lora_dropout": isinstance(dropout, int | float) and 0 <= dropout < 1,
    }
    if wrong := [key for key, holds in checks.items() if not holds] or wrong:
        raise UserError(
            f"{path} has {wrong[0]} {quoted(str(config.get(wrong[0])))}, and megatron-domino computes only plain LoRA. "
            "Merge the adapter with PEFT, and load the result."
        )
    return config
