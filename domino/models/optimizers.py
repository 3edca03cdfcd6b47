"""Mends or refuses the ways in which PyTorch's loss scaling, optimizers and their saved state go wrong on DTensors."""

from functools import partial
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from domino.models import saved_parts
from domino.models.agreement import exchange
from domino.models.layout import Layout
from domino.models.parts import is_cut
from domino.private import wrap_dtensor_unscale

_READ_RAW_MEMORY = ("apex", "bitsandbytes", "deepspeed", "transformer_engine")  # packages whose kernels take pointers

layouts: WeakSet[Layout] = WeakSet()


def share_overflows() -> None:
    """Has `GradScaler` skip a step on all ranks if one rank's part of a gradient overflowed.

    PyTorch asks the other ranks only along the axes that cut the first gradient in its list, which may be a norm's.
    """

    def most_cut_first(handler: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        grads = sorted(args[0], key=lambda x: sum(each.is_replicate() for each in getattr(x, "placements", ())))
        handler(operator, (grads, *args[1:]), kwargs)

    wrap_dtensor_unscale(lambda handler: partial(most_cut_first, handler))


def guard_optimizers() -> None:
    """Checks each optimizer of a parallel model before its first step, and before the first after each load."""
    checked: WeakSet[Optimizer] = WeakSet()
    hooked: WeakSet[Optimizer] = WeakSet()

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer in checked:
            return
        held = {x for group in optimizer.param_groups for x in group["params"] if is_cut(x)}
        ours = [layout for layout in layouts if not held.isdisjoint(layout.model.parameters())]
        if ours:
            _refuse_unfit(type(optimizer))
            _refuse_foreign_state(optimizer, held, min(ours, key=lambda layout: layout.group.ranks))
            if optimizer not in hooked:
                optimizer.register_load_state_dict_post_hook(checked.discard)
                hooked.add(optimizer)
        checked.add(optimizer)

    register_optimizer_step_pre_hook(before_step)


def _refuse_unfit(kind: type) -> None:
    """Names the cause for an optimizer that would fail in the middle of its step."""
    if "Adafactor" in kind.__name__ or kind.__module__.partition(".")[0] in _READ_RAW_MEMORY:
        raise ValueError(
            f"{kind.__name__} cannot update the parts of a parallel model's matrices: use an optimizer that "
            "takes DTensors, such as PyTorch's AdamW, SGD or Muon"
        )


def _refuse_foreign_state(optimizer: Optimizer, held: set[Any], layout: Layout) -> None:
    """Refuses a loaded state whose parts are another rank's."""
    foreign = [
        saved_parts.place(x) != saved_parts.place(parameter)
        for parameter in held
        for x in optimizer.state.get(parameter, {}).values()
        if is_cut(x) and x.shape == parameter.shape
    ]
    if foreign and any(row[0] for row in exchange([any(foreign)], layout.exact)):
        raise ValueError(
            "the optimizer has loaded one rank's part of its state on another rank or layout. Have each rank save and "
            "load a file of its own, or use torch.distributed.checkpoint"
        )
