"""Runs two sets of kernels on the same inputs, forward and backward, before a job trusts one of them.

Triton builds a kernel anew for each set of types and widths, and for counts that are or are not multiples of 16. So the
inputs have this rank's own heads, widths and experts, and the check runs the same builds as training.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import domino
from domino.fp8 import E4M3, E5M2, Fp8Matmuls, Quantised
from domino.slices import share
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.fused.expert_reference import Order, Rule, count
from megatron.fused.grouped_linear import Grouped, GroupedFp8
from megatron.fused.reference import AdamSettings, Dropout, NormWeights, Span
from megatron.model.rope import Rope
from megatron.model.sublayer import module_of
from megatron.parallel import remainders
from megatron.spec.experts import MoeSpec
from megatron.spec.mlp import MlpSpec
from megatron.spec.model import spec_of
from megatron.spec.rope import RopeSpec
from megatron.spec.schedule import Overlap
from megatron.spec.weights import Position, Stack, stacked_shape

if TYPE_CHECKING:
    from megatron.model.kernels import Kernels

Results = Iterator[tuple[str, Sequence[Tensor | None]]]

ROWS = 2
LENGTH = 256  # enough that a program of the norm's backward takes several rows
BRIEF_LENGTH = 3
ROUTED = 6  # tokens. Among many, two scores would lie so close that rounding chooses between them.
DRAWN = 262_139  # random numbers, which a larger tensor repeats. A prime, so that no two of its rows are equal.
FP8_PRODUCTS = "FP8 matmuls", "grouped FP8 matmuls"


def mismatch(
    kernels: Kernels,
    references: Kernels,
    sizes: Sizes,
    device: torch.device,
    dtype: torch.dtype,
    trial: Callable[[Inputs, Kernels], Results] | None = None,
    coarse: bool = False,
) -> str | None:
    """Names the first kernel that is further from its reference, run in fp32, than rounding to `dtype` explains.

    `coarse` kernels round their partial results to 16 bits, whatever `dtype` is.
    """
    trial = trial or Inputs.results
    found = trial(Inputs(sizes, device, dtype, dtype), kernels)
    expected = trial(Inputs(sizes, device, dtype, torch.float32), references)
    for (name, ours), (_, theirs) in zip(found, expected, strict=True):
        for actual, wanted in zip(ours, theirs, strict=True):
            if actual is None or wanted is None or not actual.numel():
                continue
            limit = _limit(actual, dtype, coarse or name in FP8_PRODUCTS)
            largest = torch.linalg.vector_norm(wanted.float(), math.inf)
            difference = (actual.float() - wanted.float()).abs_().max()
            if not difference <= limit * largest:
                error = float(difference / largest)
                return f"the kernel for {name} is off by {error:.2g} of the largest entry, where {limit:.2g} is allowed"
    return None


def _limit(result: Tensor, dtype: torch.dtype, coarse: bool) -> float:
    if not result.is_floating_point():
        return 0
    if result.itemsize == 1:  # some GPUs round twice on the way to FP8, and may land on the neighbouring code
        return torch.finfo(result.dtype).eps
    if coarse:
        return 3 * torch.finfo(torch.bfloat16).eps
    return 3 * max(torch.finfo(dtype).eps, torch.finfo(result.dtype).eps, 1e-5)


class Sizes:
    """What one rank's kernels are built for. `brief` takes few tokens, since Triton's interpreter is slow."""

    def __init__(self, config: Config, rank: int = 0, *, brief: bool = False) -> None:
        self.config, self.layout = config, Layout.of(config, config.world_size)
        self.position, self._cp_rank = Position.of(self.layout, rank), self.layout.coordinates(rank)["cp"]
        self.spec, overlap = spec_of(config), Overlap(config, self.layout)
        first_slice = domino.split(config.run.micro_batch_size, config.model.seq_length, *overlap.split)[0]
        self.length = BRIEF_LENGTH if brief else LENGTH + len(first_slice.positions) % 16
        self.tokens = ROWS * self.length

        self.mixtures = [each for each in self.spec.sublayers if isinstance(each, MoeSpec)]
        self.mlps = [each for each in self.spec.sublayers if isinstance(each, MlpSpec)]
        self.mlps += [each.shared for each in self.mixtures if each.shared]

    def shape(self, stack: Stack) -> tuple[int, int]:
        return stacked_shape(self.position.place(stack))

    def heads(self, count: int) -> range:
        """Returns the heads, of `count`, with which this rank mixes tokens."""
        projected = share(count, self.position.tp, self.position.tp_rank)
        own = share(len(projected), self.layout.cp, self._cp_rank)
        return projected[own.start : own.stop]

    def matrices(self) -> list[tuple[int, int]]:
        """Returns each shape that a matrix of the layers has, apart from the experts'."""
        dense = [*(each for each in self.spec.sublayers if not each.routes), *self.mlps]
        stacks = [stack for each in dense for stack in each.parameters() if stack]
        return sorted(
            {self.shape(stack) for stack in stacks if stack[0].role == "matrix" and self.position.place(stack)}
        )


