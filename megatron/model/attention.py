"""Self-attention. Query heads are cut over TP and then CP, and a rank holds the key-value heads that they read."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import domino
from domino import Step
from domino.attention import attend
from domino.linear import Operand, linears
from domino.slices import share
from megatron.config.layout import kv_heads_of
from megatron.fused.reference import Heads, rotate, split_qkv
from megatron.model.builder import ModelBuilder, Norm
from megatron.model.context import Context
from megatron.model.kernel_check import ROWS, Inputs, Results
from megatron.model.kernels import Kernels
from megatron.model.rope import QueryScale
from megatron.model.sublayer import SublayerModule
from megatron.parallel.layers import Parameters, RowLinear
from megatron.parallel.ulysses import Ulysses
from megatron.spec.attention import AttentionSpec, HeadsSpec


def uneven_reads(heads: range, per_kv: int) -> list[int] | None:
    """Returns the key head that each head reads, if keys must be repeated: kernels need equally many heads for each."""
    reads = [head // per_kv - heads.start // per_kv for head in heads]
    return reads if len({reads.count(head) for head in reads}) > 1 else None


class Attending(SublayerModule):
    """What every kind of attention does from its heads on. A subclass builds its own parts before it calls `finish`."""

    def finish(self, builder: ModelBuilder, spec: HeadsSpec, heads: range) -> None:
        """`heads` are those that this rank attends with."""
        mesh, self._heads_spec = builder.mesh, spec
        self.out = RowLinear(spec.output(), mesh, builder.dtype)
        self.sinks = Parameters(spec.sinks(), mesh, builder.dtype) if spec.softmax == "learnable" else None
        first = heads.start - share(spec.heads, mesh.tp.size, mesh.tp.rank).start
        self._own_sinks = slice(first, first + len(heads))
        self._rope = builder.rope(spec.rope) if spec.rope else None
        self._reruns_kernel = spec.reruns_kernel(builder.config)
        self._query_scale = None
        if spec.query_scale and spec.query_scale[1] < builder.model.seq_length:  # else every factor is 1
            self._query_scale = QueryScale(*spec.query_scale, mesh.device, builder.dtype)

    def mix(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Attends, from [rows, length, heads, width] to [tokens, heads x value width]."""
        context.module = "core_attn"
        if self._query_scale:
            q = q * context.rope(self._query_scale)
        keys, values = self._with_earlier(k, v, context)
        rerun = context.rerun(self._reruns_kernel, keeps_results=False)
        out = rerun.call(partial(self._run_kernel, context), q, *keys, *values)
        context.module = "attn_proj"
        return out

    def _run_kernel(self, context: Context, q: Tensor, *blocks: Tensor) -> Tensor:
        """`blocks` are the keys of each slice so far, and then their values."""
        builder, spec, sinks = self._builder, self._heads_spec, None
        keys, values = blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]
        if spec.softmax != "vanilla":
            sinks = q.new_zeros(q.shape[2]) if self.sinks is None else self.sinks.weight[self._own_sinks]
        rate = builder.model.attention_dropout if context.training else 0.0
        seed = context.attention_seed(spec.name) if rate else 0
        mask, backend = context.mask(spec.window), builder.config.compute.attention_backend
        out = attend(q, keys, values, mask, rate, seed, backend, builder.kernels.merge, scale=spec.scale, sinks=sinks)
        rows, length, heads, width = out.shape
        return out.reshape(rows * length, heads * width)

    def project(self, out: Tensor, context: Context) -> Step[Tensor]:
        """Takes the heads' outputs to the residual stream."""
        mixed = Operand(out, seed=context.adapter_seed)
        branch = yield from self.out(mixed, self._builder.kernels.matmuls, context.residual, self.chunks(context))
        context.module = ""
        return branch

    def _with_earlier(self, k: Tensor, v: Tensor, context: Context) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the keys and values that this slice attends to: those of the slices before it, and its own."""
        carry = context.carry(self._heads_spec.name)
        keys, values = carry.earlier or ([], [])
        keys, values = [*keys, k], [*values, v]
        if context.shared.goes_on and len(keys) > 1:  # else each sampled token would add a call of the kernel
            keys, values = [torch.cat(keys, 1)], [torch.cat(values, 1)]
        carry.leave((keys, values))
        return keys, values


class Attention(Attending):
    def __init__(self, builder: ModelBuilder, spec: AttentionSpec, closing_chunks: int | None = None) -> None:
        super().__init__(builder, spec, closing_chunks)
        self._spec, mesh, per_kv, width = spec, builder.mesh, spec.per_kv, spec.width
        projections = [Parameters(each, mesh, builder.dtype) for each in spec.projections()]
        self.qkv, self._projections = nn.ModuleList(projections), projections
        self.q_norm, self.k_norm = (Norm(builder, spec.norms[index]) if spec.norms else None for index in (0, 1))
        self._norms_all_heads = spec.norms_all_heads

        heads = share(spec.heads, mesh.tp.size, mesh.tp.rank)
        self._projected = len(heads) + 2 * len(kv_heads_of(heads, per_kv))
        self._widths = [len(part) * width for part in (heads, *[kv_heads_of(heads, per_kv)] * 2)]
        self._repeated = width if heads.start % per_kv else 0  # entries of a key head that an earlier rank has too
        self._ulysses = Ulysses(mesh.cp, heads, per_kv, width, mesh.device) if mesh.cp.size > 1 else None
        if self._ulysses is not None:
            heads = self._ulysses.heads
        self.finish(builder, spec, heads)
        kv_heads = kv_heads_of(heads, per_kv)
        self._heads, self._kv_heads = len(heads), len(kv_heads)
        shapes = {"q_norm": (max(len(heads), 1), width), "k_norm": (max(len(kv_heads), 1), width)}
        self.norm_inputs = {} if spec.norms_all_heads else dict(shapes)
        reads = uneven_reads(heads, per_kv)
        self._reads = None if reads is None else torch.tensor(reads, device=mesh.device)

    def forward(self, x: Operand | Tensor, context: Context) -> Step[Tensor]:
        if not isinstance(x, Operand):
            x = yield from context.operand(x)
        builder, width, context.module = self._builder, self._spec.width, "qkv_linear"
        outputs = linears(x, [each.affine for each in self._projections], builder.mesh.link, builder.kernels.matmuls)
        gate, outputs = (outputs[-1], outputs[:-1]) if self._spec.gated else (None, outputs)
        qkv = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        del x, outputs
        if (limit := self._spec.clip) is not None:
            qkv = qkv.clamp(-limit, limit)
        if self._norms_all_heads:
            qkv = yield from self._norm_all_heads(qkv)

        if self._ulysses is None:
            if builder.overlap.pauses_between_matmuls and not (self._norms_all_heads and builder.mesh.tp.size > 1):
                yield
            out = self._attend(qkv, context)
        else:
            qkv = yield from self._ulysses.to_heads(qkv.view(len(qkv), self._projected, width), context.token_counts)
            out = yield from self._ulysses.to_tokens(self._attend(qkv, context), context.token_counts)
        del qkv
        if gate is not None:
            out = out * gate.sigmoid()
            del gate
        return (yield from self.project(out, context))

    def _norm_all_heads(self, qkv: Tensor) -> Step[Tensor]:
        """RMSNorm of a token's queries, and of its keys. TP ranks add up their sums of squares."""
        builder, (q, k, v) = self._builder, qkv.split_with_sizes(self._widths, 1)
        assert self.q_norm is not None and self.k_norm is not None and self._spec.norms is not None
        if builder.mesh.tp.size == 1:
            return torch.cat([self.q_norm(q), self.k_norm(k), v], 1)
        lengths = [torch.linalg.vector_norm(x, dim=1, dtype=builder.wide_dtype) for x in (q, k[:, self._repeated :])]
        squares = yield from domino.all_reduce(torch.stack(lengths, 1).square(), builder.mesh.tp.exact)
        normed = []
        for x, total, norm, spec in zip((q, k), squares.split(1, 1), (self.q_norm, self.k_norm), self._spec.norms):
            gain = norm.weight + 1 if spec.plus_one else norm.weight
            normed.append((x * (total / spec.size + spec.epsilon).rsqrt()).to(x.dtype) * gain)
        return torch.cat([*normed, v], 1)

    def _attend(self, qkv: Tensor, context: Context) -> Tensor:
        """Takes each token's query, key and value heads, and returns [tokens, query heads x width]."""
        builder, spec, heads, kv_heads = self._builder, self._spec, self._heads, self._kv_heads
        rows, length = context.slice.shape
        rope = context.rope(self._rope) if self._rope else None
        layout = Heads(rows, length, heads, kv_heads, spec.width, rope, bool(spec.rope and spec.rope.interleaved))
        if (self.q_norm is None and self.k_norm is None) or self._norms_all_heads:
            q, k, v = builder.kernels.split_qkv(qkv, layout, None)
        elif builder.stock_blocks:
            assert self.q_norm is not None and self.k_norm is not None
            q, k, v = builder.kernels.split_qkv(qkv, layout, (self.q_norm.weights, self.k_norm.weights))
        else:
            norms: Any = self.q_norm, self.k_norm
            q, k, v = split_qkv(lambda x, norm: x if norm is None else norm(x), rotate, qkv, layout, norms)
        if self._reads is not None:
            k, v = k.index_select(2, self._reads), v.index_select(2, self._reads)
        return self.mix(q, k, v, context)

    @classmethod
    def try_kernels(cls, spec: AttentionSpec, kernels: Kernels, inputs: Inputs) -> Results:
        sizes, norms = inputs.sizes, None
        if not (own := sizes.heads(spec.heads)):
            return
        keys, interleaved = len(kv_heads_of(own, spec.per_kv)), bool(spec.rope and spec.rope.interleaved)
        heads = Heads(ROWS, sizes.length, len(own), keys, spec.width, inputs.rope(spec.rope), interleaved)
        if spec.norms and not spec.norms_all_heads:
            norms = inputs.norm(spec.width), inputs.norm(spec.width)
        qkv = inputs.random(sizes.tokens, (len(own) + 2 * keys) * spec.width)
        weights = [weight for norm in norms or () for weight in norm[:2]]
        yield "the QKV split", inputs.passes(lambda: kernels.split_qkv(qkv, heads, norms), qkv, *weights)
        yield from inputs.merged(kernels, len(own), spec.width)
