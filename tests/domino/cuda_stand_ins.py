"""Dense CPU stand-ins for the CUDA attention operators.

Calls go through PyTorch's real schemas and autograd formulas. Each stand-in keeps its kernel's conventions (causal
alignment, the log-sum-exp's shape, random state) and asserts what the kernel checks or silently assumes.
"""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from domino.attention.choice import Gpu
from domino.attention.flash_kernels import Flash3

aten = torch.ops.aten

FLASH3_OPTIONS = (
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, int? max_seqlen_q=None, int? max_seqlen_k=None, "
    "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1, int window_size_right=-1"
)


def weights(q, k, scale, causal_shift=None, window=-1, bias=None, lse=None):
    """Softmax weights [b, H, s, t] and the log-sum-exp. A query that sees nothing gets NaN."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    logits = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * scale + (0 if bias is None else bias)
    if causal_shift is not None:
        distance = torch.arange(q.shape[1])[:, None] + causal_shift - torch.arange(k.shape[1])
        logits.masked_fill_((distance < 0) | ((distance > window) & (window >= 0)), -torch.inf)
    if lse is None:
        lse = logits.logsumexp(-1).nan_to_num(neginf=torch.inf)
        return logits.softmax(-1), lse.float()
    return (logits - lse[..., None]).exp(), lse


def kept(like, dropout, seed):
    draws = torch.rand(like.shape, generator=torch.Generator().manual_seed(int(seed)))
    return (draws >= dropout).double() / (1 - dropout)


def forward(q, k, v, dropout, seed, **mask):
    for x in (q, k, v):
        assert x.stride(-1) == 1
        assert all(n % 8 == 0 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    p, lse = weights(q, k, **mask)
    v = v.double().repeat_interleave(q.shape[2] // v.shape[2], 2)
    out = torch.empty_like(q) if q.shape == v.shape else q.new_empty(*q.shape[:3], v.shape[3])
    return out.copy_(torch.einsum("bhqk,bkhd->bqhd", p * kept(p, dropout, seed), v)), lse


def backward(grad, q, k, v, out, lse, dropout, seed, **mask):
    assert grad.dtype == q.dtype == k.dtype == v.dtype == out.dtype
    assert lse.dtype == torch.float32
    p, _ = weights(q, k, lse=lse, **mask)
    keep, grad, ratio = kept(p, dropout, seed), grad.double(), q.shape[2] // k.shape[2]
    all_k, all_v = (x.double().repeat_interleave(ratio, 2) for x in (k, v))
    grad_p = torch.einsum("bqhd,bkhd->bhqk", grad, all_v) * keep
    grad_logits = p * (grad_p - (grad * out).sum(-1).mT[..., None]) * mask["scale"]
    dq = torch.einsum("bhqk,bkhd->bqhd", grad_logits, all_k)
    dk = torch.einsum("bhqk,bqhd->bkhd", grad_logits, q.double()).unflatten(2, (-1, ratio)).sum(3)
    dv = torch.einsum("bhqk,bqhd->bkhd", p * keep, grad).unflatten(2, (-1, ratio)).sum(3)
    return tuple(x.to(q.dtype) for x in (dq, dk, dv))


def draw_seed():
    return torch.randint(2**31, ())


def documents(q, k, cum_q, cum_k, max_q, max_k):
    assert q.dim() == k.dim() == 3 and cum_q.dtype == cum_k.dtype == torch.int32
    assert (cum_q[0], cum_k[0], cum_q[-1], cum_k[-1]) == (0, 0, len(q), len(k))
    assert 0 <= cum_q.diff().min() <= cum_q.diff().max() <= max_q and cum_k.diff().max() <= max_k
    return [(slice(*a), slice(*b)) for a, b in zip(pairwise(cum_q.tolist()), pairwise(cum_k.tolist()), strict=True)]


def flash_mask(q, k, causal, scale, window_size_left, window_size_right):
    assert q.dtype in (torch.float16, torch.bfloat16) and causal and window_size_right == 0
    return {"scale": scale, "causal_shift": k.shape[-3] - q.shape[-3], "window": window_size_left}


def flash_forward(q, k, v, cum_q, cum_k, max_q, max_k, dropout, causal, debug, **options):
    assert q.shape[-1] == v.shape[-1]
    seed = draw_seed()
    if cum_q is None:
        out, lse = forward(q, k, v, dropout, seed, **flash_mask(q, k, causal, **options))
    else:
        parts = [
            forward(q[None, a], k[None, b], v[None, b], dropout, seed, **flash_mask(q[a], k[b], causal, **options))
            for a, b in documents(q, k, cum_q, cum_k, max_q, max_k)
        ]
        out, lse = torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)
    return out, lse, seed, torch.empty(()), torch.empty(0)


def flash_backward(grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout, causal, seed, unused, **options):
    if cum_q is None:
        return backward(grad, q, k, v, out, lse, dropout, seed, **flash_mask(q, k, causal, **options))
    parts = []
    for a, b in documents(q, k, cum_q, cum_k, max_q, max_k):
        tensors = [x[None] for x in (grad[a], q[a], k[b], v[b], out[a], lse[:, a])]
        parts.append(backward(*tensors, dropout, seed, **flash_mask(q[a], k[b], causal, **options)))
    return tuple(torch.cat(grads, 1)[0] for grads in zip(*parts))


def cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    assert q.dtype in (torch.float16, torch.bfloat16) and with_lse and bias is None and k.shape[2] > 1
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, lse = forward(q, k, v, dropout, 0, scale=scale, causal_shift=0 if causal else None)
    return out.transpose(1, 2), lse[..., None], None, None, q.shape[1], k.shape[1], draw_seed(), draw_seed(), None


def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, cum_q, cum_k, max_q, max_k, dropout, causal, *, scale):
    grad, q, k, v, out = (x.transpose(1, 2) for x in (grad, q, k, v, out))
    assert grad.is_contiguous() and out.is_contiguous() and lse.is_contiguous() and lse.shape[3:] == (1,)
    assert (bias, cum_q, cum_k, max_q, max_k) == (None, None, None, q.shape[1], k.shape[1])
    grads = backward(grad, q, k, v, out, lse[..., 0], dropout, 0, scale=scale, causal_shift=0 if causal else None)
    if not causal and k.shape[1] % 128 == 64:  # the rest of the last tile is not masked, and has scores of 0
        grads[0].add_(0 * (-lse).exp().transpose(1, 2))
    return tuple(x.transpose(1, 2) for x in grads)


def efficient_mask(q, k, bias, causal, scale):
    assert q.shape[2] == k.shape[2] and q.dtype != torch.float64
    if bias is not None:
        assert bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1]) and bias.dtype == q.dtype
        assert bias.stride(3) == 1 and all(stride % 8 == 0 for stride in bias.stride()[:3])
    return {"scale": scale, "bias": bias, "causal_shift": 0 if causal else None}


def efficient_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale):
    assert with_lse
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    seed = draw_seed()
    out, lse = forward(q, k, v, dropout, seed, **efficient_mask(q, k, bias, causal, scale))
    return out.transpose(1, 2), F.pad(lse, (0, -q.shape[1] % 32), value=torch.inf), seed, draw_seed()


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale):
    grad, q, k, v, out = (x.transpose(1, 2) for x in (grad, q, k, v, out))
    assert out.is_contiguous() and lse.is_contiguous() and lse.shape[2] == q.shape[1] + -q.shape[1] % 32
    mask = efficient_mask(q, k, bias, causal, scale)
    grads = backward(grad, q, k, v, out, lse[..., : q.shape[1]], dropout, seed, **mask)
    return *(x.transpose(1, 2) for x in grads), None


class Operators(TorchDispatchMode):
    """Records the attention operators that are called, and stands in for them on CPU tensors."""

    STAND_INS = (
        (aten._flash_attention_forward.default, flash_forward),
        (aten._flash_attention_backward.default, flash_backward),
        (aten._scaled_dot_product_cudnn_attention.default, cudnn_forward),
        (aten._scaled_dot_product_cudnn_attention_backward.default, cudnn_backward),
        (aten._scaled_dot_product_efficient_attention.default, efficient_forward),
        (aten._scaled_dot_product_efficient_attention_backward.default, efficient_backward),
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


def flash3_forward(q, k, v, cq=None, ck=None, mq=None, mk=None, scale=None, causal=False, left=-1, right=-1, splits=0):
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    run = aten._flash_attention_forward if q.is_meta else flash_forward
    out, lse, *_ = run(q, k, v, cq, ck, mq or 0, mk or 0, 0.0, causal, False, **options)
    return out, lse, torch.empty(0), torch.empty(0)


def flash3_backward(grad, q, k, v, out, lse, dq, dk, dv, cq, ck, mq, mk, scale, causal, left, right, repeatable=False):
    if not q.is_meta:
        options = {"scale": scale, "window_size_left": left, "window_size_right": right}
        grads = flash_backward(grad, q, k, v, out, lse, cq, ck, mq, mk, 0.0, causal, 0, None, **options)
        for target, found in zip((dq, dk, dv), grads):
            target.copy_(found)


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
    """CPU tensors take an H100's branches, and the CPU's default generator plays the GPU's."""

    @contextmanager
    def drawing_from(generator, device):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
            yield

    with (
        mock.patch("domino.attention.choice.describe", lambda device: Gpu((9, 0), cudnn=True, flash=True)),
        mock.patch("domino.attention.tile_kernels.drawing_from", drawing_from),
        mock.patch("domino.attention.flash_kernels.drawing_from", drawing_from),
        Operators() as operators,
    ):
        yield operators
