"""Kernels that attend to one tile of keys and return the log-sum-exp, so that tiles can be merged.

PyTorch's public attention hides the log-sum-exp, so the fused kernels are reached through private operators.
`Math` does the same with public ones: it runs anywhere, and is what the others are compared with.

Every kernel takes q [b, s, H, d] and k, v [b, t, G, d], and returns the output [b, s, H, d], the log-sum-exp
[b, H, s] and whatever its backward needs besides. `backward` is given the output and log-sum-exp *after* merging,
which makes its result this tile's share of the gradients.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from domino.dropout import drawing_from, hashed_mask

aten = torch.ops.aten

Result = tuple[Tensor, Tensor, Any]
Gradients = Sequence[Tensor]  # of q, k and v


class Scores(NamedTuple):
    """How the products of queries and keys become weights."""

    scale: float
    dropout: float
    generator: torch.Generator | None  # forward draws its dropout from it, and keeps what backward needs to repeat it
    causal: bool = False  # only for square tiles, where the kernels agree on what it means
    bias: Tensor | None = None


def wide(tensor: Tensor) -> Tensor:
    """Returns the tensor in fp32, or in float64 if it is that already."""
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


def _swap(*tensors: Tensor) -> list[Tensor]:
    """Converts between [b, s, H, d] and [b, H, s, d]."""
    return [tensor.transpose(1, 2) for tensor in tensors]


class Math:
    """Plain matmuls in at least fp32. Heads that share keys are stacked as extra queries, so no key is repeated."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Result:
        stacked_q, stacked_k, stacked_v = (self._stack(x, k.shape[2]) for x in (q, k, v))
        logits = self._logits(stacked_q, stacked_k, q.shape[1], scores)
        peak = logits.amax(-1, keepdim=True)
        weights = logits.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        key = None
        if scores.dropout:
            key = torch.randint(2**62, (), generator=scores.generator, device=q.device)
            weights.mul_(self._kept(weights, key, scores.dropout))
        lse = (peak + total.log()).view(q.shape[0], q.shape[2], q.shape[1])
        return self._unstack((weights @ stacked_v).div_(total), q), lse, key

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scores: Scores, state: Any
    ) -> Gradients:
        stacked_grad, stacked_q, stacked_k, stacked_v, stacked_out = (
            self._stack(x, k.shape[2]) for x in (grad, q, k, v, out)
        )
        logits = self._logits(stacked_q, stacked_k, q.shape[1], scores)
        weights = logits.sub_(lse.reshape(*logits.shape[:3], 1)).exp_()
        used = self._kept(weights, state, scores.dropout).mul_(weights) if scores.dropout else weights
        expected = (stacked_grad * stacked_out).sum(-1, keepdim=True)
        grad_logits = (stacked_grad @ stacked_v.mT).mul_(used).addcmul_(weights, expected, value=-1)
        return (
            self._unstack((grad_logits @ stacked_k).mul_(scores.scale), q),
            self._unstack((grad_logits.mT @ stacked_q).mul_(scores.scale), k),
            self._unstack(used.mT @ stacked_grad, v),
        )

    @staticmethod
    def _stack(x: Tensor, groups: int) -> Tensor:
        return wide(x).transpose(1, 2).reshape(x.shape[0], groups, -1, x.shape[3])

    @staticmethod
    def _unstack(x: Tensor, like: Tensor) -> Tensor:
        batch, length, heads, width = like.shape
        return x.view(batch, heads, length, width).transpose(1, 2)

    @staticmethod
    def _logits(q: Tensor, k: Tensor, length: int, scores: Scores) -> Tensor:
        logits = (q * scores.scale) @ k.mT
        bias = logits.new_full((length, length), -torch.inf).triu_(1) if scores.causal else scores.bias
        if bias is not None:
            logits.view(q.shape[0], -1, length, k.shape[2]).add_(bias)
        return logits

    @staticmethod
    def _kept(weights: Tensor, key: Tensor, rate: float) -> Tensor:
        """Returns 0 where a weight is dropped and 1 / (1 - rate) elsewhere. Backward computes it again from the key."""
        mask = hashed_mask(weights.flatten(0, 2), key, rate)
        return mask.view(torch.uint8).to(weights.dtype).div_(1 - rate).view_as(weights)


