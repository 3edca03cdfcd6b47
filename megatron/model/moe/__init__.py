"""Mixture of experts. Experts are dealt over EP, and each one's width is cut over ETP, like an MLP's.

Where ETP is TP, every TP rank routes the same tokens, and the result is summed over TP once, with the shared expert's.
Else the layer is folded: a TP rank routes its own tokens, sends each to every rank that has a part of its experts, and
sums what comes back. Under sequence parallelism it then has no collective over TP.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from domino import Step
from domino.linear import Operand
from domino.scheduler import together
from domino.slices import cut, share
from megatron.fused.expert_reference import count
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context
from megatron.model.mlp import MLP
from megatron.model.moe.experts import Experts
from megatron.model.moe.router import Router
from megatron.model.sublayer import SublayerModule
from megatron.parallel.experts import CountedDispatch, Sizes, TokenDispatch
from megatron.parallel.layers import Parameters, in_chunks
from megatron.spec.experts import MoeSpec
from megatron.spec.sublayers import AffineSpec


class MoE(SublayerModule):
    def __init__(self, builder: ModelBuilder, spec: MoeSpec, closing_chunks: int = 1) -> None:
        super().__init__(builder, spec, closing_chunks)
        self._layer = spec.layer.depth
        mesh, gate = builder.mesh, AffineSpec(spec.shared_gate())
        self.router, self.experts = Router(builder, spec), Experts(builder, spec.experts)
        self.shared = MLP(builder, spec.shared) if spec.shared else None
        self.shared_gate = Parameters(gate, mesh, builder.dtype) if spec.gates_shared else None
        self.folded, ep, each = mesh.layout.folded, mesh.layout.ep, mesh.ep.size // mesh.layout.ep
        owners = [range(i * each, (i + 1) * each) for i, held in enumerate(cut(spec.count, ep)) for _ in held]
        self._owners = torch.tensor([*owners, [mesh.ep.size] * each], device=mesh.device)  # last, a dropped choice's

    def forward(self, x: Operand | Tensor, context: Context) -> Step[Tensor]:
        if not isinstance(x, Operand):
            x = yield from context.operand(x, every_token=not self.folded)
        tokens, places, residual, mesh = x.value(), context.places, context.residual, self._builder.mesh
        if self.folded:
            tokens, places = residual.own_tokens(tokens), residual.own_tokens(places)
        choices, weights, counts = yield from self.router(tokens, places, context)
        seed = x.seed
        if mesh.ep.size == 1:
            out = (yield from self.experts(tokens, choices, weights, counts, choices.numel(), context, seed))(None)
            shared = yield from self._shared(tokens, seed)
        else:
            dispatch, sent = self._dispatch(choices, counts, context)
            notes = torch.cat(
                [weights, (choices + 1).to(weights.dtype)], 1
            )  # a row of padding, all zeros, chooses none
            going = [dispatch.there(notes, mesh.ep_counts), dispatch.there(tokens, mesh.ep), self._shared(tokens, seed)]
            notes, out, shared = yield from together(going)
            weights, chosen = notes.chunk(2, 1)
            choices = chosen.long() - 1
            counts = self._arrived(dispatch, choices, sent, context)
            work = self.experts(out, choices, weights, counts, dispatch.sizes.choices, context, seed)
            del out
            sums, chunks = (yield from work), self.chunks(context, usual=1)
            step = (
                dispatch.back(sums(None))
                if chunks == 1
                else in_chunks(sums, dispatch.back, tokens.shape[1], chunks, mesh)
            )
            del sums
            out = yield from step
        step = (residual.from_own_tokens if self.folded else residual.collect)(out + shared if self.shared else out)
        del out, shared
        return (yield from step)

    def _dispatch(self, choices: Tensor, counts: Tensor, context: Context) -> tuple[TokenDispatch, Tensor]:
        """Returns the tokens' way to their experts, and how many go to each rank."""
        mesh, kernels, limits = self._builder.mesh, self._builder.kernels.experts, self._builder.dispatch_limits
        ranks = self._owners[choices].flatten(1).sort().values
        ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], mesh.ep.size)  # a token goes to a rank once
        tokens = count(ranks, mesh.ep.size)
        if limits.padding:
            each, rows = limits.sizes(
                self._layer, self._most_tokens(context), min(choices.shape[1], len(self.experts.own))
            )
            sizes = Sizes([each] * mesh.ep.size, [each] * mesh.ep.size, rows)
            order = kernels.sort(ranks, 0, torch.full_like(tokens, each), each * mesh.ep.size, 1)
        else:
            order = kernels.sort(ranks, 0, tokens, len(ranks) * min(ranks.shape[1], mesh.ep.size), 1)

        def pack(x: Tensor, rows: int) -> Tensor:
            return kernels.gather(x, order._replace(sources=order.sources[:rows]))

        def unpack(rows: Tensor) -> Tensor:
            return kernels.combine(rows, order)

        if limits.padding:
            return TokenDispatch(mesh, pack, unpack, sizes), tokens
        return CountedDispatch(mesh, pack, unpack, torch.cat([tokens, counts]), self.experts.own), tokens

    def _arrived(self, dispatch: TokenDispatch, choices: Tensor, sent: Tensor, context: Context) -> Tensor:
        """Returns the number of choices of each of this rank's experts, and tells the limits of the counts."""
        limits, own = self._builder.dispatch_limits, self.experts.own
        if isinstance(dispatch, CountedDispatch):
            counts = dispatch.arrived()
            if limits.watching:
                limits.note(self._layer, self._most_tokens(context), sent.max(), counts.sum())
            return counts
        counts = count((choices - own.start + 1).clamp(0, len(own) + 1), len(own) + 1)[1:]
        most, total = sent.max(), counts.sum()
        limits.note(self._layer, self._most_tokens(context), most, total)
        overflows = (most > dispatch.sizes.send[0]) | (total > dispatch.sizes.choices)
        limits.overflows.add_(overflows)
        return counts.masked_fill(overflows, 0)  # the step will run again, and until then stays within its buffers

    def _most_tokens(self, context: Context) -> int:
        """Returns the most tokens of this slice that any rank routes."""
        return len(share(max(context.token_counts), self._builder.mesh.tp.size if self.folded else 1, 0))

    def _shared(self, tokens: Tensor, seed: Tensor | None) -> Step[Tensor]:
        """A step that never yields, so that it can run under the tokens' all-to-all. Without one, an empty result."""
        yield from ()
        if self.shared is None:
            return tokens.new_empty(0)
        matmuls = self._builder.kernels.matmuls
        out = self.shared.down.matmul(self.shared.widen(Operand(tokens, seed=seed), matmuls), matmuls)
        return out if self.shared_gate is None else out * F.linear(tokens, self.shared_gate.weight).sigmoid()
