"""What the kernels of recurrent sublayers compute, in PyTorch. Nothing here loops over tokens or reads the device.

Each keeps only its inputs, and backward computes it again: its temporaries are many times their size.

Shapes: b rows, s tokens, c channels, H heads, G key heads, K and V the widths of keys and values, n chunks of t tokens.
`since` [b, s] is each token's place in its document, or None where a row is one document.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.spec.recurrent import CHUNK

UNIT_EPSILON = 1e-6  # under the root of a query's or a key's length
FORGOTTEN = -40  # a decay below e to this is 0. No type resolves it, and a CPU is slow on what would underflow.


def recomputed(function: Callable[..., Any], *inputs: Tensor | None) -> Any:
    """Returns `function(*inputs)`, a tensor or a tuple of them. Backward runs it again."""
    return _Recomputed.apply(function, *inputs)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *inputs: Tensor | None) -> Any:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        inputs = [x.detach().requires_grad_() if need else x for x, need in zip(ctx.saved_tensors, needed)]
        with torch.enable_grad():
            result = ctx.function(*inputs)
        outs = [result] if isinstance(result, Tensor) else result
        used = [(out, grad) for out, grad in zip(outs, grads) if grad is not None and out.requires_grad]
        torch.autograd.backward([out for out, _ in used], [grad for _, grad in used])
        return None, *(x.grad if need else None for x, need in zip(inputs, needed))


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def convolve(
    x: Tensor, history: Tensor | None, weight: Tensor, bias: Tensor | None, since: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor]:
    """Returns the causal convolution of each channel of `x` [b, s, c] by `weight` [c, taps], and the next history.

    A history [b, taps - 1, c] is the inputs before `x`, or None for zeros. No token reads beyond its document's start.
    """
    return recomputed(partial(_convolve, silu), x, history, weight, bias, since)


def _convolve(
    silu: bool, x: Tensor, history: Tensor | None, weight: Tensor, bias: Tensor | None, since: Tensor | None
) -> tuple[Tensor, Tensor]:
    length, (*earlier, own) = x.shape[1], wide(weight).t().contiguous()
    joined = F.pad(x, (0, 0, len(earlier), 0)) if history is None else torch.cat([history, x], 1)
    out = x * own if bias is None else torch.addcmul(wide(bias), x, own)
    for tap, factors in enumerate(earlier):
        shifted = joined[:, tap : tap + length]
        if since is not None:
            shifted = torch.where(since.unsqueeze(2) >= len(earlier) - tap, shifted, 0)
        out = out.addcmul_(shifted, factors)
    return (F.silu(out) if silu else out).to(x.dtype), joined[:, length:].clone()


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, width: int, epsilon: float, gate_first: bool) -> Tensor:
    """Returns the RMSNorm of each `width` columns of `x`, times SiLU(`gate`) before or after it. `gain` repeats."""
    return recomputed(partial(_gated_norm, width, epsilon, gate_first), x, gate, gain)


def _gated_norm(width: int, epsilon: float, gate_first: bool, x: Tensor, gate: Tensor, gain: Tensor) -> Tensor:
    factors = F.silu(wide(gate))
    groups = (x * factors if gate_first else wide(x)).unflatten(1, (-1, width))
    normed = groups * (groups.square().mean(2, keepdim=True) + epsilon).rsqrt()
    normed = (normed * gain.view(-1, width)).flatten(1)
    return (normed if gate_first else normed * factors).to(x.dtype)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, state: Tensor | None, since: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the outputs [b, s, H, V] of the gated delta rule, and its last state [b, H, K, V].

    `q` and `k` [b, s, G, K] are scaled to unit length, and `q` by 1 / sqrt(K) too. For each token in turn, with
    `decay` and `rate` [b, s, H]: S *= exp(decay); S += rate k (v - S'k)'; the output is S'q.
    """
    return recomputed(_delta_rule, q, k, v, decay, rate, state, since)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, state: Tensor | None, since: Tensor | None
) -> tuple[Tensor, Tensor]:
    chunks = _Chunks(decay, since)
    q, k, values = chunks.cut(q), chunks.cut(k), chunks.cut(v)
    q = q * ((q.square().sum(4, keepdim=True) + UNIT_EPSILON) * q.shape[4]).rsqrt()
    k = k * (k.square().sum(4, keepdim=True) + UNIT_EPSILON).rsqrt()
    rate = chunks.cut(rate.unsqueeze(3))
    # What a token writes depends on what the chunk's earlier tokens wrote, which is a triangular system.
    triangle = chunks.for_each_head(k @ k.mT) * chunks.between * rate
    identity = torch.eye(chunks.size, dtype=k.dtype, device=k.device)
    inverse = torch.linalg.solve_triangular(triangle, identity, upper=False, unitriangular=True) * rate.mT
    keys = chunks.for_each_head(k)
    from_values, from_state = inverse @ values, (inverse * chunks.entering.mT) @ keys
    state = chunks.zeros(k, v) if state is None else state
    states, written = [], []
    for own, reads, leaving, kept in zip(from_values, from_state, (keys * chunks.leaving).mT, chunks.kept):
        states.append(state)
        written.append(own - reads @ state)
        state = torch.addcmul(leaving @ written[-1], kept, state)
    return chunks.outputs(q, k, torch.stack(written), torch.stack(states)).to(v.dtype), state