class Cpu:
    """PyTorch's flash attention for CPUs: every floating type, a bias, no dropout."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Result:
        q, k, v = _swap(q, k, v)
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, scores.causal, attn_mask=scores.bias, scale=scores.scale
        )
        return out.transpose(1, 2), lse, None

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scores: Scores, state: None
    ) -> Gradients:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *_swap(grad, q, k, v, out), lse, 0.0, scores.causal, attn_mask=scores.bias, scale=scores.scale
        )
        return _swap(*grads)


class Cudnn:
    """cuDNN's fused attention: half precision, used here with no bias and no dropout.

    PyTorch caches a backward graph under the strides of q, k and v alone. So the output and its gradient must have
    the same strides in every call, or a cached graph reads them wrongly: both are always contiguous [b, s, H, d].
    """

    def whole(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """One causal block, differentiated by PyTorch itself."""
        results = aten._scaled_dot_product_cudnn_attention.default(*_swap(q, k, v), None, True, 0.0, True, scale=scale)
        out = results[0].transpose(1, 2)
        if out.requires_grad:
            out.register_hook(Tensor.contiguous)
        return out

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Result:
        out, lse, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_cudnn_attention.default(
            *_swap(q, k, v), None, True, 0.0, scores.causal, scale=scores.scale
        )
        # Releases differ on whether the log-sum-exp ends in a dimension of 1. Backward gets the shape it gave.
        return out.transpose(1, 2), lse.view(lse.shape[:3]), (lse.shape, seed, offset)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scores: Scores, state: Any
    ) -> Gradients:
        shape, seed, offset = state
        grads = aten._scaled_dot_product_cudnn_attention_backward.default(
            *_swap(grad.contiguous(), q, k, v, out.contiguous()),
            logsumexp=lse.contiguous().view(shape),
            philox_seed=seed,
            philox_offset=offset,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=q.shape[1],
            max_k=k.shape[1],
            dropout_p=0.0,
            is_causal=scores.causal,
            scale=scores.scale,
        )
        return _swap(*grads)


class Efficient:
    """The memory-efficient CUDA kernel, the only fused one for fp32 and for GPUs before Ampere.

    It wants as many key heads as query heads, so a tile's keys are repeated for the length of the call. Windows go
    in as a bias: with fewer queries than keys, its backward places its own window as if both began together.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Result:
        with drawing_from(scores.generator, q.device):
            out, lse, seed, offset = aten._scaled_dot_product_efficient_attention.default(
                *self._per_head(q, k, v, scores), True, scores.dropout, scores.causal, scale=scores.scale
            )
        # The log-sum-exp comes padded to a multiple of 32 queries, and backward reads the padding.
        return out.transpose(1, 2), lse[..., : q.shape[1]], (lse.shape[2], seed, offset)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scores: Scores, state: Any
    ) -> Gradients:
        padded, seed, offset = state
        grads = aten._scaled_dot_product_efficient_attention_backward.default(
            grad.transpose(1, 2),
            *self._per_head(q, k, v, scores),
            out=out.contiguous().transpose(1, 2),  # the kernel assumes its stride between positions
            logsumexp=F.pad(lse, (0, padded - q.shape[1]), value=torch.inf).contiguous(),
            philox_seed=seed,
            philox_offset=offset,
            dropout_p=scores.dropout,
            grad_input_mask=[True, True, True, False],
            is_causal=scores.causal,
            scale=scores.scale,
        )
        grad_q, grad_k, grad_v = _swap(*grads[:3])
        if k.shape[2] != q.shape[2]:
            grad_k, grad_v = (x.unflatten(2, (k.shape[2], -1)).sum(3) for x in (grad_k, grad_v))
        return grad_q, grad_k, grad_v

    @staticmethod
    def _per_head(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> list[Tensor | None]:
        batch, _, heads, _ = q.shape
        if k.shape[2] != heads:
            k, v = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (k, v))
        return [*_swap(q, k, v), None if scores.bias is None else scores.bias.expand(batch, heads, -1, -1)]


TileKernel = Math | Cpu | Cudnn | Efficient
