"""Mamba-2. Where TP cuts through a group of heads, the ranks add up its norm's squares."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import domino
from domino import Step
from domino.slices import cut
from megatron.fused.recurrent_reference import recomputed, wide
from megatron.model.builder import ModelBuilder
from megatron.model.kernel_check import Inputs, Results
from megatron.model.kernels import Kernels
from megatron.model.recurrent.base import Scan
from megatron.model.recurrent.library import as_in_training
from megatron.spec.mamba import MambaSpec


class Mamba(Scan):
    def __init__(self, builder: ModelBuilder, spec: MambaSpec, closing_chunks: int | None = None) -> None:
        super().__init__(builder, spec, closing_chunks)
        self._group_width, self._members = spec.per_key * spec.width, None
        if _cuts_groups(spec, builder.mesh.tp.size):
            members = [[head // spec.per_key == group for group in range(spec.key_heads)] for head in self._held]
            self._members = torch.tensor(members, device=builder.mesh.device)
            self._pauses = False  # the norm's sum passes the turn on

    def mix(self, inputs: Sequence[Tensor], earlier: Any, since: Tensor | None) -> tuple[Tensor, Any]:
        history, state = earlier or (None, None)
        convolved, history = self.convolve(inputs[0], history, since)
        out, state = recomputed(self._scan, convolved, inputs[1], self.own_numbers(), state, since)
        return out, (history, state)

    def _scan(
        self, convolved: Tensor, dt: Tensor, numbers: Tensor, state: Tensor | None, since: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (x, b, c), (a_log, dt_bias, skip) = convolved.split_with_sizes(self._channels, 2), wide(numbers)
        x, step = x.unflatten(2, (-1, self._width)), F.softplus(dt + dt_bias)
        written, decay = (x * step.unsqueeze(3)).to(x.dtype), -a_log.exp() * step
        out, state = self._kernels.decay_scan(self.key_heads(c), self.key_heads(b), written, decay, state, since)
        return torch.addcmul(out, x, skip.unsqueeze(1).to(x.dtype)), state

    def gate(self, out: Tensor, gate: Tensor) -> Step[Tensor]:
        if self._members is None:
            return self._kernels.gated_norm(out, gate, self.norm.weight, self._group_width, self._epsilon, True)
        squares = torch.where(self._members, recomputed(self._squares, out, gate), 0).sum(1)
        squares = yield from domino.all_reduce(squares, self._builder.mesh.tp.exact)
        scales = (squares / self._group_width + self._epsilon).rsqrt()
        scales = torch.where(self._members, scales.unsqueeze(1), 0).sum(2, keepdim=True)
        return recomputed(self._scaled, out, gate, scales, self.norm.weight)

    def _gated(self, out: Tensor, gate: Tensor) -> Tensor:
        return (out * F.silu(wide(gate))).unflatten(1, (len(self._held), self._width))

    def _squares(self, out: Tensor, gate: Tensor) -> Tensor:
        return self._gated(out, gate).square().sum(2, keepdim=True)

    def _scaled(self, out: Tensor, gate: Tensor, scales: Tensor, gain: Tensor) -> Tensor:
        return ((self._gated(out, gate) * scales).flatten(1) * gain).to(out.dtype)

    @classmethod
    def try_kernels(cls, spec: Any, kernels: Kernels, inputs: Inputs) -> Results:
        yield from super().try_kernels(spec, kernels, inputs)
        if not _cuts_groups(spec, inputs.sizes.layout.tp):
            yield from cls.try_norm(spec, kernels, inputs, spec.per_key * spec.width, gate_first=True)

    @classmethod
    def try_library(cls, spec: MambaSpec, kernels: Kernels, inputs: Inputs) -> Results:
        if inputs.sizes.heads(spec.heads):
            for *leaves, since in as_in_training(inputs, *cls.scan_inputs(spec, inputs)):
                work = partial(kernels.recurrent.decay_scan, *leaves, since)
                yield "Mamba's scan", inputs.passes(work, *leaves)


def _cuts_groups(spec: MambaSpec, tp: int) -> bool:
    return any(heads.start % spec.per_key for heads in cut(spec.heads, tp))
