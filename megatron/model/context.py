"""What a layer knows besides its input: the micro-batch that all slices share, and its own slice of it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domino import Slice
from domino.attention import Sight
from domino.scheduler import Meeting
from domino.slices import cut
from megatron.batch import Batch
from megatron.model.balance import Balance
from megatron.model.parts import Parts
from megatron.parallel.initial import seed_from
from megatron.parallel.residual import Residual


@dataclass
class Shared:
    """One micro-batch in one stage. The dicts are by layer, and an entry lives only while slices pass through it."""

    batch: Batch
    counters: tuple[int, ...] | None  # (seed, iteration, micro-batch) in training; None turns dropout off
    balance: Balance | None = None
    keys_values: dict[int, tuple[list[Tensor], list[Tensor]]] = field(default_factory=dict)
    meetings: dict[int, Meeting[Any, Any]] = field(default_factory=dict)


class Context:
    """One slice. Its tokens are counted row by row, and each CP rank holds a consecutive part of them."""

    def __init__(self, parts: Parts, shared: Shared, piece: Slice) -> None:
        self._parts, self.shared, self.piece = parts, shared, piece
        mesh, model = parts.mesh, parts.model
        held = cut(len(piece.rows) * len(piece.positions), mesh.cp.size)
        self.token_counts, self._own = [len(part) for part in held], held[mesh.cp.rank]
        sharding = parts.config.parallel.activation_sharding
        self.residual = Residual(mesh.tp, sharding, len(self._own), model.hidden_size, redo_norms=parts.selective)
        self.rope = parts.rope.at(piece.positions) if parts.rope else None
        self.training = shared.counters is not None

    def tokens_of(self, values: Tensor) -> Tensor:
        """This rank's tokens' entries of a [micro-batch, sequence] tensor."""
        return self.piece.of(values).reshape(-1)[self._own.start : self._own.stop]

    @cached_property
    def places(self) -> Tensor:
        """Each token's index in the flattened micro-batch."""
        tokens = self.shared.batch.tokens
        return self.tokens_of(torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape))

    @cached_property
    def sight(self) -> Sight:
        return Sight(self.piece, self._parts.mesh.device, self._parts.model.window, self.shared.batch.first_keys)

    def earlier(self, layer: int, k: Tensor, v: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The keys and values that this slice attends to: those of earlier slices of the sequence, and its own."""
        if self.piece.shape[1] == self.shared.batch.tokens.shape[1]:
            return [k], [v]
        keys, values = self.shared.keys_values.pop(layer, ([], []))
        assert len(keys) == self.piece.index, "slices reach a layer in order"
        keys, values = [*keys, k], [*values, v]
        if len(keys) < self.piece.count:
            self.shared.keys_values[layer] = keys, values
        return keys, values

    def seed(self, site: str, *, across_tp: bool = False) -> int:
        """A dropout seed: the same in a rerun, and on TP ranks that hold the same activation; else different."""
        mesh = self._parts.mesh
        return seed_from(self.shared.counters, site, self.piece.index, mesh.cp.rank, 0 if across_tp else mesh.tp.rank)

    def dropout(self, x: Tensor, site: str) -> Tensor:
        """Hidden dropout, on a tensor in the residual stream's layout."""
        rate = self._parts.model.hidden_dropout
        if not (self.training and rate):
            return x
        generator = torch.cuda.default_generators[x.device.index] if x.is_cuda else torch.default_generator
        generator.manual_seed(self.seed(site, across_tp=not self.residual.sharded))
        return F.dropout(x, rate)
