"""Weights, and which part of each a rank holds.

A `Weight` is a logical tensor: a weight as one process would hold it, with `q`, `k`, `v`, `gate` and `up` apart. A
rank's parameter is a stack, along its rows, of `Rectangle`s of weights. These records alone drive initialisation,
gradient sums, the gradient norm, the optimizer's groups and checkpoints, which is why no layout changes the model.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from domino.slices import share
from megatron.config.layout import Layout, WeightClass, kv_heads_of


class Layer(NamedTuple):
    """A part of the model, as logs name it. These sort in the order of the forward pass."""

    depth: int = 0
    name: str = ""


class Cut(NamedTuple):
    """How TP divides a weight, or ETP an expert's."""

    dim: int
    block: int = 1  # entries that stay together, such as a head's
    readers: int = 1  # query heads that read a block. Ranks divide the readers, so two may hold one block.


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]  # a matrix is [out, in]
    _: KW_ONLY
    layer: Layer = Layer()
    role: Literal["matrix", "table", "filter", "gain", "bias", "buffer"] = "matrix"  # a buffer has no gradient
    std: float = 0.0  # initial values are normal with this deviation, or, at 0, `fill`
    fill: Any = 0.0  # a number, or the whole tensor
    quantile: Callable[[float], float] | None = None  # in place of both, it turns uniform numbers into the values
    cut: Cut | None = None  # None: every TP rank holds all of it
    zero_class: WeightClass = "dense"
    expert: tuple[int, int] | None = None  # its number, of how many
    shared_expert: bool = False  # folded experts leave it whole
    vocabulary: bool = False  # it has a row for each token
    frozen: bool = False  # by a user's block: the optimizer leaves it alone
    part_of: str = ""  # names the matrix whose rows it shares with others, for an optimizer that works on matrices


Stack = tuple[Weight, ...]  # the weights of one parameter


@dataclass(frozen=True)
class Rectangle(Weight):
    rows: range
    columns: range | None = None  # None: all of every further dim
    sums: tuple[str, ...] = ()  # the groups, besides the data-parallel ones, whose ranks each hold part of its gradient

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.columns is None else (len(self.columns),)

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)


def stacked_shape(stack: Sequence[Rectangle]) -> tuple[int, int]:
    """Returns the rows and columns of the parameter that holds these rectangles, one below the other."""
    return sum(len(each.rows) for each in stack), stack[0].width


def holders(heads: int, readers: int, ranks: int, block: int) -> range:
    """Returns the ranks that have any of the heads that read a block, such as a key-value head."""
    each, longer = divmod(heads, ranks)

    def owner(head: int) -> int:
        return head // (each + 1) if head < longer * (each + 1) else (head - longer) // each

    return range(owner(block * readers), owner((block + 1) * readers - 1) + 1)


def sharing_group(tp_ranks: range) -> str:
    """Returns the name of the group in which these TP ranks sum the gradients of the blocks that they share."""
    return f"kv_{tp_ranks[0]}_to_{tp_ranks[-1]}"


class Position(NamedTuple):
    """A rank's place on the axes that cut weights."""

    tp: int = 1
    tp_rank: int = 0
    ep: int = 1
    ep_rank: int = 0
    etp: int = 1
    etp_rank: int = 0

    @classmethod
    def of(cls, layout: Layout, rank: int) -> "Position":
        place = layout.coordinates(rank)
        return cls(layout.tp, place["tp"], layout.ep, place["ep"], layout.etp, place["etp"])

    def place(self, stack: Sequence[Weight]) -> tuple[Rectangle, ...]:
        return tuple(part for weight in stack for part in self._parts(weight))

    def _parts(self, weight: Weight) -> Iterator[Rectangle]:
        if weight.expert and weight.expert[0] not in share(weight.expert[1], self.ep, self.ep_rank):
            return
        folded = self.etp != self.tp
        axis, size, rank = ("etp", self.etp, self.etp_rank) if folded and weight.expert else ("tp", *self[:2])
        whole = Rectangle(**vars(weight), rows=range(weight.shape[0]), sums=(axis,))
        if weight.cut is None or (folded and weight.shared_expert):
            yield whole
            return
        dim, block, readers = weight.cut
        heads = weight.shape[dim] // block * readers
        own = share(heads, size, rank)

        def sums(index: int) -> tuple[str, ...]:
            if readers > 1 and len(ranks := holders(heads, readers, size, index)) > 1:
                return (sharing_group(ranks),)
            return ("embedding",) if weight.name == "embedding.weight" else ()

        runs = groupby(kv_heads_of(own, readers), sums) if readers > 1 else [(sums(own.start), own)]
        for groups, run in runs:
            blocks = run if isinstance(run, range) else list(run)
            span = range(blocks[0] * block, (blocks[-1] + 1) * block)
            yield replace(whole, rows=span, sums=groups) if dim == 0 else replace(whole, columns=span, sums=groups)
