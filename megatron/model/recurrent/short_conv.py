"""The gated short convolution. Its channels are independent, so any cut of them will do."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from domino import Step
from megatron.model.recurrent.base import Recurrent


class ShortConv(Recurrent):
    silu = False

    def mix(self, inputs: Sequence[Tensor], earlier: Any, since: Tensor | None) -> tuple[Tensor, Any]:
        x, b = inputs
        return self.convolve(b * x, earlier, since)

    def gate(self, out: Tensor, gate: Tensor) -> Step[Tensor]:
        yield from ()
        return gate * out