def decay_scan(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, state: Tensor | None, since: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Computes `delta_rule` with no scaling and no correction: S *= exp(decay); S += k v'. The caller recomputes it."""
    chunks = _Chunks(decay, since)
    q, k, values = chunks.cut(q), chunks.cut(k), chunks.cut(v)
    state = chunks.zeros(k, v) if state is None else state
    states = []
    for added, kept in zip(chunks.for_each_head(k).mT @ (values * chunks.leaving), chunks.kept):
        states.append(state)
        state = torch.addcmul(added, kept, state)
    return chunks.outputs(q, k, values, torch.stack(states)).to(v.dtype), state


class _Chunks:
    """The decays within each chunk. Across a document's start they are masked to 0, so nothing at all gets through."""

    def __init__(self, decay: Tensor, since: Tensor | None) -> None:
        (_, self._length, self._heads), self._dtype = decay.shape, decay.dtype
        self.size = min(CHUNK, self._length)
        total = self.cut(decay.unsqueeze(3)).cumsum(3)
        hidden = torch.ones(self.size, self.size, dtype=torch.bool, device=decay.device).triu(1)
        restarted = None
        if since is not None:
            documents = self.cut((since == 0)[:, :, None, None]).cumsum(3)
            hidden, restarted = hidden | (documents != documents.mT), documents > 0
        self.between = _exp(total - total.mT, hidden)  # [n, b, H, t, t], from one token to a later one
        self.entering = _exp(total, restarted)  # [n, b, H, t, 1], from the chunk's start to a token
        self.leaving = _exp(total[..., -1:, :] - total, hidden[..., -1:, :].mT)  # from a token to the chunk's end
        self.kept = self.entering[..., -1:, :]

    def cut(self, x: Tensor) -> Tensor:
        """Cuts [b, s, heads, width] into [n, b, heads, t, width]. Zeros fill the last chunk, and change no state."""
        if padding := -self._length % self.size:
            x = F.pad(x, (0, 0, 0, 0, 0, padding))
        return x.unflatten(1, (-1, self.size)).permute(1, 0, 3, 2, 4).contiguous().to(self._dtype)

    def for_each_head(self, x: Tensor) -> Tensor:
        return x.unsqueeze(3).expand(-1, -1, -1, self._heads // x.shape[2], -1, -1).flatten(2, 3)

    def zeros(self, k: Tensor, v: Tensor) -> Tensor:
        return k.new_zeros(len(v), self._heads, k.shape[-1], v.shape[-1])

    def outputs(self, q: Tensor, k: Tensor, written: Tensor, states: Tensor) -> Tensor:
        """Returns what each query reads from its chunk's first state, and from what the chunk has written since."""
        within = (self.for_each_head(q @ k.mT) * self.between) @ written
        out = torch.addcmul(within, self.for_each_head(q) @ states, self.entering)
        return out.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self._length].contiguous()


def _exp(x: Tensor, hidden: Tensor | None) -> Tensor:
    forgotten = x < FORGOTTEN
    return x.masked_fill(forgotten if hidden is None else forgotten | hidden, -math.inf).exp()


class RecurrentKernels(NamedTuple):
    convolve: Callable[..., tuple[Tensor, Tensor]] = convolve
    gated_norm: Callable[..., Tensor] = gated_norm
    delta_rule: Callable[..., tuple[Tensor, Tensor]] = delta_rule
    decay_scan: Callable[..., tuple[Tensor, Tensor]] = decay_scan
