"""LoRA: which matrices get adapters, and the adapters as weights.

As in PEFT, each logical projection W has factors of its own, and computes x Wᵀ + scale (dropout(x) Aᵀ) Bᵀ. Where W is
cut by its outputs, B is cut with it and A is whole. Where W is cut by its inputs, A is cut with it and B is whole. So
an adapter's result joins its layer's before any collective, and the whole factor's gradient is summed once a step.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron.config.flag import quoted
from megatron.config.model.lora import EVERY_LINEAR, LoraConfig
from megatron.errors import UserError
from megatron.spec.weights import Stack, Weight

# Routers and a prediction's joining matrix are no projections of a sublayer.
NEVER_ADAPTED = ("router", "shared_gate", "join")
_GATES = ("mlp.gate", "experts.gate", "shared.gate")
# PEFT's and Megatron's names for our matrices.
ALIASES = {
    EVERY_LINEAR: ("layers",),
    **{f"{stem}_proj": (f"attention.{stem}",) for stem in "qkv"},
    "o_proj": ("attention.out",),
    "gate_proj": _GATES,
    "up_proj": ("up",),
    "down_proj": ("down",),
    "q_a_proj": ("q_down",),
    "q_b_proj": ("q_up",),
    "kv_a_proj_with_mqa": ("kv_down",),
    "kv_b_proj": ("kv_up",),
    **dict.fromkeys(("linear_qkv", "qkv_proj"), ("attention.q", "attention.k", "attention.v")),
    **dict.fromkeys(("linear_fc1", "gate_up_proj"), (*_GATES, "up")),
    "linear_proj": ("attention.out",),
    "linear_fc2": ("down",),
}


class AdapterSpec(NamedTuple):
    """The adapters of some projections in one matmul. Their A's are one parameter, so the input is read once."""

    projections: tuple[str, ...]  # their paths
    a: Stack  # expert by expert, and in each by projection
    b: tuple[Stack, ...]  # for each projection, expert by expert


def path_of(weight: Weight) -> str:
    """Returns a matrix's name without its expert's number, such as layers.3.moe.experts.up."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", weight.name.removesuffix(".weight"))


def kind_of(weight: Weight) -> str:
    """Returns a matrix's path without its layer, such as attention.q."""
    return path_of(weight).split(".", 2)[2]


def factor_names(name: str) -> tuple[str, str]:
    """Returns the names of A and B for the matrix of this name."""
    stem = name.removesuffix(".weight")
    return f"{stem}.lora_a", f"{stem}.lora_b"


def is_factor(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def is_projection(weight: Weight) -> bool:
    return (
        weight.role == "matrix" and weight.name.endswith(".weight") and weight.name.split(".")[-2] not in NEVER_ADAPTED
    )


def _names(target: str, weight: Weight) -> bool:
    """A target is any run of the dotted parts of a path."""
    path = f".{path_of(weight)}."
    return any(f".{words}." in path for words in ALIASES.get(target, (target,)))


def is_target(weight: Weight, lora: LoraConfig) -> bool:
    return bool(lora.lora_rank) and is_projection(weight) and any(_names(each, weight) for each in lora.targets)


def check_targets(weights: Iterable[Weight], lora: LoraConfig) -> None:
    projections = list({path_of(each): each for each in weights if is_projection(each)}.values())
    for target in lora.targets or [""]:
        if not any(_names(target, each) for each in projections):
            kinds = ", ".join(dict.fromkeys(map(kind_of, projections)))
            raise UserError(
                f"--lora-targets {quoted(target)} names no matrix that can have an adapter. This model has {kinds}. "
                "Give any of these, or a part such as q or attention."
            )


def factors(weight: Weight, rank: int) -> tuple[Weight, Weight]:
    """Returns A, which starts with the variance of PEFT's, and B, which starts at zero."""
    (outputs, inputs), (a, b) = weight.shape, factor_names(weight.name)
    by_inputs = weight.cut is not None and weight.cut.dim == 1
    a_cut, b_cut = (weight.cut, None) if by_inputs else (None, weight.cut)
    plain = replace(weight, part_of="", frozen=False, fill=0.0)
    return (
        replace(plain, name=a, shape=(rank, inputs), cut=a_cut, std=(3 * inputs) ** -0.5),
        replace(plain, name=b, shape=(outputs, rank), cut=b_cut, std=0.0),
    )


def adapters_of(stack: Stack, lora: LoraConfig) -> list[AdapterSpec]:
    """Returns the adapters of one parameter. With dropout each projection has its own mask, and so its own input."""
    pairs = [(path_of(each), *factors(each, lora.lora_rank)) for each in stack if is_target(each, lora)]
    paths = tuple(dict.fromkeys(path for path, _, _ in pairs))
    groups = [(path,) for path in paths] if lora.lora_dropout or not paths else [paths]
    return [
        AdapterSpec(
            group,
            tuple(a for path, a, _ in pairs if path in group),
            tuple(tuple(b for path, _, b in pairs if path == each) for each in group),
        )
        for group in groups
    ]


def with_adapters(stacks: Sequence[Stack], lora: LoraConfig | None) -> list[Stack]:
    """Returns these parameters frozen, each followed by its adapters' factors. Without `lora` they stay as they are."""
    if lora is None:
        return list(stacks)
    found: list[Stack] = []
    for stack in stacks:
        found.append(tuple(replace(weight, frozen=True) for weight in stack))
        for adapter in adapters_of(stack, lora):
            found += [adapter.a, *adapter.b]
    return found
