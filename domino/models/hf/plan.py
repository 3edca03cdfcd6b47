"""Reads a transformers model's own tensor-parallel plan, and refuses what it does not cover."""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from domino.group import Group
from domino.models.layers import Column, Cut, Row, Vocabulary, require_plain
from domino.models.lora import base_layer, is_peft

# Each style's layer, and whether the activation on its cut side is whole.
STYLES: dict[str, tuple[type[Cut], bool]] = {
    "colwise": (Column, False),
    "rowwise": (Row, False),
    "colwise_gather_output": (Column, True),
    "rowwise_split_input": (Row, True),
}
WHOLE = ("replicated_with_grad_allreduce",)  # as every parameter is that is not cut


def planned_cuts(model: Any, group: Group) -> list[Cut]:
    """Returns the cuts of the model's plan.

    In a multimodal model they cut the text model, and leave the others, such as a vision tower, whole.
    """
    family, text = type(model).__name__, model.get_decoder()
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(
            f"{family} is not a causal language model: pass the model around it that has the head, or name its linears "
            "with column= and row="
        )
    text = text.base_model  # a multimodal model may hold a text model with a head
    if not (plan := getattr(text.config, "base_model_tp_plan", None)):
        raise ValueError(
            f"{family}'s config has no base_model_tp_plan: set one, or name its nn.Linear layers with column= and "
            "row=, and call it with use_cache=False and no labels"
        )
    names = {module: name for name, module in model.named_modules()}
    blocks: dict[str, list[tuple[str, nn.Module, type[Cut]]]] = defaultdict(list)
    cuts, planned = [], {*head.modules(), *table.modules()}
    for inner, part in (*text.named_modules(), *text.named_parameters()):
        style = next((style for pattern, style in plan.items() if fnmatchcase(inner, pattern)), None)
        if style is None or style in WHOLE or part is table:
            continue
        if style not in STYLES or part not in names:
            raise ValueError(f"{family}'s plan cuts {inner} as {style!r}; parallelize knows {', '.join(STYLES)}")
        (layer, replicated), name, linear = STYLES[style], names[part], base_layer(part)
        require_plain(name, linear, layer)
        planned.update(part.modules())
        if replicated:
            cuts.append(layer(name, linear, group, _features(linear, layer), replicated=True))
        else:
            blocks[name.rpartition(".")[0]].append((name, linear, layer))
    for name, linears in blocks.items():
        units = _units(name, model.get_submodule(name), [_features(part, layer) for _, part, layer in linears], group)
        cuts += [layer(name, part, group, units) for name, part, layer in linears]

    multimodal = model.config.get_text_config() is not model.config
    for module in (text if multimodal else model).modules():
        for name, parameter in module.named_parameters(names[module], recurse=False):
            if module not in planned and parameter.ndim > 1:
                raise ValueError(
                    f"{family}'s plan does not cut {name}: parallelize takes dense attention and MLP layers, and no "
                    "experts, convolutions or recurrences"
                )
    if not cuts:
        raise ValueError(f"{family}'s base_model_tp_plan names none of its linears")
    head_is_planned = (getattr(type(model), "_tp_plan", None) or {}).get(names.get(head), "").startswith("colwise")
    if head_is_planned and not (is_peft(head) or is_peft(table)):
        for part, layer in ((table, Vocabulary), (head, Column)):
            require_plain(names[part], part, layer)
            cuts.append(layer(names[part], part, group, _features(part, layer)))
    return cuts


def _features(module: Any, layer: type[Cut]) -> int:
    return module.weight.shape[layer.dims["weight"]]


def _units(name: str, block: nn.Module, features: list[int], group: Group) -> int:
    """A rank holds whole key-value heads, each with its query heads, or single units of an MLP."""
    width = getattr(block, "head_dim", None) or getattr(block, "head_size", 1)
    units = min(features) // width
    if 0 < units < group.size:
        kind = "key-value heads" if width > 1 else "units"
        raise ValueError(f"{name} has {units} {kind}, too few for {group.size} ranks: use a group of at most {units}")
    if not units or any(count % units for count in features):
        raise ValueError(f"{name}'s linears, of {features} features, cannot all be cut by whole heads or units")
    return units
