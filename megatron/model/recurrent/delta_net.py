"""Gated DeltaNet. Its norm takes one head at a time, so TP needs only the sum after the last matmul."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domino import Step
from megatron.fused.recurrent_reference import wide
from megatron.model.builder import ModelBuilder
from megatron.model.kernel_check import Inputs, Results
from megatron.model.kernels import Kernels
from megatron.model.recurrent.base import Scan
from megatron.model.recurrent.library import as_in_training
from megatron.spec.delta_net import DeltaNetSpec


class DeltaNet(Scan):
    def __init__(self, builder: ModelBuilder, spec: DeltaNetSpec, closing_chunks: int | None = None) -> None:
        super().__init__(builder, spec, closing_chunks)
        self._highest_rate = spec.highest_rate

    def mix(self, inputs: Sequence[Tensor], earlier: Any, since: Tensor | None) -> tuple[Tensor, Any]:
        history, state = earlier or (None, None)
        qkv, history = self.convolve(inputs[0], history, since)
        q, k, v = qkv.split_with_sizes(self._channels, 2)
        (b, a), (a_log, dt_bias) = wide(inputs[1]).chunk(2, 2), wide(self.own_numbers())
        decay, rate = -a_log.exp() * F.softplus(a + dt_bias), self._highest_rate * b.sigmoid()
        q, k, v = self.key_heads(q), self.key_heads(k), v.unflatten(2, (-1, self._width))
        out, state = self._kernels.delta_rule(q, k, v, decay, rate, state, since)
        return out, (history, state)

    def gate(self, out: Tensor, gate: Tensor) -> Step[Tensor]:
        yield from ()
        return self._kernels.gated_norm(out, gate, self.norm.weight, self._width, self._epsilon, False)

    @classmethod
    def try_kernels(cls, spec: Any, kernels: Kernels, inputs: Inputs) -> Results:
        yield from super().try_kernels(spec, kernels, inputs)
        yield from cls.try_norm(spec, kernels, inputs, spec.width, gate_first=False)

    @classmethod
    def try_library(cls, spec: DeltaNetSpec, kernels: Kernels, inputs: Inputs) -> Results:
        if inputs.sizes.heads(spec.heads):
            q, k, v, decay, state = cls.scan_inputs(spec, inputs)
            rate = spec.highest_rate * inputs.random(*decay.shape, dtype=torch.float32).sigmoid()
            for *leaves, since in as_in_training(inputs, q, k, v, decay, rate, state):
                work = partial(kernels.recurrent.delta_rule, *leaves, since)
                yield "the delta rule", inputs.passes(work, *leaves)