class Inputs:
    """Random tensors of type `dtype`, whose values `rounded` holds exactly."""

    def __init__(self, sizes: Sizes, device: torch.device, rounded: torch.dtype, dtype: torch.dtype) -> None:
        self.sizes, self._config, self._model, self._device = sizes, sizes.config, sizes.config.model, device
        self._rounded, self._dtype = rounded, dtype
        narrow_grads = self._config.compute.main_grads_dtype == "bf16" and rounded == torch.bfloat16
        self._grad_dtype = dtype if narrow_grads else torch.float32
        self._generator = torch.Generator().manual_seed(0)

    def results(self, kernels: Kernels) -> Results:
        sizes = self.sizes
        yield from self._stream(kernels)
        for mlp in (each for each in sizes.mlps if each.activation != "xielu"):  # which has no kernel
            hidden = self._widened(mlp, sizes.tokens, sizes.shape(mlp.up().weights)[0])
            yield "the activation", self.passes(partial(self._activation(kernels, mlp), hidden), hidden)
        for sublayer in sizes.spec.sublayers:
            yield from module_of(sublayer).try_kernels(sublayer, kernels, self)
        yield "the loss", self._loss(kernels)
        for mixture in sizes.mixtures:
            yield from self._experts(kernels, mixture)
        if self._rounded != torch.float32 or self._config.optimizer.offloaded_share:
            yield "Adam", self._adam(kernels, with_copy=True)
        if self._rounded == torch.float32 or self._config.parallel.zero_stage:
            yield "Adam", self._adam(kernels, with_copy=False)
        if self._config.compute.fp8_format:
            for rows, columns in sizes.matrices():
                yield from self._quantised(kernels, rows, columns)
                yield "FP8 matmuls", [self._fp8_weight_grad(kernels, rows, columns)]

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        size = math.prod(shape)
        values = torch.randn(min(size, DRAWN), generator=self._generator).to(self._rounded)
        values = values.to(self._device, dtype or self._dtype)
        if size > DRAWN:
            values = values.repeat(-(-size // DRAWN))[:size]
        return values.view(shape)

    def norm(self, width: int) -> NormWeights:
        bias = self.random(width) if self._model.normalization == "LayerNorm" else None
        return NormWeights(self.random(width), bias, self._model.norm_epsilon, self._model.apply_layernorm_1p)

    def passes(self, work: Callable[[], Tensor | Sequence[Tensor]], *inputs: Tensor | None) -> list[Tensor]:
        leaves = [each.requires_grad_() for each in inputs if each is not None]
        with torch.enable_grad():
            result = work()
        outs = [result] if isinstance(result, Tensor) else result
        grads = torch.autograd.grad(outs, leaves, [self.random(*out.shape, dtype=out.dtype) for out in outs])
        return [*(out.detach() for out in outs), *grads]

    def _stream(self, kernels: Kernels) -> Results:
        model, tokens = self._model, self.sizes.tokens
        stream = torch.float32 if self._config.compute.fp32_residual_connection else None
        x, branch = self.random(tokens, model.hidden_size, dtype=stream), self.random(tokens, model.hidden_size)
        seed = torch.tensor(0x1234567890ABCDEF, device=self._device)
        dropout = Dropout(model.hidden_dropout, seed, 0x7EDCBA0987654321) if model.hidden_dropout else None
        norm = self.norm(model.hidden_size)

        # Backward has another build for a branch that an all-reduce gave. This group's all-reduce sends nothing.
        group = domino.Group(None)
        if self._config.parallel.activation_sharding == "none":
            group.size = self.sizes.layout.tp

        def add_norm() -> tuple[Tensor, Tensor]:
            return kernels.add_norm(x, domino.run([domino.all_reduce(branch, group)])[0], dropout, norm)

        yield "norms", self.passes(lambda: kernels.norm(x, norm), x, *norm[:2])
        yield "residual sums", self.passes(lambda: kernels.add(x, branch, dropout), x, branch)
        yield "sums with norms", self.passes(add_norm, x, branch, *norm[:2])
        yield "sums with norms", self.passes(lambda: add_norm()[1], x, branch, *norm[:2])  # the last sum is unused

    def _activation(self, kernels: Kernels, mlp: MlpSpec) -> Callable[..., Tensor]:
        glu: dict[str, Any] = {"limit": mlp.limit, "offset": mlp.offset} if mlp.limit or mlp.offset else {}
        return partial(kernels.activation(mlp.activation), **glu)

    def _widened(self, mlp: MlpSpec, rows: int, width: int) -> Tensor:
        """Returns an activation's input, which reaches any limit. A power of 2 scales it without rounding."""
        return self.random(rows, width) * 2.0 ** round(math.log2(mlp.limit or 1))

    def rope(self, spec: RopeSpec | None) -> tuple[Tensor, Tensor] | None:
        if spec is None:
            return None
        length = self.sizes.length
        cos, sin = Rope(spec, 2 * length, self._device, self._rounded).at(range(length, 2 * length))
        return cos.to(self._dtype), sin.to(self._dtype)

    def since(self, length: int) -> Tensor | None:
        """Returns each token's place in its document, if the job has any. The first row starts in the middle of one."""
        if not self._config.data.masks_documents:
            return None
        positions = torch.arange(length, device=self._device)
        return torch.stack([(positions + 100) % 101, positions % 37])

    def merged(self, kernels: Kernels, heads: int, width: int) -> Results:
        outs = [self.random(ROWS, self.sizes.length, heads, width) for _ in range(2)]
        lses = [self.random(ROWS, heads, self.sizes.length, dtype=torch.float32) for _ in range(2)]
        yield "attention's merge", kernels.merge(outs[0], lses[0], outs[1], lses[1], self._dtype)

    def _loss(self, kernels: Kernels) -> list[Tensor]:
        sizes, elsewhere = self.sizes, None
        logits = self.random(sizes.tokens, sizes.shape((sizes.spec.head.words,))[0])
        labels = torch.randint(logits.shape[1], (sizes.tokens,), generator=self._generator).to(self._device)
        if sizes.layout.tp > 1:
            elsewhere = (torch.arange(sizes.tokens, device=self._device) % 2 == 0).unsqueeze(1)
        return self.passes(lambda: kernels.summarise(logits * 1, labels, elsewhere), logits)

    def _experts(self, kernels: Kernels, spec: MoeSpec) -> Results:
        """Gives two of this rank's experts more rows than a tile has. Logits are fp32, so that no two are equal."""
        sizes, ours, device, mlp = self.sizes, kernels.experts, self._device, spec.experts
        logits, bias = (torch.randn(ROUTED, spec.count, generator=self._generator).to(device) for _ in range(2))
        route = partial(ours.route, logits, bias[0] / 8 if spec.expert_bias else None, Rule.of(self._config.moe))
        yield "the router", [*route()[::2], *self.passes(lambda: route()[1:2], logits)]

        own, tokens = share(spec.count, sizes.position.ep, sizes.position.ep_rank), 16 * -(-18 // spec.topk)
        if not own:
            return
        pattern = torch.tensor([own[0], own[-1], spec.count, own[-1], own[0], spec.count, own[-1]], device=device)
        choices = pattern[torch.arange(tokens * spec.topk, device=device) % len(pattern)].view(tokens, spec.topk)
        counts, multiple = (
            count(choices, spec.count)[own.start : own.stop],
            16 if self._config.compute.fp8_format else 1,
        )
        order = ours.sort(choices, own.start, counts, choices.numel(), multiple)
        yield "the sort by expert", order
        one_by_one = Order(order.sources, order.places.view(-1, 1), order.ends)
        x, weights = self.random(tokens, mlp.hidden), self.random(choices.numel(), 1, dtype=torch.float32)
        for values, moves in ((x, order), (weights, one_by_one)):
            yield "the experts' gather and sum", [rows := ours.gather(values, moves), ours.combine(rows, moves)]

        up, down = (sizes.shape(each.weights) for each in (mlp.up(), mlp.down()))
        wide, factors = (
            self._widened(mlp, sizes.tokens, up[0] // len(own)),
            self.random(sizes.tokens, 1, dtype=torch.float32),
        )
        weighted = partial(kernels.weighted, self._activation(kernels, mlp), wide, factors)
        yield "the experts' activation", self.passes(weighted, wide, factors)
        yield from self._grouped(kernels, order, up, bias=mlp.bias)
        yield from self._grouped(kernels, order, down, bias=False)

    def _grouped(self, kernels: Kernels, order: Order, shape: tuple[int, int], *, bias: bool) -> Results:
        format, rows, outputs = self._config.compute.fp8_format, len(order.sources), shape[0] // len(order.ends)
        matmuls = Grouped(order.ends, kernels.experts)
        if format:
            matmuls = GroupedFp8(order.ends, kernels.experts, Fp8Matmuls(format))
            yield from self._quantised(kernels, outputs, shape[1])
        weight, into = self.random(*shape), self.random(*shape, dtype=self._grad_dtype)
        x, grad = (
            matmuls.prepare_input(self.random(rows, shape[1]), True)[0],
            matmuls.prepare_grad(self.random(rows, outputs)),
        )
        matmuls.add_weight_grad(into, grad, x)
        out = matmuls.forward(x, weight, self.random(shape[0]) if bias else None)
        yield "grouped FP8 matmuls" if format else "grouped matmuls", [out, matmuls.input_grad(grad, weight), into]
        if not format and self.sizes.layout.size(self.sizes.layout.dispatch_axes) > 1:
            chunk, grad = Grouped(order.ends, kernels.experts, slice(outputs // 4)), grad[:, : outputs // 4]
            chunk.add_weight_grad(into, grad, x)
            yield "a chunk of grouped matmuls", [chunk.forward(x, weight, None), chunk.input_grad(grad, weight), into]

    def _quantised(self, kernels: Kernels, outputs: int, inputs: int) -> Results:
        """Quantises a linear layer's input, whose width its weight has too, and its output's gradient."""
        parallel, sides = self._config.parallel, [(True, True)]
        if parallel.zero_stage == 3 or parallel.recompute_granularity or parallel.activation_sharding != "none":
            sides += [(True, False), (False, True)]  # what backward does not find stored, it quantises again
        x, grad = self.random(self.sizes.tokens, inputs), self.random(self.sizes.tokens, outputs)
        for each in sides:
            yield "FP8", kernels.quantise(x, Quantised.empty(x, E4M3, *each))[:3]
        yield "FP8", kernels.quantise(grad, Quantised.empty(grad, self._fp8_grad_format))[:3]

    @property
    def _fp8_grad_format(self) -> torch.dtype:
        return E5M2 if self._config.compute.fp8_format == "hybrid" else E4M3

    def _fp8_weight_grad(self, kernels: Kernels, outputs: int, inputs: int) -> Tensor:
        matmuls = Fp8Matmuls(self._config.compute.fp8_format or "e4m3", add_product=kernels.add_fp8_product)
        into, tokens = self.random(outputs, inputs, dtype=self._grad_dtype), self.sizes.tokens
        matmuls.add_weight_grad(into, self.random(tokens, outputs), self.random(tokens, inputs))
        return into

    def _adam(self, kernels: Kernels, *, with_copy: bool) -> list[Tensor]:
        """Uses settings large enough that a misread one shows. The second update is skipped."""
        master, first, second = (self.random(3008, dtype=torch.float32) for _ in range(3))
        grad = self.random(3008, dtype=self._grad_dtype)
        copy = torch.zeros_like(master, dtype=self._dtype) if with_copy else None
        narrow = self._config.optimizer.narrow_moments
        first = first.bfloat16() if "exp_avg" in narrow else first
        second = second.bfloat16() if "exp_avg_sq" in narrow else second
        span = Span(master, grad, (first, second.abs_()), copy)
        if copy is not None and copy.dtype == torch.bfloat16 and self._config.optimizer.keeps_remainders:
            span = span._replace(master=torch.empty_like(master, dtype=remainders.REMAINDER))
            remainders.split(master, copy, span.master)
        for skip in (0.0, 1.0):
            scalars = (torch.tensor(value, device=self._device) for value in (0.5, skip))
            kernels.adamw([span], AdamSettings(3, 0.5, 0.7, 0.8, 0.3, 0.1), *scalars)
        if copy is not None and span.master is not master:
            master = remainders.join(copy, span.master)
        return [master, first, second, *([] if copy is None else [copy])]
