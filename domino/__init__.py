"""Hides communication behind compute, in any PyTorch model, by cutting a micro-batch into slices that take turns.

    def block(x):
        x = x + (yield from domino.all_reduce(attention(norm1(x)), group))
        return x + (yield from domino.all_reduce(mlp(norm2(x)), group))

    outputs = domino.run([block(piece.of(x)) for piece in domino.split(batch, length, "batch")])

Read scheduler.py and then collectives.py. The names below are the public ones.
"""

from domino.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from domino.group import Group
from domino.scheduler import Step, run
from domino.slices import Slice, split

__all__ = ["Group", "Slice", "Step", "all_gather", "all_reduce", "all_to_all", "reduce_scatter", "run", "split"]
