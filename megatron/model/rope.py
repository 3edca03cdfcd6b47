"""RoPE's tables, built once in float64 for the full sequence length. A slice reads the rows of its own positions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from domino import Slice
from megatron.batch import Batch
from megatron.spec.rope import LongRope, RopeSpec, Yarn


class Rope:
    def __init__(self, spec: RopeSpec, length: int, device: torch.device, dtype: torch.dtype) -> None:
        pairs = torch.arange(spec.pairs, dtype=torch.float64, device="cpu")
        frequencies = spec.base ** -(pairs / spec.pairs)
        if spec.llama3_factor:  # slow waves are stretched, fast ones kept, those between blended
            kept = ((8192 * frequencies / (2 * math.pi) - 1) / 3).clamp(0, 1)
            frequencies = frequencies * (kept + (1 - kept) / spec.llama3_factor)
        if isinstance(spec.stretch, Yarn):
            ramp = _ramp(spec, spec.stretch, pairs)
            frequencies = frequencies * (1 - ramp + ramp / spec.stretch.factor)

        def tables(frequencies: Tensor) -> Tensor:
            positions = torch.arange(length, dtype=torch.float64, device="cpu") / spec.interpolation
            angles, dim = torch.outer(positions, frequencies), -1 if spec.interleaved else -2
            cos, sin = angles.cos() * spec.magnitude, angles.sin() * spec.magnitude
            return torch.stack([torch.stack(both, dim).flatten(1).unsqueeze(1) for both in ([cos, cos], [-sin, sin])])

        self._length, kinds = length, [frequencies]
        self._short_up_to: int | None = None  # with LongRoPE, the rows for longer examples follow those for short ones
        if isinstance(spec.stretch, LongRope):
            kinds = [frequencies / pairs.new_tensor(spec.stretch.short)]
            if length > spec.stretch.context:
                self._short_up_to = spec.stretch.context
                kinds.append(frequencies / pairs.new_tensor(spec.stretch.long))
        both = torch.cat([tables(each) for each in kinds], 1)
        self._cos, self._sin = (table.to(device, dtype, copy=True) for table in both)

    def of(self, batch: Batch, piece: Slice) -> tuple[Tensor, Tensor]:
        """Returns the tables' rows for a slice's tokens. LongRoPE chooses its factors for each example alone."""
        if self._short_up_to is None:
            return self.at(piece.of(batch.position_ids) if batch.own_positions else piece.positions)
        examples, positions = batch.examples(), batch.position_ids
        if not batch.own_positions:
            positions = torch.arange(examples.shape[1], device=examples.device).expand_as(examples)
        within = positions if batch.own_positions else positions - examples
        starts, beyond = examples.clamp(min=0), (within >= self._short_up_to) & (examples >= 0)
        is_long = torch.zeros_like(starts).scatter_add_(1, starts, beyond.long()).gather(1, starts) > 0
        return self.at(piece.of(torch.where(is_long & (examples >= 0), positions + self._length, positions)))

    def at(self, rows: range | Tensor) -> tuple[Tensor, Tensor]:
        """Returns cosines and signed sines, each of shape [*rows, 1, rotated width]."""
        if isinstance(rows, range):
            return self._cos[rows.start : rows.stop], self._sin[rows.start : rows.stop]
        cos, sin = (table.index_select(0, rows.flatten()).unflatten(0, rows.shape) for table in (self._cos, self._sin))
        return cos, sin


class QueryScale(NamedTuple):
    """A factor on the queries, which grows in steps with a token's position in its example."""

    beta: float
    interval: int
    device: torch.device
    dtype: torch.dtype

    def of(self, batch: Batch, piece: Slice) -> Tensor:
        """Returns the factors for a slice's tokens, to multiply [rows, length, heads, width] by."""
        if batch.own_positions:
            positions = piece.of(batch.position_ids)
        else:
            positions = torch.arange(piece.positions.start, piece.positions.stop, device=self.device)
            if batch.first_keys is not None:
                positions = positions - piece.of(batch.first_keys).to(self.device)
        steps = (positions // self.interval).to(torch.promote_types(self.dtype, torch.float32))
        return (1 + self.beta * steps.log1p()).to(self.dtype)[..., None, None]


def _ramp(spec: RopeSpec, yarn: Yarn, pairs: Tensor) -> Tensor:
    """How much of the stretch each pair takes: 0 for fast waves, 1 for slow ones."""
    start, end = (
        spec.pairs * (math.log(yarn.context / (2 * math.pi)) - math.log(turns)) / math.log(spec.base)
        for turns in yarn.turns
    )
    if yarn.rounded:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, 2 * spec.pairs - 1)
    return ((pairs - start) / (end - start or 0.001)).clamp(0, 1)
