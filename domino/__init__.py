"""Hides communication behind compute, in any PyTorch model, by cutting a micro-batch into slices that take turns.

    def block(x):
        x = x + (yield from domino.all_reduce(attention(norm1(x)), group))
        return x + (yield from domino.all_reduce(mlp(norm2(x)), group))

    outputs = domino.run([block(piece.of(x)) for piece in domino.split(batch, length, "batch")])

Or, with no change to the model, `domino.parallelize(model, process_group)`.

Read scheduler.py and then collectives.py. The names below are the public ones.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from domino.slices import Slice, split

if TYPE_CHECKING:
    from domino.attention import AttentionMask, attend
    from domino.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
    from domino.group import Group
    from domino.models import clip_grad_norm_, full_state_dict, load_pretrained, parallel_trainer, parallelize
    from domino.scheduler import Step, run

__all__ = [
    "AttentionMask",
    "Group",
    "Slice",
    "Step",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "attend",
    "clip_grad_norm_",
    "full_state_dict",
    "load_pretrained",
    "parallel_trainer",
    "parallelize",
    "reduce_scatter",
    "run",
    "split",
]

_HOMES = {
    "attention": ("AttentionMask", "attend"),
    "collectives": ("all_gather", "all_reduce", "all_to_all", "reduce_scatter"),
    "group": ("Group",),
    "models": ("clip_grad_norm_", "full_state_dict", "load_pretrained", "parallel_trainer", "parallelize"),
    "scheduler": ("Step", "run"),
}


def __getattr__(name: str) -> Any:
    """Imports PyTorch at first use, so that planning a job with `domino.slices` does not wait for it."""
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"domino.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'domino' has no attribute {name!r}")
