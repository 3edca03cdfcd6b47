"""The three matmuls of a linear layer in FP8, on PyTorch's scaled matmul.

Scaling is *current*: each matrix is divided by its own largest entry as it is used, so there is no history to keep
or to save. A slice is scaled by itself, which makes FP8 results depend on the split. Sums stay in fp32.

The GPU's FP8 matmul contracts both matrices along their contiguous dimension, and wants sizes that are multiples
of 16. Each matrix enters two matmuls, once in each orientation. So it is quantised once, into both, padded with
zeros, and backward keeps the input's FP8 transpose in place of the input.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from domino import private
from domino.linear import Matmuls

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SMALLEST_MAXIMUM = 1e-30  # what a matrix of zeros is scaled by
ALIGNMENT = 256  # bytes, which cuBLAS's fastest kernels want. A padded matrix is a multiple of it.

New = Callable[..., Tensor]  # takes a shape and a `dtype`, as `Tensor.new_empty` does


def _padded(size: int) -> int:
    return size + -size % 16


class Quantised(NamedTuple):
    """A matrix in FP8. An orientation that no matmul needs is None."""

    by_row: Tensor | None
    by_column: Tensor | None  # the transpose, contiguous too
    scale: Tensor  # the fp32 factor that restores it
    shape: torch.Size  # of the original
    dtype: torch.dtype  # of the original
    format: torch.dtype

    @classmethod
    def empty(
        cls, x: Tensor, format: torch.dtype, by_row: bool = True, by_column: bool = True, new: New | None = None
    ) -> "Quantised":
        """Returns room for `x`, whose memory comes from `new` or else from PyTorch's allocator."""
        (rows, columns), new = map(_padded, x.shape), new or x.new_empty
        return cls(
            new((rows, columns), dtype=format) if by_row else None,
            new((columns, rows), dtype=format) if by_column else None,
            new((), dtype=torch.float32),
            x.shape,
            x.dtype,
            format,
        )

    def rows(self) -> Tensor:
        """The matrix without its padding, from `by_row`."""
        assert self.by_row is not None
        return self.by_row[: self.shape[0], : self.shape[1]]

    def columns(self) -> Tensor:
        """The same matrix, from `by_column`."""
        assert self.by_column is not None
        return self.by_column.t()[: self.shape[0], : self.shape[1]]


Quantise = Callable[[Tensor, Quantised], Quantised]
AddProduct = Callable[[Tensor, Quantised, Quantised], None]


def quantise(x: Tensor, into: Quantised) -> Quantised:
    """An infinity or NaN spoils the scale and so the whole matmul, where a loss scaler finds it."""
    into.scale.copy_(x.abs().amax().float().clamp(min=SMALLEST_MAXIMUM) * (1 / torch.finfo(into.format).max))
    rows, columns = x.shape
    if rows % 16 or columns % 16:
        x = F.pad(x, (0, -columns % 16, 0, -rows % 16))
    codes = (x.float() * into.scale.reciprocal()).to(into.format)
    for target, source in ((into.by_row, codes), (into.by_column, codes.t())):
        if target is not None:
            target.copy_(source)
    return into


def add_product(into: Tensor, grad: Quantised, x: Quantised) -> None:
    """Adds the transpose of `grad` times `x`. PyTorch's FP8 matmul cannot add, so this takes a second pass."""
    into.add_(_matmul(grad.by_column, x.by_column, grad.scale, x.scale, into.shape, torch.float32))


def with_maximum(x: Tensor, maximum: Tensor | None) -> Tensor:
    """Attaches the largest magnitude, which the kernel that wrote `x` has found, so that no pass need look for it.

    It travels on the tensor itself because autograd, which carries gradients to their matmuls, carries nothing else.
    """
    if maximum is not None:
        x.__dict__["fp8_maximum"] = maximum, private.version(x)
    return x


def known_maximum(x: Tensor) -> Tensor | None:
    """Returns the maximum that `with_maximum` attached, or None if there is none or `x` has changed since."""
    maximum, version = x.__dict__.get("fp8_maximum", (None, None))
    return maximum if version == private.version(x) else None


