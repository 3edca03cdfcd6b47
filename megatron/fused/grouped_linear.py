"""A linear layer's three matmuls for a stack of experts, on PyTorch's grouped matmul or on the experts' kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domino.fp8 import E4M3, Fp8Matmuls
from domino.linear import Matmuls
from megatron.fused.expert_reference import ExpertKernels


class Grouped(Matmuls):
    """Matmuls with a stack of experts' weights, for rows that are sorted by expert."""

    def __init__(self, ends: Tensor, kernels: ExpertKernels, outputs: slice | None = None) -> None:
        """A layer with no bias may use only these `outputs` of each expert."""
        self._ends, self._kernels, self._outputs = ends, kernels, outputs

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply(x, self._stack(weight), bias)

    def outputs(self, weight: Tensor) -> int:
        return self._stack(weight).shape[1]

    def input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self._multiply(grad.contiguous(), self._stack(weight).mT, None)

    def add_weight_grad(self, into: Tensor, grad: Tensor, x: Tensor) -> None:
        self._kernels.add_products(self._stack(into), grad.contiguous(), x.contiguous(), self._ends, None)

    def add_forward(self, into: Tensor, x: Tensor, weight: Tensor) -> None:
        into += self.forward(x.contiguous(), weight, None)

    def add_input_grad(self, into: Tensor, grad: Tensor, weight: Tensor) -> None:
        into += self.input_grad(grad, weight)

    def of_factors(self) -> tuple[Matmuls, Matmuls]:
        return Grouped(self._ends, self._kernels), Grouped(self._ends, self._kernels, self._outputs)

    def bias_grad(self, grad: Tensor) -> Tensor:
        sums = grad.new_zeros(len(self._ends) * grad.shape[1], 1, dtype=torch.promote_types(grad.dtype, torch.float32))
        Grouped.add_weight_grad(self, sums, grad, grad.new_ones(len(grad), 1))
        return sums.view(-1)

    def _multiply(
        self, x: Tensor, weights: Tensor, bias: Tensor | None, scales: Any = None, dtype: Any = None
    ) -> Tensor:
        if bias is None and _suits_pytorch(x, weights):
            return F.grouped_mm(x, weights.mT, offs=self._ends)
        out = x.new_empty(len(x), weights.shape[1], dtype=dtype)
        return self._kernels.multiply(x, weights, self._ends, None if bias is None else self._stack(bias), scales, out)

    def _stack(self, tensor: Tensor) -> Tensor:
        stack = tensor.unflatten(0, (len(self._ends), -1))
        return stack if self._outputs is None else stack[:, self._outputs]


def _suits_pytorch(x: Tensor, weights: Tensor) -> bool:
    """Says whether PyTorch's grouped matmul can take these.

    It needs bf16 with 16-byte strides. On other GPUs than these it is a loop that reads the host.
    """
    aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0 and len(x) > 0 and len(weights) < 1024
    return (
        x.dtype == torch.bfloat16 and aligned and x.is_cuda and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
    )


class GroupedFp8(Grouped):
    """All experts' rows share one scale, and so do their weights."""

    def __init__(self, ends: Tensor, kernels: ExpertKernels, fp8: Fp8Matmuls) -> None:
        super().__init__(ends, kernels)
        self._fp8 = fp8

    def prepare_input(self, x: Tensor, stored: bool) -> tuple[Any, Any]:
        return self._fp8.prepare_input(x, stored)

    def prepare_grad(self, grad: Tensor) -> Any:
        return self._fp8.prepare_grad(grad)

    def forward(self, x: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
        ready = self._fp8.weight(weight, by_row=True)
        return self._multiply(x.rows(), self._stack(ready.rows()), bias, (x.scale, ready.scale), x.dtype)

    def input_grad(self, grad: Any, weight: Tensor) -> Tensor:
        ready = self._fp8.weight(weight, by_row=False)
        return self._multiply(grad.rows(), self._stack(ready.columns()).mT, None, (grad.scale, ready.scale), grad.dtype)

    def add_weight_grad(self, into: Tensor, grad: Any, x: Any) -> None:
        x = self._fp8.ready(x, E4M3, False, True)
        self._kernels.add_products(self._stack(into), grad.columns(), x.columns(), self._ends, (grad.scale, x.scale))
