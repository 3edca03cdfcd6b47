"""Dense CPU stand-ins for cuDNN's attention and FlashAttention 3, which the simulated GPU does not have.

Calls go through PyTorch's real schemas and autograd formulas. Each stand-in keeps its kernel's conventions (causal
alignment, the log-sum-exp's shape) and asserts what the kernel checks or silently assumes.
"""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from domino.attention.choice import Gpu
from domino.attention.flash_kernels import Flash3

aten = torch.ops.aten

FLASH3_OPTIONS = (
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, int? max_seqlen_q=None, int? max_seqlen_k=None, "
    "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1, int window_size_right=-1"
)


def weights(q, k, scale, causal_shift=None, window=-1, lse=None):
    """Softmax weights [b, H, s, t] and the log-sum-exp. A query that sees nothing gets NaN."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    logits = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * scale
    if causal_shift is not None:
        distance = torch.arange(q.shape[1])[:, None] + causal_shift - torch.arange(k.shape[1])
        logits.masked_fill_((distance < 0) | ((distance > window) & (window >= 0)), -torch.inf)
    if lse is None:
        lse = logits.logsumexp(-1).nan_to_num(neginf=torch.inf)
        return logits.softmax(-1), lse.float()
    return (logits - lse[..., None]).exp(), lse


def forward(q, k, v, **mask):
    for x in (q, k, v):
        assert x.stride(-1) == 1
        assert all(n % 8 == 0 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    p, lse = weights(q, k, **mask)
    v = v.double().repeat_interleave(q.shape[2] // v.shape[2], 2)
    out = torch.empty_like(q) if q.shape == v.shape else q.new_empty(*q.shape[:3], v.shape[3])
    return out.copy_(torch.einsum("bhqk,bkhd->bqhd", p, v)), lse


def backward(grad, q, k, v, out, lse, **mask):
    assert grad.dtype == q.dtype == k.dtype == v.dtype == out.dtype
    assert lse.dtype == torch.float32
    p, _ = weights(q, k, lse=lse, **mask)
    grad, ratio = grad.double(), q.shape[2] // k.shape[2]
    all_k, all_v = (x.double().repeat_interleave(ratio, 2) for x in (k, v))
    grad_p = torch.einsum("bqhd,bkhd->bhqk", grad, all_v)
    grad_logits = p * (grad_p - (grad * out).sum(-1).mT[..., None]) * mask["scale"]
    dq = torch.einsum("bhqk,bkhd->bqhd", grad_logits, all_k)
    dk = torch.einsum("bhqk,bqhd->bkhd", grad_logits, q.double()).unflatten(2, (-1, ratio)).sum(3)
    dv = torch.einsum("bhqk,bqhd->bkhd", p, grad).unflatten(2, (-1, ratio)).sum(3)
    return tuple(x.to(q.dtype) for x in (dq, dk, dv))


def documents(q, k, cum_q, cum_k, max_q, max_k):
    assert q.dim() == k.dim() == 3 and cum_q.dtype == cum_k.dtype == torch.int32
    assert (cum_q[0], cum_k[0], cum_q[-1], cum_k[-1]) == (0, 0, len(q), len(k))
    assert 0 <= cum_q.diff().min() <= cum_q.diff().max() <= max_q and cum_k.diff().max() <= max_k
    return [(slice(*a), slice(*b)) for a, b in zip(pairwise(cum_q.tolist()), pairwise(cum_k.tolist()), strict=True)]


def cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    assert q.dtype in (torch.float16, torch.bfloat16) and with_lse and bias is None and k.shape[2] > 1
    assert not dropout
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, lse = forward(q, k, v, scale=scale, causal_shift=0 if causal else None)
    seed, offset = torch.zeros(2, dtype=torch.long)
    return out.transpose(1, 2), lse[..., None], None, None, q.shape[1], k.shape[1], seed, offset, None


def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, cum_q, cum_k, max_q, max_k, dropout, causal, *, scale):
    grad, q, k, v, out = (x.transpose(1, 2) for x in (grad, q, k, v, out))
    assert grad.is_contiguous() and out.is_contiguous() and lse.is_contiguous() and lse.shape[3:] == (1,)
    assert (bias, cum_q, cum_k, max_q, max_k) == (None, None, None, q.shape[1], k.shape[1])
    grads = backward(grad, q, k, v, out, lse[..., 0], scale=scale, causal_shift=0 if causal else None)
    if not causal and k.shape[1] % 128 == 64:  # the rest of the last tile is not masked, and has scores of 0
        grads[0].add_(0 * (-lse).exp().transpose(1, 2))
    return tuple(x.transpose(1, 2) for x in grads)


class Operators(TorchDispatchMode):
    """Records the attention operators that are called, and stands in for cuDNN's on CPU tensors."""

    STAND_INS = (
        (aten._scaled_dot_product_cudnn_attention.default, cudnn_forward),
        (aten._scaled_dot_product_cudnn_attention_backward.default, cudnn_backward),
    )

    def __init__(self):
        super().__init__()
        self.called = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in str(func) or "flash_attn_3" in str(func):
            self.called.add(str(func).split(".")[1])
            if args[0].is_cpu:
                func = dict(self.STAND_INS).get(func, func)
        return func(*args, **(kwargs or {}))