class _Reserved:
    """One block of memory, handed out piece by piece. What no longer fits comes from PyTorch's allocator."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._rest = torch.empty(size, dtype=torch.uint8, device=device)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            return self._rest.new_empty(shape, dtype=dtype)
        piece, self._rest = self._rest[:size], self._rest[size + -size % ALIGNMENT :]
        return piece.view(dtype).view(shape)


class Fp8Matmuls(Matmuls):
    """Weights and activations are E4M3. Gradients are too, or the wider-ranged E5M2 in the `hybrid` format.

    A weight is quantised on its first use and kept for all slices. After `forget` it is quantised again into the same
    memory, where a CUDA graph expects it.

    A `capacity` saves memory, and suits weights that are gathered only for their layer. At most that many copies are
    kept, each in the one orientation that the pass needs, and none beyond `pass_ended`.
    """

    def __init__(
        self,
        format: Literal["e4m3", "hybrid"] = "hybrid",
        capacity: int | None = None,
        quantise: Quantise = quantise,
        add_product: AddProduct = add_product,
    ) -> None:
        self._grad_format = {"e4m3": E4M3, "hybrid": E5M2}[format]
        self._capacity = capacity
        self._quantise, self._add_product = quantise, add_product
        self._weights: OrderedDict[tuple[object, ...], tuple[Tensor, Quantised]] = OrderedDict()
        self._current: set[tuple[object, ...]] = set()
        self._reserved: _Reserved | None = None

    def reserve(self, shapes: Iterable[tuple[int, int]], device: torch.device, chunks: int = 1) -> None:
        """Takes memory now for the lasting copies of weights of these shapes, each used in up to `chunks` of rows.

        During a pass, the allocator would cut the copies out of blocks that activations have just left. It could then
        never give the rest of those blocks to another stream or to a CUDA graph.
        """
        if self._capacity is None:
            codes = [(_padded(rows) + 16 * (chunks - 1)) * _padded(columns) for rows, columns in shapes]
            self._reserved = _Reserved(sum(2 * size + chunks * ALIGNMENT for size in codes), device)

    def forget(self) -> None:
        """Call this whenever the weights have changed."""
        self._current.clear()

    def pass_ended(self) -> None:
        """Call this after each forward and each backward, so that no CUDA graph uses another one's temporary copies."""
        if self._capacity is not None:
            self._weights.clear()
            self._current.clear()

    def prepare_input(self, x: Tensor, stored: bool) -> tuple[Any, Any]:
        if not x.numel():
            return x, None
        ready = self.ready(x, E4M3, True, stored)
        return ready, ready._replace(by_row=None) if stored else None

    def prepare_grad(self, grad: Tensor) -> Any:
        return self.ready(grad, self._grad_format, True, True) if grad.numel() else grad

    def forward(self, x: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
        shape = x.shape[0], len(weight)
        if 0 in (*x.shape, *weight.shape):
            out = weight.new_zeros(shape)
        else:
            a, b = self.ready(x, E4M3, True, False), self.weight(weight, by_row=True)
            out = _matmul(a.by_row, b.by_row, a.scale, b.scale, shape, x.dtype, fast=True)
        return out if bias is None else out.add_(bias)

    def input_grad(self, grad: Any, weight: Tensor) -> Tensor:
        shape = grad.shape[0], weight.shape[1]
        if 0 in (*grad.shape, *weight.shape):
            return weight.new_zeros(shape)
        a, b = self.ready(grad, self._grad_format, True, False), self.weight(weight, by_row=False)
        return _matmul(a.by_row, b.by_column, a.scale, b.scale, shape, grad.dtype)

    def add_weight_grad(self, into: Tensor, grad: Any, x: Any) -> None:
        if 0 not in (*grad.shape, *x.shape):
            a, b = self.ready(grad, self._grad_format, False, True), self.ready(x, E4M3, False, True)
            self._add_product(into, a, b)

    def ready(self, x: Tensor | Quantised, format: torch.dtype, by_row: bool, by_column: bool) -> Quantised:
        return x if isinstance(x, Quantised) else self._quantise(x, Quantised.empty(x, format, by_row, by_column))

    def weight(self, weight: Tensor, *, by_row: bool) -> Quantised:
        # Addresses do not name a weight: sharded weights take turns in the same memory. Parameter objects do.
        owner = private.base(weight)
        sides = (True, True) if self._capacity is None else (by_row, not by_row)
        key = id(owner), weight.storage_offset(), weight.shape, sides
        if key not in self._weights:
            new = self._reserved.take if self._reserved else None
            self._weights[key] = owner, Quantised.empty(weight, E4M3, *sides, new)  # holding `owner` reserves its id
            if self._capacity is not None and len(self._weights) > self._capacity:
                self._current.discard(self._weights.popitem(last=False)[0])
        if key not in self._current:
            self._quantise(weight.detach(), self._weights[key][1])
            self._current.add(key)
        return self._weights[key][1]


def _matmul(
    a: Any, b: Any, a_scale: Tensor, b_scale: Tensor, shape: tuple[int, ...], dtype: torch.dtype, fast: bool = False
) -> Tensor:
    """Returns a @ b.T without the padding.

    `fast` lets the tensor cores keep shorter partial sums, which forward tolerates.
    """
    out = private.scaled_mm(a, b.t(), a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast)
    return out if out.shape == shape else out[: shape[0], : shape[1]].clone(memory_format=torch.contiguous_format)
