"""Latent attention. Every TP rank computes the narrow latents, and expands them into its own heads."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from domino import Step
from domino.linear import Operand, linears
from domino.slices import share
from megatron.fused.reference import Heads, rotate
from megatron.model.attention import Attending
from megatron.model.builder import ModelBuilder, Norm
from megatron.model.context import Context
from megatron.model.kernel_check import ROWS, Inputs, Results
from megatron.model.kernels import Kernels
from megatron.parallel.layers import Parameters
from megatron.parallel.ulysses import Ulysses
from megatron.spec.latent import LatentSpec


def join_latent(q: Tensor, kv: Tensor, key: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Returns queries, keys and values, [rows, length, heads, width], from three of [tokens, heads, width].

    `kv` has the start of each key and then its value. `key` is the rest, which RoPE rotates, as it does a query's end.
    """
    assert heads.rope is not None
    q, kv, key = (x.unflatten(0, (heads.rows, heads.length)) for x in (q, kv, key))
    still = heads.width - key.shape[3]
    (q, q_end), (k, v) = (x.split_with_sizes([still, x.shape[3] - still], 3) for x in (q, kv))
    q, k = (torch.cat([start, rotate(end, *heads.rope, True)], 3) for start, end in ((q, q_end), (k, key)))
    return q, k, v.contiguous()


def _join_of(kernels: Kernels) -> Callable[..., tuple[Tensor, ...]]:
    return kernels.choose(join_latent, "megatron.fused.latent:join_latent")


class LatentAttention(Attending):
    def __init__(self, builder: ModelBuilder, spec: LatentSpec, closing_chunks: int | None = None) -> None:
        super().__init__(builder, spec, closing_chunks)
        self._spec, self._join, mesh = spec, _join_of(builder.kernels), builder.mesh
        self._reruns = spec.reruns(builder.config)
        self.down = Parameters(spec.down(), mesh, builder.dtype)
        self.q_norm, self.kv_norm = (Norm(builder, norm) if norm else None for norm in spec.norms)
        self.q, self.kv = (Parameters(each, mesh, builder.dtype) for each in (spec.queries(), spec.keys_values()))
        self.norm_inputs = {name: (rank,) for name, rank in zip(("q_norm", "kv_norm"), spec.ranks) if rank}
        heads = share(spec.heads, mesh.tp.size, mesh.tp.rank)
        self._heads = len(heads)
        self._ulysses = Ulysses(mesh.cp, heads, None, spec.value_width, mesh.device) if mesh.cp.size > 1 else None
        self.finish(builder, spec, self._ulysses.heads if self._ulysses else heads)

    def forward(self, x: Operand | Tensor, context: Context) -> Step[Tensor]:
        if not isinstance(x, Operand):
            x = yield from context.operand(x)
        context.module = "qkv_linear"
        rerun = context.rerun(self._reruns, carrier=self._spec.name, keeps_results=not self._reruns_kernel)
        step = rerun.record(partial(self._through_heads, context), x)
        del x
        return (yield from rerun.ahead(self._to_stream((yield from step), context)))

    def _through_heads(self, context: Context, x: Operand) -> Step[Tensor]:
        """Returns the outputs of the heads that this rank attends with."""
        spec, pieces = self._spec, self._expand(x, context)
        del x
        if self._ulysses is not None:
            arriving = self._ulysses.to_heads(torch.cat(pieces, 2), context.token_counts)
            del pieces
            pieces = (yield from arriving).split_with_sizes([spec.width, spec.expanded, spec.rotated], 2)
        elif self._builder.overlap.pauses_between_matmuls:
            yield
        return self._attend(pieces, context)

    def _to_stream(self, out: Tensor, context: Context) -> Step[Tensor]:
        if self._ulysses is not None:
            out = yield from self._ulysses.to_tokens(out, context.token_counts)
        return (yield from self.project(out, context))

    def _expand(self, x: Operand, context: Context) -> tuple[Tensor, ...]:
        """[tokens, heads, width] each: queries, keys without RoPE beside values, and the part that keys share."""
        spec, link, matmuls = self._spec, self._builder.mesh.link, self._builder.kernels.matmuls

        def up(latent: Tensor, norm: Callable[[Tensor], Tensor] | None, matrix: Parameters) -> Tensor:
            if norm and self._reruns and not self._builder.stock_blocks:  # a user's norm must draw the same again
                norm = context.seeded(norm, matrix.spec.weights[0].name, across_tp=True)
            normed = Operand(latent if norm is None else norm(latent), seed=x.seed)
            return linears(normed, [matrix.affine], link, matmuls)[0]

        affines = [self.down.affine] if spec.ranks[0] else [self.down.affine, self.q.affine]
        down, *direct = linears(x, affines, link, matmuls)
        q_latent, kv_latent, key = down.split_with_sizes([*spec.ranks, spec.rotated], 1)
        q, kv = direct[0] if direct else up(q_latent, self.q_norm, self.q), up(kv_latent, self.kv_norm, self.kv)
        sizes = len(down), self._heads
        return q.view(*sizes, spec.width), kv.view(*sizes, spec.expanded), key.unsqueeze(1).expand(*sizes, -1)

    def _attend(self, pieces: tuple[Tensor, ...], context: Context) -> Tensor:
        q, kv, key = pieces
        layout = Heads(*context.slice.shape, q.shape[1], q.shape[1], self._spec.width, context.rope(self._rope), True)
        q, k, v = self._join(q, kv, key, layout)
        return self.mix(q, k, v, context)

    @classmethod
    def try_kernels(cls, spec: LatentSpec, kernels: Kernels, inputs: Inputs) -> Results:
        tokens = inputs.sizes.tokens
        if not (count := len(inputs.sizes.heads(spec.heads))):
            return
        q, kv = (inputs.random(tokens, count, width) for width in (spec.width, spec.expanded))
        key = inputs.random(tokens, 1, spec.rotated)
        heads = Heads(ROWS, inputs.sizes.length, count, count, spec.width, inputs.rope(spec.rope), True)
        join = partial(_join_of(kernels), q, kv)
        yield "the QKV split", inputs.passes(lambda: join(key.expand(-1, count, -1), heads), q, kv, key)
        for size in (each.size for each in spec.norms if each):
            x, norm = inputs.random(tokens, size), inputs.norm(size)
            yield "norms", inputs.passes(partial(kernels.norm, x, norm), x, *norm[:2])
        yield from inputs.merged(kernels, count, spec.width)