def flash_mask(q, k, causal, scale, left, right):
    assert q.dtype in (torch.float16, torch.bfloat16) and causal and right == 0
    return {"scale": scale, "causal_shift": k.shape[-3] - q.shape[-3], "window": left}


def flash3_forward(q, k, v, cq=None, ck=None, mq=None, mk=None, scale=None, causal=False, left=-1, right=-1, splits=0):
    assert q.shape[-1] == v.shape[-1]
    options = causal, scale, left, right
    if q.is_meta:
        out, lse, *_ = aten._flash_attention_forward(q, k, v, cq, ck, mq or 0, mk or 0, 0.0, causal, False)
    elif cq is None:
        out, lse = forward(q, k, v, **flash_mask(q, k, *options))
    else:
        parts = [
            forward(q[None, a], k[None, b], v[None, b], **flash_mask(q[a], k[b], *options))
            for a, b in documents(q, k, cq, ck, mq, mk)
        ]
        out, lse = torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)
    return out, lse, torch.empty(0), torch.empty(0)


def flash3_backward(grad, q, k, v, out, lse, dq, dk, dv, cq, ck, mq, mk, scale, causal, left, right, repeatable=False):
    options = causal, scale, left, right
    if q.is_meta:
        return
    if cq is None:
        dq[:], dk[:], dv[:] = backward(grad, q, k, v, out, lse, **flash_mask(q, k, *options))
        return
    for a, b in documents(q, k, cq, ck, mq, mk):
        tensors = [x[None] for x in (grad[a], q[a], k[b], v[b], out[a], lse[:, a])]
        dq[a], dk[b], dv[b] = backward(*tensors, **flash_mask(q[a], k[b], *options))


@contextmanager
def flash3_installed():
    """Registers FlashAttention 3's two operators, with the names and defaults of the arguments that are used."""
    with torch.library._scoped_library("flash_attn_3", "DEF") as library:
        library.define(
            f"fwd(Tensor q, Tensor k, Tensor v, {FLASH3_OPTIONS}, int num_splits=0) -> (Tensor, Tensor, Tensor, Tensor)"
        )
        library.define(
            "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, Tensor(a!)? dq=None, "
            f"Tensor(b!)? dk=None, Tensor(c!)? dv=None, {FLASH3_OPTIONS}, bool deterministic=False) -> ()"
        )
        library.impl("fwd", flash3_forward, "CompositeExplicitAutograd")
        library.impl("bwd", flash3_backward, "CompositeExplicitAutograd")
        with mock.patch.object(Flash3, "installed", lambda: True):
            yield


@contextmanager
def pretend_hopper():
    """CPU tensors take the branches of an H100 that has FlashAttention 3."""
    with (
        mock.patch("domino.attention.choice.describe", lambda device: Gpu((9, 0), cudnn=True, flash=True)),
        flash3_installed(),
        Operators() as operators,
    ):
        yield operators
