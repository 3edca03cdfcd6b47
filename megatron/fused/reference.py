"""The PyTorch definition of each fused kernel. CPUs and float64 run these, and start-up compares the kernels with them.

Activations are matrices of [tokens, width].
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from domino import private
from domino.dropout import hashed_mask
from megatron.config.parallel import SOFTMAX_BLOCK
from megatron.parallel import remainders
from megatron.spec.buckets import STAGED
from megatron.spec.muon import runs


class NormWeights(NamedTuple):
    gain: Tensor
    bias: Tensor | None  # LayerNorm has one, and RMSNorm has none
    epsilon: float
    plus_one: bool  # the stored gain is the true one less 1


class Dropout(NamedTuple):
    """A mask is a hash of its seed and of each entry's row and column, so no generator takes part."""

    rate: float
    seed: Tensor  # int64, on the device: it changes with each micro-batch, also when a CUDA graph is replayed
    salt: int  # tells the masks of one micro-batch apart


class Heads(NamedTuple):
    """How a slice's projection becomes queries, keys and values."""

    rows: int
    length: int
    queries: int
    keys: int
    width: int
    rope: tuple[Tensor, Tensor] | None  # cosines and signed sines, [length, 1, rotated width], or that for each row
    interleaved: bool

    @property
    def period(self) -> int:
        """The tokens after which RoPE's angles repeat."""
        return self.length * (self.rows if self.rope and self.rope[0].dim() == 4 else 1)


class AdamSettings(NamedTuple):
    step: int
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float


class Span(NamedTuple):
    """Flat tensors of one length, which the optimizer updates with one setting."""

    master: Tensor  # or its remainders, with the rest in `copy` (megatron/parallel/remainders.py)
    grad: Tensor
    moments: tuple[Tensor, ...]
    copy: Tensor | None  # the half-precision weights, where they lie as the master's do

    def part(self, part: slice) -> "Span":
        moments, copy = tuple(each[part] for each in self.moments), None if self.copy is None else self.copy[part]
        return Span(self.master[part], self.grad[part], moments, copy)


T = TypeVar("T")
Norm = Callable[[Tensor, NormWeights], Tensor]
NormKernel = Callable[[Tensor, Tensor, Tensor | None, float], Tensor]  # x, gain, bias (None for RMSNorm), epsilon
AdamKernel = Callable[[list[list[Tensor]], AdamSettings, Tensor], None]  # weights, gradients and both moments; skip
AdamW = Callable[[list[Span], AdamSettings, Tensor, Tensor], bool]
Rotate = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return torch.layer_norm(x, gain.shape, gain, bias, epsilon)


