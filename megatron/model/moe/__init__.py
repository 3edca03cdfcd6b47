"""Mixture of experts. Experts are dealt over EP, and each one's width is cut over ETP, like an MLP's.

Where ETP is TP, every TP rank routes the same tokens, and the result is summed over TP once, with the shared expert's.
Else the layer is folded: a TP rank routes its own tokens, sends each to every rank that has a part of its experts, and
sums what comes back. Under sequence parallelism it then has no collective over TP.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from domino import Step
from domino.linear import Operand
from domino.recompute import remade
from domino.scheduler import together
from domino.slices import cut, share
from megatron.fused.expert_reference import count
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context
from megatron.model.mlp import MLP
from megatron.model.moe.experts import Experts, Sums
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
        self._reruns, self._reruns_shared = spec.reruns(builder.config), spec.reruns_shared(builder.config)
        self._reruns_router = spec.reruns_router(builder.config, builder.mesh.layout)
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
        rerun = context.rerun(self._reruns)
        step = rerun.record(partial(self._to_last_matmul, context), x)
        del x
        return (yield from rerun.ahead((yield from step)))

    def _to_last_matmul(self, context: Context, x: Operand) -> Step[Step[Tensor]]:
        """Does all that backward needs results of, and returns the step that does the rest."""
        mesh, seed = self._builder.mesh, x.seed
        tokens, gate, choices, weights, counts = yield from context.rerun(self._reruns_router).record(
            partial(self._route, context), x
        )
        if mesh.ep.size == 1:
            sums = yield from self.experts(tokens.tensor, choices, weights, counts, choices.numel(), context, seed)
            context.module = ""
            return self._collect(sums, None, (yield from self._shared(tokens, gate, context)), context)
        dispatch, sent = self._dispatch(choices, counts, context)
        notes = torch.cat([weights, (choices + 1).to(weights.dtype)], 1)  # a row of padding, all zeros, chooses none
        going = [dispatch.there(notes, mesh.ep_counts), dispatch.there(tokens.tensor, mesh.ep)]
        notes, arrived, shared = yield from together([*going, self._shared(tokens, gate, context)])
        weights, chosen = notes.chunk(2, 1)
        choices = chosen.long() - 1
        counts = self._arrived(dispatch, choices, sent, context)
        work = self.experts(arrived, choices, weights, counts, dispatch.sizes.choices, context, seed)
        del arrived
        return self._collect((yield from work), dispatch, shared, context)

    def _route(self, context: Context, x: Operand) -> Step[tuple[Operand, Tensor | None, Tensor, Tensor, Tensor]]:
        """Returns the tokens that this rank routes, the shared expert's gate, and the router's results."""
        tokens, places = x.value(), context.places
        if self.folded:
            tokens, places = context.residual.own_tokens(tokens), context.residual.own_tokens(places)
        gate = None if self.shared_gate is None else F.linear(tokens, self.shared_gate.weight).sigmoid()
        choices, weights, counts = yield from self.router(tokens, places, context)
        return remade(Operand(tokens, seed=x.seed)), gate, choices, weights, counts

    def _collect(self, sums: Sums, dispatch: TokenDispatch | None, shared: Tensor, context: Context) -> Step[Tensor]:
        """Computes the experts' last matmul, and takes its result back to the tokens and to the stream's layout."""
        builder, residual, chunks = self._builder, context.residual, self.chunks(context, usual=1)
        if dispatch is None:
            out = sums(None)
            del sums
        else:
            back = partial(dispatch.back, unread=residual.unread)
            if chunks == 1:
                step = back(sums(None))
            else:
                step = in_chunks(sums, back, builder.model.hidden_size, chunks, builder.mesh)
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
            return TokenDispatch(mesh, len(choices), pack, unpack, sizes), tokens
        return CountedDispatch(mesh, len(choices), pack, unpack, torch.cat([tokens, counts]), self.experts.own), tokens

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

    def _shared(self, tokens: Operand, gate: Tensor | None, context: Context) -> Step[Tensor]:
        """A step that never yields, so that it can run under the tokens' all-to-all. Without one, an empty result."""
        yield from ()
        shared, matmuls = self.shared, self._builder.kernels.matmuls
        if shared is None:
            return tokens.tensor.new_empty(0)

        def gated(tokens: Operand, gate: Tensor | None) -> Tensor:
            out = shared.down.matmul(shared.widen(tokens, matmuls), matmuls)
            return out if gate is None else out * gate

        return context.rerun(self._reruns_shared).call(gated, tokens, gate)
