"""The final norm, the output layer, which is cut over TP by vocabulary, and the loss.

Logits are never gathered. Each rank reduces its own to two numbers a token, their log-sum-exp and the label's logit,
and one all-gather of those gives every rank the cross-entropy.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from domino import Step
from domino.linear import Affine, Operand, linears
from megatron.errors import UserError
from megatron.model.builder import ModelBuilder, Norm
from megatron.model.context import Context
from megatron.model.residual_stream import ResidualStream
from megatron.parallel.layers import Table

TokenLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes each token's cross-entropy, the log-sum-exp of its logits and its label, and returns its loss."""


def checked_losses(losses: object, labels: Tensor) -> Tensor:
    """Returns what a user's loss has returned, if it has the right shape."""
    if not isinstance(losses, Tensor) or losses.shape != labels.shape:
        raise UserError("Recipe's loss must return a vector with each token's loss. Take no mean or sum in it.")
    return losses


class Head(nn.Module):
    def __init__(self, builder: ModelBuilder, tied: Table | None, loss: TokenLoss | None) -> None:
        super().__init__()
        self._builder, self._loss = builder, loss
        if builder.mesh.tp.size > 1 and any(each.requires_grad for each in self.parameters()):
            raise UserError("Recipe's loss has parameters, whose gradients each TP rank would add again. Freeze them.")
        self.norm = Norm(builder, builder.spec.head.norm)
        self.words = tied or Table(
            builder.mesh.position.place([builder.spec.head.words])[0], builder.mesh, builder.dtype
        )

    def forward(self, x: Tensor | ResidualStream, context: Context) -> Step[Tensor]:
        """The slice's loss, or in training with multi-token prediction, the normed stream, which that then scores."""
        batch, normed = context.shared.batch, (yield from context.stream(x).normed(self.norm))
        if "predictions" in context.shared.auxiliary:
            return normed.value()
        step = self.score(normed, batch.labels, batch.loss_mask, context)
        del normed  # a gathered input must not outlive its matmul
        return (yield from step)

    def score(self, x: Operand, labels: Tensor, mask: Tensor, context: Context) -> Step[Tensor]:
        """The sum of this slice's masked losses, over this CP rank's tokens. Labels and mask are the micro-batch's."""
        tp, labels = self._builder.mesh.tp, context.tokens_of(labels)
        own = self._summarise(self._scaled(x), labels, max(context.token_counts))
        del x
        normaliser, target = own.unbind(1)
        if tp.size > 1:
            gathering = tp.exact.all_gather(own.detach().unsqueeze(0))
            tp.link.book(0)  # it is small, but queues behind the other pass of a pair
            yield
            # Every rank computes the same loss, so each has its own logits' whole gradient with no collective.
            normalisers, targets = gathering.wait().select_scatter(own, 0, tp.rank).unbind(2)
            normaliser, target = normalisers.logsumexp(0), targets.sum(0)
        losses = normaliser - target
        if self._loss is not None and context.shared.training:
            own_loss = context.seeded(self._loss, "loss", across_tp=True)
            losses = checked_losses(own_loss(losses, normaliser, labels), labels)
        return (losses * context.tokens_of(mask)).sum()

    def logits(self, x: Tensor | ResidualStream, context: Context) -> Step[Tensor]:
        """This rank's columns of the logits."""
        return self._logits(self._scaled((yield from context.stream(x).normed(self.norm))))

    def _scaled(self, x: Operand) -> Operand:
        """The logits' multiplier is applied to the matmul's input, which is far smaller than its output."""
        scale, before = self._builder.model.logits_multiplier, x.before
        return x if scale == 1 else x._replace(before=lambda rows: (before(rows) if before else rows) * scale)

    def _logits(self, x: Operand) -> Tensor:
        return linears(x, [Affine(self.words.weight)], self._builder.mesh.link)[0]

    def _summarise(self, x: Operand, labels: Tensor, most_tokens: int) -> Tensor:
        """Returns two numbers for each token.

        Past the limit, tokens go in chunks whose logits are computed again in backward.
        """
        builder, summarise = self._builder, self._builder.kernels.summarise
        tokens = builder.spec.head.chunk_tokens(builder.config.compute.logits_chunk_size, builder.mesh.tp.size)
        if most_tokens <= tokens:
            return summarise(self._logits(x), *self.words.locate(labels))

        def chunk(rows: Tensor, ids: Tensor) -> Tensor:
            # No link: a weight gradient that was deferred would keep the chunk's logit gradients alive.
            return summarise(linears(Operand(rows), [Affine(self.words.weight)])[0], *self.words.locate(ids))

        chunks = zip(x.value().split(tokens), labels.split(tokens))
        return torch.cat([checkpoint(chunk, *both, use_reentrant=False, preserve_rng_state=False) for both in chunks])
