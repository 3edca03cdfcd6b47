"""Multi-token prediction. Depth k joins the output of the depth before with the embedding of the token k places on.

Each depth is a unit after the head. It computes the logits of the depth before, which hides its embedding's sum.
Every rank has the whole micro-batch's tokens, so a shift crosses slices and CP ranks with no communication.
A shift stays within each packed example.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domino import Step
from domino.linear import Operand
from domino.scheduler import together
from domino.slices import share
from megatron.batch import Batch
from megatron.model.balance import Attach
from megatron.model.builder import ModelBuilder, Norm
from megatron.model.context import Context
from megatron.model.embedding import Embedding
from megatron.model.head import Head
from megatron.model.recipe import run_own
from megatron.parallel.layers import RowLinear
from megatron.spec.model import PredictionSpec
from megatron.spec.sublayers import AffineSpec


class Prediction(nn.Module):
    def __init__(
        self, builder: ModelBuilder, spec: PredictionSpec, embedding: Embedding, block: nn.Module, head: Head
    ) -> None:
        super().__init__()
        self._builder, self._name, self._depth = (
            builder,
            spec.layer.name,
            spec.layer.depth - builder.model.num_layers + 1,
        )
        self.embedding = embedding
        self.embedding_norm, self.hidden_norm = Norm(builder, spec.norms[0]), Norm(builder, spec.norms[1])
        self.join = RowLinear(AffineSpec((spec.join,)), builder.mesh, builder.dtype)
        self.block, self.final_norm = block, Norm(builder, spec.norms[2])
        self.words, self._score = head.words, head.score  # as a submodule, the table is gathered for this unit
        self._columns = share(spec.join.shape[1], builder.mesh.tp.size, builder.mesh.tp.rank)

    def forward(self, hidden: Tensor, context: Context) -> Step[Tensor]:
        """Takes the normed output of the depth before, whole. Returns its own; the last returns the loss."""
        losses: Losses | None = context.shared.auxiliary.get("predictions")
        if losses is None:  # outside training the head has made the loss, and this only passes it on
            return hidden
        builder, depth, own = self._builder, self._depth, self._columns
        tokens = context.tokens_of(losses.shifted(context.shared.batch.tokens, depth))
        lookup = self.embedding(tokens, context, f"{self._name}.embedding")
        x, _ = yield from together([lookup, self._count(hidden, depth - 1, losses, context)])
        x = (yield from context.stream(x).normed(self.embedding_norm)).value()
        x = torch.cat([x, self.hidden_norm(hidden)], 1)[:, own.start : own.stop].contiguous()
        x = yield from self.join(Operand(x), builder.kernels.matmuls, context.residual, 1)
        x = x.to(builder.stream_dtype)
        x = yield from (self.block(x, context) if builder.stock_blocks else run_own(self.block, self._name, x, context))
        x = (yield from context.stream(x).normed(self.final_norm)).value()
        return (yield from self._count(x, depth, losses, context)) if depth == builder.model.mtp_num_layers else x

    def _count(self, hidden: Tensor, depth: int, losses: "Losses", context: Context) -> Step[Tensor]:
        batch = context.shared.batch
        labels, mask = losses.shifted(batch.labels, depth), losses.shifted(batch.loss_mask, depth)
        total = yield from self._score(Operand(hidden), labels, mask, context)
        return losses.add(context.slice.index, depth, total)


class Predictions:
    """The auxiliary losses. Their totals are each depth's summed loss, and the number of tokens in that sum."""

    def __init__(self, builder: ModelBuilder) -> None:
        self._builder, self.size = builder, 2 * (builder.model.mtp_num_layers or 0)

    def open(self, layers: range, batch: Batch, scale: Tensor) -> "Losses | None":
        return Losses(self._builder, batch, scale) if self._builder.model.num_layers in layers else None

    def after_update(self, totals: Tensor, skip: Tensor) -> None:
        pass

    def report(self, totals: list[float], micro_batches: int) -> tuple[dict[str, float], dict[str, Any]]:
        means = [loss / (tokens or 1) for loss, tokens in zip(totals[::2], totals[1::2])]
        return {f"mtp_{depth} loss": mean for depth, mean in enumerate(means, 1)}, {}


class Losses:
    """The losses of one micro-batch's depths."""

    def __init__(self, builder: ModelBuilder, batch: Batch, scale: Tensor) -> None:
        depths, mask = builder.model.mtp_num_layers or 0, batch.loss_mask
        self._examples, self._counts_tokens = batch.examples(), builder.mesh.cp.rank == 0
        self._tokens = [self.shifted(mask, depth).sum(dtype=scale.dtype) for depth in range(1, depths + 1)]
        self._weight = scale * (builder.model.mtp_loss_scaling_factor / depths)
        if builder.config.optimizer.calculate_per_token_loss:  # a micro-batch then counts by its unmasked tokens
            self._weight = self._weight * mask.sum() / mask.numel()
        self._terms: list[tuple[int, Tensor]] = []
        self._carriers: dict[int, Tensor] = {}  # by slice

    def shifted(self, values: Tensor, places: int) -> Tensor:
        """Returns each token's value from `places` further on, or 0 where that lies outside its example."""
        if not places:
            return values
        inside = F.pad(self._examples, (0, places), value=-1)[:, places:] == self._examples
        return torch.where(inside & (self._examples >= 0), F.pad(values, (0, places))[:, places:], 0)

    def add(self, index: int, depth: int, total: Tensor) -> Tensor:
        """Takes a slice's summed loss at a depth. Returns that of depth 0, with the later ones' gradients attached."""
        if depth:
            self._terms.append((depth, total.detach()))
            weight = (self._weight / self._tokens[depth - 1].clamp(min=1)).to(total.dtype)
            total = Attach.apply(self._carriers[index], total, lambda: weight)
        self._carriers[index] = total
        return total

    def close(self, totals: Tensor | None) -> None:
        if totals is None:
            return
        for depth, term in self._terms:
            totals[2 * depth - 2].add_(term)
        if self._counts_tokens:
            totals[1::2].add_(torch.stack(self._tokens))
