"""Has FSDP gather a layer once for all slices.

FSDP expects one call of a layer to end before the next begins. So its hook before the layer runs for the first slice
that comes, and its hook after the layer for the last that leaves. Backward mirrors that order: it gathers the layer
before the last slice's gradient enters, and reduces its gradients when the first slice's has left.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from domino.models.layout import Layout
from domino.models.tasks import current
from domino.models.trees import map_tensors
from domino.private import fsdp_precision

Hook = Callable[..., Any]


def is_unit(module: nn.Module) -> bool:
    """Says whether `fully_shard` was given this module."""
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def reshard(model: nn.Module) -> None:
    """Puts the sharded parameters back. FSDP leaves its outermost module gathered after a call without a backward."""
    units: list[Any] = [module for module in model.modules() if is_unit(module)]
    for unit in units:
        unit.reshard()


def share_among_slices(unit: nn.Module, layout: Layout) -> None:
    for hooks, once in ((unit._forward_pre_hooks, _before), (unit._forward_hooks, _after)):
        for key, hook in hooks.items():
            if str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp"):
                hooks[key] = partial(once, hook, layout)


def _before(hook: Hook, layout: Layout, unit: nn.Module, args: Any, kwargs: Any) -> Any:
    binding, task = layout.binding, current()
    if binding is None or task is None:
        return hook(unit, args, kwargs)
    entered = binding.entered[unit]
    if task in entered and binding.slices > 1:
        raise ValueError(
            f"a {type(unit).__name__} is called twice in one forward pass, so slices cannot share its gathered "
            "parameters: pass a module around both calls to fully_shard in its place"
        )
    entered.append(task)
    if len(entered) == 1 or binding.slices == 1:
        with binding.in_own_precision():
            inputs = hook(unit, args, kwargs)
        binding.bind(binding.places.of_unit[unit])
    else:
        policy = fsdp_precision(unit)
        inputs = _cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)
    return None if binding.check else inputs


def _after(hook: Hook, layout: Layout, unit: nn.Module, args: Any, output: Any) -> Any:
    binding = layout.binding
    if binding is None or current() is None:
        return hook(unit, args, output)
    binding.left[unit] += 1
    if binding.left[unit] % binding.slices == 0:
        with binding.in_own_precision():
            output = hook(unit, args, output)
    else:
        output = _cast(output, fsdp_precision(unit).output_dtype)
    return None if binding.check else output


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    """Casts as FSDP's hook would have."""
    return tree if dtype is None else map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)
