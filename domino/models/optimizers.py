"""Mends or refuses the ways in which PyTorch's loss scaling, and some optimizers, go wrong on DTensors."""

from functools import partial
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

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


def refuse_unfit_optimizers() -> None:
    """Names the cause before the first step of an optimizer that would fail in the middle of it."""

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        kind = type(optimizer)
        if "Adafactor" in kind.__name__ or kind.__module__.partition(".")[0] in _READ_RAW_MEMORY:
            ours = {x for layout in layouts for x in layout.model.parameters() if is_cut(x)}
            if any(x in ours for group in optimizer.param_groups for x in group["params"]):
                raise ValueError(
                    f"{kind.__name__} cannot update the parts of a parallel model's matrices: use an optimizer that "
                    "takes DTensors, such as PyTorch's AdamW, SGD or Muon"
                )

    register_optimizer_step_pre_hook(before_step)
