"""Users' forward hooks, which may hand an activation to the loss.

A loss on an activation that every rank holds gets its true gradient (see binding.py). A loss on one of which each rank
holds a part would differ between the ranks, and is refused.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from domino.models.layers import Column, Row
from domino.models.lora import base_layer
from domino.models.tasks import current, is_apart
from domino.models.trees import map_tensors
from domino.private import version

_KEEP_NOTHING = ("transformers.", "peft.", "torch.distributed.fsdp", "domino.models.fsdp")


def guard(module: nn.Module, name: str) -> bool:
    """Guards the module's hooks that are a user's, and says whether it has any."""
    found = False
    for hooks, after in ((module._forward_pre_hooks, False), (module._forward_hooks, True)):
        for key, hook in hooks.items():
            function = getattr(hook, "func", hook)
            if not str(getattr(function, "__module__", "")).startswith(_KEEP_NOTHING):
                found = True
                if function is not _guarded:
                    hooks[key] = partial(_guarded, hook, name, after)
    return found


def _guarded(hook: Callable[..., Any], name: str, after: bool, module: nn.Module, *given: Any) -> Any:
    """`given` is the module's arguments, and then, if the hook runs `after` it, its output."""
    if current() is None or not torch.is_grad_enabled():
        return hook(module, *given)
    layer = vars(base_layer(module)).get("forward")
    takes_parts = not layer.replicated if isinstance(layer, Row) else is_apart() and not isinstance(layer, Column)
    aliases: list[tuple[Tensor, int]] = []

    def alias(x: Tensor) -> Tensor:
        if x.requires_grad:
            x = _Part.apply(x, name)
            aliases.append((x, version(x)))
        return x

    are_parts = [takes_parts] * len(given)
    if after:
        are_parts[-1] = is_apart()
    given = tuple(map_tensors(alias, each) if is_part else each for each, is_part in zip(given, are_parts))
    nodes: list[Any] = [x.grad_fn for x, _ in aliases]
    result = hook(module, *given)
    if result is None and any(version(x) != before for x, before in aliases):
        result = given[-1] if after or len(given) == 1 else given
    if result is not None:  # the model goes on with what the hook made of it
        for node in nodes:
            node.stays_inside = True
    return result


class _Part(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        ctx.module, ctx.stays_inside = name, False
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return (grad, None) if ctx.stays_inside else _refuse(ctx.module)


def _refuse(name: str) -> NoReturn:
    raise ValueError(
        f"the loss reads an activation that a hook on {name} kept, of which each rank holds only some units: hook a "
        "module whose output is whole, such as a layer, its attention or its MLP"
    )
