"""Which of our logical tensors each of Hugging Face's holds, and how. One table of names serves both directions."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from megatron.checkpoint.hf.family import Family
from megatron.checkpoint.pieces import Piece, Shape, Stored, join
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.spec.model import describe
from megatron.spec.weights import Weight


@dataclass(frozen=True)
class Packed:
    """One of their tensors. It joins its parts' rows, or has an entry for each expert, which joins that expert's."""

    name: str
    parts: Sequence[Weight]  # expert by expert
    transposed: bool
    experts: int | None
    alternating: bool = False  # the parts take turns, row by row
    groups: int = 1  # each part is cut into this many blocks of rows, which take turns

    @property
    def shape(self) -> Shape:
        shape = (sum(part.shape[0] for part in self.parts) // (self.experts or 1), *self.parts[0].shape[1:])
        return (*([self.experts] if self.experts else []), *(shape[::-1] if self.transposed else shape))

    def unpack(self, stored: Stored) -> list[Stored]:
        entries = stored.unstack() if self.experts else [stored]
        entries = [each.transposed() for each in entries] if self.transposed else entries
        if (count := len(self.parts) // len(entries)) == 1:
            return entries
        if self.alternating:
            return [_every(each, count, first) for each in entries for first in range(count)]
        sizes = [part.shape[0] // self.groups for part in self.parts[:count]]
        return [
            join([entry.rows(group * sum(sizes) + end - size, size) for group in range(self.groups)])
            for entry in entries
            for size, end in zip(sizes, accumulate(sizes))
        ]

    def pack(self, parts: Sequence[Stored]) -> Tensor:
        if not self.experts:
            return self._entry(parts)
        whole, count = torch.empty(self.shape, dtype=parts[0].dtype), len(parts) // self.experts
        for expert in range(self.experts):
            whole[expert] = self._entry(parts[expert * count : (expert + 1) * count])
        return whole

    def _entry(self, parts: Sequence[Stored]) -> Tensor:
        if self.alternating:
            rows = torch.stack([part.read() for part in parts], 1).flatten(0, 1)
            return rows.t() if self.transposed else rows
        sizes = [part.shape[0] // self.groups for part in parts]
        joined = join([part.rows(i * size, size) for i in range(self.groups) for part, size in zip(parts, sizes)])
        return (joined.transposed() if self.transposed else joined).read()


def packing(family: Family, model: ModelConfig, moe: MoEConfig) -> list[Packed]:
    """Returns the packed tensors, in the model's order."""
    rules = [(re.compile(pattern), to) for pattern, to in reversed(family.names.items())]  # a variant's come first
    parts = defaultdict(list)
    for name, weight in describe(model, moe).weights.items():
        stem, dot, leaf = name.rpartition(".")
        found = (
            (rule.fullmatch(text), to + end) for rule, to in rules for text, end in ((name, ""), (stem, dot + leaf))
        )
        parts[next(match.expand(to) for match, to in found if match)].append(weight)

    def packed(name: str, weights: list[Weight]) -> Packed:
        if stems := next((stems for pattern, stems in family.orders.items() if re.fullmatch(pattern, name)), None):
            weights = sorted(weights, key=lambda weight: stems.index(weight.name.split(".")[-2]))
        entries = moe.num_experts if re.fullmatch(family.stacked, name) else None
        return Packed(
            name,
            weights,
            transposed=bool(re.fullmatch(family.transposed, name)),
            experts=1 if re.fullmatch(family.one_row, name) else entries,
            alternating=bool(re.fullmatch(family.alternating, name)),
            groups=next((count(model) for pattern, count in family.grouped.items() if re.fullmatch(pattern, name)), 1),
        )

    return [packed(name, weights) for name, weights in parts.items()]


def _every(stored: Stored, step: int, first: int) -> Stored:
    """Rows `first`, `first + step` and so on."""

    def thinned(piece: Piece) -> Piece:
        skip = (first - piece.start[0]) % step
        start, rows = (piece.start[0] + skip) // step, len(range(skip, piece.size[0], step))
        return piece.then((start, *piece.start[1:]), (rows, *piece.size[1:]), lambda values: values[skip::step])

    return Stored((stored.shape[0] // step, *stored.shape[1:]), stored.dtype, [*map(thinned, stored.pieces)])
