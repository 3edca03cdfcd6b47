"""A parallel model's whole weights, on the way to a file and back, and the norm of its whole gradient."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from domino.group import Group
from domino.models import saved_parts
from domino.models.agreement import exchange, require_every_rank
from domino.models.fsdp import reshard
from domino.models.layers import cuts_of
from domino.models.layout import Layout, layout_of
from domino.models.parts import cut_like, gathered, is_cut, local
from domino.private import dtensor_like, foreach_mul_, foreach_norm


def guard_saving(layout: Layout) -> None:
    """Has the model load and save whole weights, and refuse to save or load a part as if it were the whole."""
    layout.model.register_load_state_dict_pre_hook(_before_loading)
    saved_parts.watch(layout.group)
    for module in layout.model.modules():
        if hasattr(module, "save_pretrained") and cuts_of(module):
            vars(module)["save_pretrained"] = partial(_save_whole, module, module.save_pretrained)


def _before_loading(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Cuts the whole tensors in `state`, and refuses parts that are another rank's."""
    layout, parts, foreign = layout_of(model), False, False
    layout.adopt(model)
    reshard(model)
    for name, parameter in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        given = state.get(name)
        if not (isinstance(given, Tensor) and isinstance(parameter, DTensor)):
            continue
        if isinstance(given, DTensor):
            parts |= is_cut(given)
            if is_cut(given) and saved_parts.place(given) != saved_parts.place(parameter):
                foreign = True
            elif is_cut(given):
                state[name] = dtensor_like(parameter, local(given))  # a file does not name this run's process groups
            else:
                given = local(given)
        if not isinstance(given, DTensor) and given.shape == parameter.shape:
            state[name] = cut_like(parameter, given)
    if parts and any(row[0] for row in exchange([foreign], layout.exact)):
        raise ValueError(
            "this state dict holds one rank's part of the weights, and another rank or layout was given it. Save "
            "domino.full_state_dict(model) in its place, or use torch.distributed.checkpoint"
        )


def _save_whole(
    model: nn.Module, save: Any, *args: Any, state_dict: Mapping[str, Any] | None = None, **kwargs: Any
) -> Any:
    if state_dict and not any(isinstance(x, DTensor) for x in state_dict.values()):
        return save(*args, state_dict=dict(state_dict), **kwargs)  # transformers empties the dict that it saves
    group = layout_of(model).exact
    require_every_rank(group, "save_pretrained")
    first = group.ranks[group.rank] == 0  # transformers writes on no other rank
    state = whole_state(state_dict or model.state_dict(), keep=first)
    if 0 not in group.ranks:
        return None
    saved = False
    try:
        result = save(*args, state_dict=state, **kwargs) if first else None
        saved = True
    finally:
        all_saved = all(row[0] for row in exchange([saved], group))  # so no rank goes on before the files are there
    if not all_saved:
        raise ValueError("save_pretrained failed on the first rank")
    return result


def whole_state(state: Mapping[Any, Any], keep: bool = True) -> dict[Any, Any]:
    """Returns a copy of a state dict with whole tensors on the host, and ties kept. Every rank must call it.

    A rank that does not `keep` it only helps, and gets an empty dict.
    """
    copies: dict[Any, Tensor | None] = {}
    result = {}
    for name, x in state.items():
        if isinstance(x, Tensor):
            own = local(x)
            key = own.untyped_storage()._cdata, own.storage_offset(), x.shape, own.stride(), x.dtype
            if key not in copies:
                whole = gathered(x)
                copies[key] = whole.to("cpu", copy=True) if keep else None
            x = copies[key]
        result[name] = x
    return result if keep else {}


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns a copy of the uncut model's `state_dict()`, on the host. Every rank calls it, and gets it."""
    layout_of(model)
    state = model.state_dict()
    state.update(whole_state(state))
    return state


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float = math.inf) -> Tensor:
    """Scales the gradients so that the whole model's norm is at most `max_norm`, and returns that norm as it was.

    Every rank calls it. It sends one number along each axis of the mesh, and sums in at least fp32.
    """
    layout = layout_of(model)
    reshard(model)
    parameters = list(model.parameters())
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    wide = torch.float64 if any(x.dtype == torch.float64 for x in parameters) else torch.float32
    mesh = max((x.device_mesh for x in parameters if isinstance(x, DTensor)), key=lambda x: x.ndim, default=None)
    rank = list(mesh.get_coordinate() or ()) if mesh else []

    def is_counted_here(grad: Tensor) -> bool:
        """Says whether this rank counts the gradient. Of the ranks that hold the same values, the first does."""
        placements = grad.placements if isinstance(grad, DTensor) else ()
        cut = [False] * (len(rank) - len(placements)) + [not each.is_replicate() for each in placements]
        return all(is_cut_there or index == 0 for is_cut_there, index in zip(cut, rank))

    counted = [local(grad) for grad in grads if is_counted_here(grad)]
    norms = foreach_norm(counted, 2, dtype=wide) if counted else ()
    squares = torch.stack([torch.zeros((), dtype=wide, device=layout.device), *norms]).square().sum(0, keepdim=True)
    for process_group in mesh.get_all_groups()[:-1] if mesh else ():
        squares = Group(process_group).all_reduce(squares).wait()
    norm = layout.exact.all_reduce(squares).wait()[0].sqrt()
    if max_norm != math.inf and grads:
        foreach_mul_([local(grad) for grad in grads], (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