def rms_norm(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return torch.rms_norm(x, gain.shape, gain, epsilon)


def norm(kernel: NormKernel, x: Tensor, weights: NormWeights) -> Tensor:
    """The result has the weights' type, also when the residual stream is fp32."""
    gain, bias, epsilon, plus_one = weights
    dtype = gain.dtype
    if x.dtype != dtype:
        gain, bias = gain.to(x.dtype), None if bias is None else bias.to(x.dtype)
    normed = kernel(x, gain + 1 if plus_one else gain, bias, epsilon)
    return normed if x.dtype == dtype else normed.to(dtype)


def add(x: Tensor | None, branch: Tensor, dropout: Dropout | None) -> Tensor:
    """Returns x + dropout(branch)."""
    if dropout is not None:
        branch = _Dropped.apply(branch, kept(branch, dropout), 1 / (1 - dropout.rate))
    return branch if x is None else x + branch


def add_norm(
    norm: Norm, x: Tensor, branch: Tensor, dropout: Dropout | None, weights: NormWeights
) -> tuple[Tensor, Tensor]:
    total = add(x, branch, dropout)
    return total, norm(total, weights)


def kept(like: Tensor, dropout: Dropout) -> Tensor:
    return hashed_mask(like, dropout.seed ^ dropout.salt, dropout.rate)


class _Dropped(torch.autograd.Function):
    """Stores the mask's bytes, and makes one new tensor in each pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return mask.view(torch.uint8).to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0].view(torch.uint8).to(grad.dtype).mul_(grad).mul_(ctx.scale), None, None


def _halves(x: Tensor, limit: float | None, offset: float) -> tuple[Tensor, Tensor]:
    """A gated MLP's gate, and what that multiplies."""
    gate, up = x.chunk(2, -1)
    if limit is not None:  # from PyTorch 2.14 on, `clamp` gives a value at the limit no gradient
        gate = torch.where(gate > limit, limit, gate)
        up = torch.where(up.detach().abs() > limit, up.detach().clamp(-limit, limit), up)
    return gate, up + offset if offset else up


def swiglu(x: Tensor, limit: float | None = None, offset: float = 0.0) -> Tensor:
    gate, up = _halves(x, limit, offset)
    return F.silu(gate) * up


def geglu(x: Tensor, limit: float | None = None, offset: float = 0.0) -> Tensor:
    gate, up = _halves(x, limit, offset)
    return gelu_tanh(gate) * up


def quick_geglu(x: Tensor, limit: float | None = None, offset: float = 0.0) -> Tensor:
    gate, up = _halves(x, limit, offset)
    return gate * torch.sigmoid(1.702 * gate) * up


def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gelu_erf(x: Tensor) -> Tensor:
    return F.gelu(x)


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    each.__name__: each for each in (swiglu, geglu, quick_geglu, squared_relu, gelu_tanh, gelu_erf)
}


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE on the leading entries of each head. `sin` carries the sign of each pair's first entry."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        rotated, rest = x.split([width, x.shape[-1] - width], -1)
        return torch.cat([rotate(rotated, cos, sin, interleaved), rest], -1)
    partners = x.unflatten(-1, (width // 2, 2)).flip(-1).flatten(-2) if interleaved else x.roll(width // 2, -1)
    return torch.addcmul(x * cos, partners, sin)


def split_qkv(
    norm: Callable[[Tensor, T], Tensor], rotate: Rotate, qkv: Tensor, heads: Heads, norms: tuple[T, T] | None
) -> tuple[Tensor, ...]:
    """Each token's query, key and value heads, as three of [rows, length, heads, width], after QK norm and RoPE."""
    qkv = qkv.view(heads.rows, heads.length, heads.queries + 2 * heads.keys, heads.width)
    q, k, v = qkv.split_with_sizes([heads.queries, heads.keys, heads.keys], 2)
    if norms is not None:
        q, k = norm(q, norms[0]), norm(k, norms[1])
    if heads.rope is not None:
        q, k = rotate(q, *heads.rope, heads.interleaved), rotate(k, *heads.rope, heads.interleaved)
        v = v.contiguous()  # a view would keep the unrotated queries and keys stored too
    return q, k, v


def summarise(logits: Tensor, labels: Tensor, elsewhere: Tensor | None) -> Tensor:
    """Each token's log-sum-exp and its label's logit, which is 0 where another rank has the label: [tokens, 2].

    The result is at least fp32. Only the logits are stored, and backward writes their gradient over them.
    """
    return _Summary.apply(logits, labels, elsewhere)


class _Summary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, elsewhere: Tensor | None) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.labels, ctx.elsewhere = labels.unsqueeze(1), elsewhere
        wide = torch.promote_types(logits.dtype, torch.float32)
        target = logits.gather(1, ctx.labels).to(wide)
        # log_softmax is one pass over the logits, where logsumexp is four.
        blocks = zip(*_in_blocks(logits, ctx.labels))
        normaliser = target - torch.cat([rows.log_softmax(1, dtype=wide).gather(1, ids) for rows, ids in blocks])
        return torch.cat([normaliser, target if elsewhere is None else target.masked_fill_(elsewhere, 0)], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits = ctx.saved_tensors[0].detach()
        by_normaliser, by_target = grad.split(1, 1)
        if ctx.elsewhere is not None:
            by_target = by_target.masked_fill(ctx.elsewhere, 0)
        for rows, ids, scale, shift in zip(*_in_blocks(logits, ctx.labels, by_normaliser, by_target)):
            rows.copy_(rows.softmax(1, dtype=grad.dtype).mul_(scale).scatter_add_(1, ids, shift))
        return logits, None, None


def _in_blocks(logits: Tensor, *columns: Tensor) -> list[tuple[Tensor, ...]]:
    """Cuts by tokens, which bounds the fp32 copies of the logits."""
    tokens = max(1, SOFTMAX_BLOCK // logits.shape[1])
    return [tensor.split(tokens) for tensor in (logits, *columns)]


def adamw(kernel: AdamKernel, spans: list[Span], settings: AdamSettings, factor: Tensor, skip: Tensor) -> bool:
    """An update with the gradients times `factor`, unless `skip` is 1.

    Returns whether the stored gradients now include the factor.
    """
    for batch in whole_masters(spans):
        masters, moments = [span.master for span in batch], map(list, zip(*(span.moments for span in batch)))
        kernel([masters, scale_grads(batch, factor), *moments], settings, skip)
        copy_masters(batch)
    return True


def whole_masters(spans: list[Span]) -> Iterator[list[Span]]:
    """Yields the spans in batches. Masters that are kept as remainders are joined, a few at a time, and split after."""
    if whole := [span for span in spans if span.master.dtype != remainders.REMAINDER]:
        yield whole
    kept_split = (span for span in spans if span.master.dtype == remainders.REMAINDER)
    parts = [span.part(slice(at, at + STAGED)) for span in kept_split for at in range(0, len(span.master), STAGED)]
    for run in runs([len(part.master) for part in parts], STAGED) if parts else ():
        halves = [(cast(Tensor, part.copy), part.master) for part in parts[run]]
        joined = [part._replace(master=remainders.join(*both), copy=None) for part, both in zip(parts[run], halves)]
        yield joined
        for span, both in zip(joined, halves):
            remainders.split(span.master, *both)


def adam_kernel(tensors: list[list[Tensor]], settings: AdamSettings, skip: Tensor) -> None:
    options: dict[str, Any] = settings._asdict() | {"amsgrad": False, "maximize": False, "found_inf": skip}
    steps = [torch.full_like(skip, options.pop("step"))] * len(tensors[0])
    private.fused_adamw_(*tensors, [], steps, **options)  # type: ignore[call-overload]


def scale_grads(spans: list[Span], factor: Tensor) -> list[Tensor]:
    """Scales the gradients in place, and returns them in the master weights' type."""
    private.foreach_mul_([span.grad for span in spans], factor)
    return [span.grad.to(span.master.dtype) for span in spans]


def copy_masters(spans: list[Span]) -> None:
    if copies := [span.copy for span in spans if span.copy is not None]:
        private.foreach_copy_(copies, [span.master for span in spans if span.copy is not None])
