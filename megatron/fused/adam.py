"""AdamW with the gradient's clipping and the half-precision copy of the weights, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from domino.fused.common import blocks, launch, load, program
from megatron.fused.moments import dither
from megatron.fused.reference import AdamSettings, Span

BLOCK = 2048


@triton.jit
def _store_moment(AT: tl.tensor, values: tl.tensor, inside: tl.tensor, noise: tl.tensor) -> None:
    """Rounds a bf16 moment as moments.py says."""
    if AT.dtype.element_ty == tl.bfloat16:
        values = ((values.to(tl.int32, bitcast=True) + noise.to(tl.int32)) & -65536).to(tl.float32, bitcast=True)
    tl.store(AT, values, inside)


@triton.jit
def _load_joined(WEIGHT: tl.tensor, REMAINDER: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Loads master weights as `join` in megatron/parallel/remainders.py does."""
    upper = tl.load(WEIGHT, inside, other=0.0).to(tl.int16, bitcast=True).to(tl.int32)
    return ((upper << 16) + tl.load(REMAINDER, inside, other=0).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _store_split(WEIGHT: tl.tensor, REMAINDER: tl.tensor, master: tl.tensor, inside: tl.tensor) -> None:
    """Stores them as `split` there does. It rounds to nearest even by hand, since Triton's interpreter truncates."""
    bits = tl.where(master == master, master.to(tl.int32, bitcast=True), 0x7FC00000)  # a NaN must not round to zero
    upper = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    tl.store(WEIGHT, upper.to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
    tl.store(REMAINDER, tl.minimum(bits - (upper << 16), 0x7FFF).to(tl.int16), inside)


@triton.jit(do_not_specialize=["noise"])
def _adamw(
    MASTER: tl.tensor,
    GRAD: tl.tensor,
    FIRST: tl.tensor,
    SECOND: tl.tensor,
    COPY: tl.tensor,
    size: tl.int64,
    FACTOR: tl.tensor,
    SKIP: tl.tensor,
    rate: float,
    decay: float,
    correction: float,
    beta1: float,
    rest1: float,
    beta2: float,
    rest2: float,
    eps: float,
    noise: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(SKIP) != 0:
        return
    at = program(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    grad = load(GRAD + at, inside) * tl.load(FACTOR)
    if MASTER.dtype.element_ty == tl.int16:
        master = _load_joined(COPY + at, MASTER + at, inside)
    else:
        master = load(MASTER + at, inside)
    first = beta1 * load(FIRST + at, inside) + rest1 * grad
    second = beta2 * load(SECOND + at, inside) + rest2 * grad * grad
    master -= decay * master + tl.div_rn(rate * first, tl.sqrt_rn(second) * correction + eps)
    _store_moment(FIRST + at, first, inside, noise)
    _store_moment(SECOND + at, second, inside, noise)
    if MASTER.dtype.element_ty == tl.int16:
        _store_split(COPY + at, MASTER + at, master, inside)
    else:
        tl.store(MASTER + at, master, inside)
        if COPY is not None:
            tl.store(COPY + at, master, inside)


def adamw(spans: list[Span], settings: AdamSettings, factor: Tensor, skip: Tensor) -> bool:
    """One launch a span. The stored gradients stay as they are, which saves writing them."""
    step, lr, beta1, beta2, weight_decay, eps = settings
    rates = lr / (1 - beta1**step), lr * weight_decay, (1 - beta2**step) ** -0.5
    numbers = [float(each) for each in (*rates, beta1, 1 - beta1, beta2, 1 - beta2, eps)]
    for master, grad, moments, copy in spans:
        arguments = master, grad, *moments, copy, len(master), factor, skip, *numbers, dither(step), BLOCK
        # Ranks that repeat a weight may hold it in spans of other sizes, and so run other builds of the kernel.
        # Without fused multiply-adds, all builds round alike.
        launch(_adamw, (blocks(len(master), BLOCK),), *arguments, num_warps=8, enable_fp_fusion=False)
    return False
