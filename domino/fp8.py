"""The three products of a linear layer in FP8, on PyTorch's scaled matrix product.

Scaling is *current*: each matrix is divided by its own largest entry as it is used, so there is no history to keep
or to save. A slice is scaled by itself, which makes FP8 results depend on the split. Sums stay in fp32.

The GPU's FP8 product contracts both matrices along their contiguous dimension, and wants sizes that are multiples
of 16. So each product quantises its operands in the orientation that it needs, padded with zeros.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from domino.linear import Products

Quantised = tuple[Tensor, Tensor]  # a row-major FP8 matrix, and the fp32 factor that restores it

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantise(x: Tensor, dtype: torch.dtype) -> Quantised:
    """An infinity or NaN spoils the scale and so the whole product, where a loss scaler finds it."""
    scale = x.abs().amax().float().clamp(min=1e-30) / torch.finfo(dtype).max
    rows, columns = x.shape
    if rows % 16 or columns % 16:
        x = F.pad(x, (0, -columns % 16, 0, -rows % 16))
    return (x.float() / scale).to(dtype, memory_format=torch.contiguous_format), scale


class Fp8Products(Products):
    """Weights and activations are E4M3. Gradients are too, or the wider-ranged E5M2 in the `hybrid` format.

    A weight is quantised on its first use and kept for all slices, until `forget`. `capacity` limits how many are
    kept, for weights that are themselves in memory only while their layer runs.
    """

    def __init__(
        self,
        format: Literal["e4m3", "hybrid"] = "hybrid",
        capacity: int | None = None,
        quantise: Callable[[Tensor, torch.dtype], Quantised] = quantise,
    ) -> None:
        self._grad_dtype = {"e4m3": E4M3, "hybrid": E5M2}[format]
        self._capacity = capacity
        self._quantise = quantise
        self._weights: OrderedDict[tuple[object, ...], tuple[Tensor, Quantised]] = OrderedDict()

    def forget(self) -> None:
        """Call this whenever the weights have changed."""
        self._weights.clear()

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (x.numel() and weight.numel()):
            return super().forward(x, weight, bias)
        out = _product(self._quantise(x, E4M3), self._weight(weight), (len(x), len(weight)), x.dtype, fast=True)
        return out if bias is None else out.add_(bias)

    def input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        if not (grad.numel() and weight.numel()):
            return super().input_grad(grad, weight)
        shape = len(grad), weight.shape[1]
        return _product(self._quantise(grad, self._grad_dtype), self._weight(weight.t()), shape, grad.dtype)

    def add_weight_grad(self, into: Tensor, grad: Tensor, x: Tensor) -> None:
        if grad.numel() and x.numel():
            operands = self._quantise(grad.detach().t(), self._grad_dtype), self._quantise(x.detach().t(), E4M3)
            into.add_(_product(*operands, (len(into), into.shape[1]), torch.float32))

    def _weight(self, weight: Tensor) -> Quantised:
        # Addresses do not name a weight: sharded weights take turns in the same memory. Parameter objects do.
        owner = weight if weight._base is None else weight._base
        key = id(owner), weight.storage_offset(), weight.shape, weight.stride()
        if key not in self._weights:
            self._weights[key] = owner, self._quantise(weight.detach(), E4M3)  # holding `owner` reserves its id
            if self._capacity is not None and len(self._weights) > self._capacity:
                self._weights.popitem(last=False)
        return self._weights[key][1]


def _product(a: Quantised, b: Quantised, shape: tuple[int, int], dtype: torch.dtype, fast: bool = False) -> Tensor:
    """a @ b.T without the padding. `fast` lets the tensor cores keep shorter partial sums, which forward tolerates."""
    out = torch._scaled_mm(a[0], b[0].t(), a[1], b[1], out_dtype=dtype, use_fast_accum=fast)
    return out if out.shape == shape else out[: shape[0], : shape[1]].clone(memory_format=torch.contiguous_format)
