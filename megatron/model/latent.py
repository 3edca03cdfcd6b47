"""Latent attention. Every TP rank computes the narrow latents, and expands them into its own heads."""

import torch
from torch import Tensor

from domino import Step
from domino.linear import Operand, linears
from domino.slices import share
from megatron.fused.reference import Heads
from megatron.model.attention import Attending
from megatron.model.context import Context
from megatron.model.parts import Norm, Parts
from megatron.parallel.layers import Parameters
from megatron.parallel.ulysses import Ulysses
from megatron.spec.latent import LatentSpec


class LatentAttention(Attending):
    def __init__(self, parts: Parts, spec: LatentSpec) -> None:
        super().__init__()
        self._spec, mesh = spec, parts.mesh
        self.down = Parameters(spec.down(), mesh, parts.dtype)
        self.q_norm, self.kv_norm = (Norm(parts, norm) if norm else None for norm in spec.norms)
        self.q, self.kv = (Parameters(each, mesh, parts.dtype) for each in (spec.queries(), spec.keys_values()))
        self.norm_inputs = {name: (rank,) for name, rank in zip(("q_norm", "kv_norm"), spec.ranks) if rank}
        heads = share(spec.heads, mesh.tp.size, mesh.tp.rank)
        self._heads = len(heads)
        self._ulysses = Ulysses(mesh.cp, heads, None, spec.value_width, mesh.device) if mesh.cp.size > 1 else None
        self.finish(parts, spec, self._ulysses.heads if self._ulysses else heads)

    def forward(self, x: Operand | Tensor, context: Context) -> Step[Tensor]:
        if not isinstance(x, Operand):
            x = yield from context.operand(x)
        parts, spec = self._parts, self._spec
        pieces = self._expand(x)
        del x
        if self._ulysses is None:
            if parts.overlap.pauses_between_matmuls:
                yield
            out = self._attend(pieces, context)
        else:
            arriving = self._ulysses.to_heads(torch.cat(pieces, 2), context.token_counts)
            del pieces
            pieces = (yield from arriving).split_with_sizes([spec.width, spec.expanded, spec.rotated], 2)
            out = yield from self._ulysses.to_tokens(self._attend(pieces, context), context.token_counts)
        del pieces
        return (yield from self.out(Operand(out), parts.kernels.matmuls, context.residual, parts.overlap.chunks))

    def _expand(self, x: Operand) -> tuple[Tensor, ...]:
        """[tokens, heads, width] each: queries, keys without RoPE beside values, and the part that keys share."""
        spec, link, matmuls = self._spec, self._parts.mesh.link, self._parts.kernels.matmuls

        def up(latent: Tensor, norm: Norm | None, matrix: Parameters) -> Tensor:
            return linears(Operand(latent if norm is None else norm(latent)), [matrix.affine], link, matmuls)[0]

        down, *direct = linears(x, [self.down.affine, *[self.q.affine] * (not spec.ranks[0])], link, matmuls)
        q_latent, kv_latent, key = down.split_with_sizes([*spec.ranks, spec.rotated], 1)
        q, kv = direct[0] if direct else up(q_latent, self.q_norm, self.q), up(kv_latent, self.kv_norm, self.kv)
        sizes = len(down), self._heads
        return q.view(*sizes, spec.width), kv.view(*sizes, spec.expanded), key.unsqueeze(1).expand(*sizes, -1)

    def _attend(self, pieces: tuple[Tensor, ...], context: Context) -> Tensor:
        q, kv, key = pieces
        layout = Heads(*context.slice.shape, q.shape[1], q.shape[1], self._spec.width, context.rope(self._rope), True)
        q, k, v = self._parts.kernels.join_latent(q, kv, key, layout)
        return self.mix(q, k, v, context)
