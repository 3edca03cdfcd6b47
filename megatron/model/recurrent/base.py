"""What every recurrent sublayer does around its own mixing: the projections, the convolution and the traffic."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from domino import Step
from domino.linear import Operand, linears
from domino.recompute import remade
from domino.slices import cut, share
from megatron.config.layout import kv_heads_of
from megatron.model.attention import uneven_reads
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context
from megatron.model.kernel_check import ROWS, Inputs, Results
from megatron.model.kernels import Kernels
from megatron.model.sublayer import SublayerModule
from megatron.parallel.layers import Parameters, RowLinear
from megatron.parallel.ulysses import ChannelExchange
from megatron.spec.recurrent import CPU_BLOCK, Channels, RecurrentSpec, ScanSpec
from megatron.spec.sublayers import AffineSpec


class Recurrent(SublayerModule):
    """A kind of it writes `mix` and `gate`."""

    silu = True  # after the convolution

    def __init__(self, builder: ModelBuilder, spec: RecurrentSpec, closing_chunks: int | None = None) -> None:
        super().__init__(builder, spec, closing_chunks)
        mesh, self._name, self._kernels = builder.mesh, spec.name, builder.kernels.recurrent
        projections = [Parameters(each, mesh, builder.dtype) for each in spec.projections()]
        self.projections, self._projections = nn.ModuleList(projections), projections
        self.filters = Parameters(spec.filters(), mesh, builder.dtype)
        self.out = RowLinear(spec.output(), mesh, builder.dtype)

        self._held = held = share(spec.heads, mesh.tp.size, mesh.tp.rank)  # the heads whose weights this rank has
        by_cp_rank = [held[part.start : part.stop] for part in cut(len(held), mesh.cp.size)]
        self._heads = by_cp_rank[mesh.cp.rank]  # those with which it mixes tokens
        *mixed, _ = spec.projected()
        self._widths = [spec.columns(channels, self._heads) for channels in mixed]
        self._exchange = self._own_filters = None
        if mesh.cp.size > 1:
            every = {stem: each for channels in mixed for stem, each in channels.items()}
            columns = [self._columns(every, heads) for heads in by_cp_rank]
            self._exchange = ChannelExchange(mesh.cp, columns, [len(heads) * spec.width for heads in by_cp_rank])
            self._own_filters = self._columns(spec.filtered(), self._heads)
        self._reruns, self._reruns_gate = spec.reruns(builder.config), spec.reruns_gate(builder.config)
        self._pauses = builder.overlap.pauses_between_matmuls

    def forward(self, x: Operand | Tensor, context: Context) -> Step[Tensor]:
        if not isinstance(x, Operand):
            x = yield from context.operand(x)
        rerun = context.rerun(self._reruns, carrier=self._name)
        step = rerun.record(partial(self._to_last_matmul, context), x)
        del x
        mixed, matmuls = (yield from step), self._builder.kernels.matmuls
        return (yield from rerun.ahead(self.out(mixed, matmuls, context.residual, self.chunks(context))))

    def _to_last_matmul(self, context: Context, x: Operand) -> Step[Operand]:
        builder = self._builder
        *inputs, gate = linears(
            x, [each.affine for each in self._projections], builder.mesh.link, builder.kernels.matmuls
        )
        del x
        if self._exchange is None:
            if self._pauses:
                yield
            out = self._carried_on(inputs, context)
        else:
            arriving = self._exchange.to_heads(torch.cat(inputs, 1), context.token_counts)
            del inputs
            inputs = [each.contiguous() for each in (yield from arriving).split_with_sizes(self._widths, 1)]
            out = yield from self._exchange.to_tokens(self._carried_on(inputs, context), context.token_counts)
        del inputs

        def gated(out: Tensor, gate: Tensor) -> Step[Operand]:
            return remade(Operand((yield from self.gate(out, gate)), seed=context.adapter_seed))

        return (yield from context.rerun(self._reruns_gate).record(gated, out, gate))

    def mix(self, inputs: Sequence[Tensor], earlier: Any, since: Tensor | None) -> tuple[Tensor, Any]:
        """Takes this rank's heads' inputs, each [rows, length, channels], and what the slice before has left, or None.

        Returns the heads' outputs, and what the next slice needs. `since` is each token's place in its document.
        """
        raise NotImplementedError

    def gate(self, out: Tensor, gate: Tensor) -> Step[Tensor]:
        """Returns the input of the last matmul. Both arguments are [this rank's tokens, channels]."""
        raise NotImplementedError

    def convolve(self, x: Tensor, history: Tensor | None, since: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = self.filters.weight.squeeze(1)
        bias: Tensor | None = self.filters.bias
        if self._own_filters is not None:
            weight = weight.index_select(0, self._own_filters)
            bias = None if bias is None else bias.index_select(0, self._own_filters)
        return self._kernels.convolve(x, history, weight, bias, since, self.silu)

    @classmethod
    def try_kernels(cls, spec: RecurrentSpec, kernels: Kernels, inputs: Inputs) -> Results:
        if not (channels := spec.columns(spec.filtered(), inputs.sizes.heads(spec.heads))):
            return
        x, weight = inputs.random(ROWS, inputs.sizes.length, channels), inputs.random(channels, spec.taps)
        bias, since = inputs.random(channels) if spec.filter_bias else None, inputs.since(inputs.sizes.length)
        for history in (None, inputs.random(ROWS, spec.taps - 1, channels)):
            leaves = x, history, weight, bias
            yield (
                "the convolution",
                inputs.passes(partial(kernels.recurrent.convolve, *leaves, since, cls.silu), *leaves),
            )

    def _carried_on(self, inputs: list[Tensor], context: Context) -> Tensor:
        if not self._heads:  # a CP rank without heads still takes part in backward's all-to-alls
            return inputs[0]
        carry = context.carry(self._name)
        rows = [x.unflatten(0, context.slice.shape) for x in inputs]
        mix = self._mix_in_blocks if rows[0].is_cpu and rows[0].shape[1] > CPU_BLOCK else self.mix
        out, left = mix(rows, carry.earlier, context.since)
        carry.leave(left)
        return out.reshape(len(inputs[0]), -1)

    def _mix_in_blocks(self, inputs: Sequence[Tensor], earlier: Any, since: Tensor | None) -> tuple[Tensor, Any]:
        outs = []
        for index, block in enumerate(zip(*(x.split(CPU_BLOCK, 1) for x in inputs))):
            places = None if since is None else since[:, index * CPU_BLOCK : (index + 1) * CPU_BLOCK].contiguous()
            out, earlier = self.mix([x.contiguous() for x in block], earlier, places)
            outs.append(out)
        return torch.cat(outs, 1), earlier

    def _columns(self, channels: Channels, heads: range) -> Tensor:
        """Returns the places, among this rank's part of the channels, of those that some of its heads read."""
        found: list[int] = []
        start = 0
        for _, block, readers in channels.values():
            held, read = kv_heads_of(self._held, readers), kv_heads_of(heads, readers)
            first = start + (read.start - held.start) * block
            found += range(first, first + len(read) * block)
            start += len(held) * block
        return torch.tensor(found, dtype=torch.int64, device=self._builder.mesh.device)


class Scan(Recurrent):
    """One whose heads each have a matrix of state."""

    def __init__(self, builder: ModelBuilder, spec: ScanSpec, closing_chunks: int | None = None) -> None:
        super().__init__(builder, spec, closing_chunks)
        self.numbers = Parameters(AffineSpec(spec.head_numbers()), builder.mesh, builder.dtype)
        self.norm = Parameters(spec.norm.parameters(), builder.mesh, builder.dtype)
        self._key_width, self._width, self._epsilon = spec.key_width, spec.width, spec.norm.epsilon
        self._channels = [spec.columns({stem: each}, self._heads) for stem, each in spec.filtered().items()]
        reads = uneven_reads(self._heads, spec.per_key)
        self._reads = None if reads is None else torch.tensor(reads, device=builder.mesh.device)

    def own_numbers(self) -> Tensor:
        """Returns a row for each of the spec's `head_numbers`, with the heads that this rank mixes with."""
        first = self._heads.start - self._held.start
        return self.numbers.weight.view(-1, len(self._held))[:, first : first + len(self._heads)]

    def key_heads(self, x: Tensor) -> Tensor:
        """Returns [rows, length, key heads, key width], in which each key head serves equally many heads."""
        x = x.unflatten(2, (-1, self._key_width))
        return x if self._reads is None else x.index_select(2, self._reads)

    @staticmethod
    def scan_inputs(spec: ScanSpec, inputs: Inputs) -> tuple[Tensor, ...]:
        """Returns random queries, keys, values, decays and a state. They span several chunks, and end inside one."""
        heads, shape = inputs.sizes.heads(spec.heads), (ROWS, inputs.sizes.length + 7)
        keys = len(heads) if uneven_reads(heads, spec.per_key) else len(kv_heads_of(heads, spec.per_key))
        q, k = (inputs.random(*shape, keys, spec.key_width) for _ in range(2))
        decay = inputs.random(*shape, len(heads), dtype=torch.float32).abs() / -16
        state = inputs.random(ROWS, len(heads), spec.key_width, spec.width, dtype=torch.float32)
        return q, k, inputs.random(*shape, len(heads), spec.width), decay, state

    @staticmethod
    def try_norm(spec: ScanSpec, kernels: Kernels, inputs: Inputs, width: int, gate_first: bool) -> Results:
        columns = inputs.sizes.shape(spec.output().weights)[1]
        x, gate = (inputs.random(inputs.sizes.tokens, columns) for _ in range(2))
        gain = inputs.random(inputs.sizes.shape(spec.norm.parameters().weights)[0])
        work = partial(kernels.recurrent.gated_norm, x, gate, gain, width, spec.norm.epsilon, gate_first)
        yield "the gated norm", inputs.passes(work, x, gate, gain)
