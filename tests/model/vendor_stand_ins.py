"""Modules that take the calls of Transformer Engine 2.10 to 2.21 and of apex, and compute on CPU.

They follow those libraries' argument orders and results, and assert what their kernels assume.
"""

import sys
from collections import Counter
from types import SimpleNamespace

import torch


def dense(*tensors):
    assert all(t.is_contiguous() and t.numel() for t in tensors)


def general_gemm(A, B, out_dtype=None, *, accumulate=False, layout="TN", out=None, bias=None, grad=False):
    dense(A, B)
    assert A.dtype == B.dtype and not (grad and bias is not None)
    result = (B.T if layout[1] == "T" else B).float() @ (A.T if layout[0] == "T" else A).float()
    if bias is not None:
        result += bias
    if out is not None:
        dense(out)
        result = out.copy_(result + out * accumulate)
    return result.to(out_dtype), None, None, None


def norm_forward(x, weight, bias, eps, out, quantizer, kind, sm_margin, zero_centered_gamma):
    dense(x, weight)
    assert x.dim() == 2 and (out, quantizer, sm_margin) == (None, None, 0) and kind == f"TE {x.dtype}"
    mean = None if bias is None else x.float().mean(1)
    centred = x.float() if bias is None else x - mean[:, None]
    rsigma = (centred.square().mean(1) + eps).rsqrt()
    y = centred * rsigma[:, None] * (weight + zero_centered_gamma) + (0 if bias is None else bias)
    return y.to(x.dtype), mean, rsigma


def norm_backward(dy, x, mean, rsigma, weight, sm_margin, zero_centered_gamma):
    dense(dy, x)
    normed = (x if mean is None else x - mean[:, None]) * rsigma[:, None]
    g = dy.float() * (weight + zero_centered_gamma)
    dx = g - normed * (g * normed).mean(1, keepdim=True) - (0 if mean is None else g.mean(1, keepdim=True))
    return [t.to(x.dtype) for t in (dx * rsigma[:, None], (dy * normed).sum(0), dy.float().sum(0))]


def rmsnorm_fwd(x, weight, eps, out, quantizer, kind, sm_margin, zero_centered_gamma):
    return norm_forward(x, weight, None, eps, out, quantizer, kind, sm_margin, zero_centered_gamma)


def rmsnorm_bwd(dy, x, rsigma, weight, sm_margin, zero_centered_gamma):
    return norm_backward(dy, x, None, rsigma, weight, sm_margin, zero_centered_gamma)[:2]


def adam(chunk, noop, lists, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay, inv_scale):
    assert noop.dtype == step.dtype == torch.int32 and lr.dtype == inv_scale.dtype == torch.float32
    assert mode == bias_correction == 1 and 0 < len(lists[0]) <= 1024
    for g, p, m, v in zip(*lists, strict=True):
        dense(g, p, m, v)
        assert g.dtype == p.dtype == m.dtype == v.dtype == torch.float32
        if noop != 1:
            g *= inv_scale
            m.lerp_(g, 1 - beta1)
            v.lerp_(g * g, 1 - beta2)
            p -= lr * (m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps) + weight_decay * p)


def wgrad_gemm_accum_fp32(x, d_output, d_weight):
    dense(x, d_output, d_weight)
    assert d_weight.dtype == torch.float32
    d_weight += d_output.float().T @ x.float()


def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6, memory_efficient=False):
    assert input.dtype == weight.dtype == bias.dtype
    return torch.layer_norm(input, normalized_shape, weight, bias, eps)


def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6, memory_efficient=False):
    assert input.dtype == weight.dtype
    return torch.rms_norm(input, normalized_shape, weight, eps)


MODULES = {
    "--use-transformer-engine": {
        "transformer_engine.pytorch.cpp_extensions": {
            "general_gemm": general_gemm,
            "layernorm_fwd": norm_forward,
            "layernorm_bwd": norm_backward,
            "rmsnorm_fwd": rmsnorm_fwd,
            "rmsnorm_bwd": rmsnorm_bwd,
            "multi_tensor_adam_capturable": adam,
        },
    },
    "--use-apex": {
        "apex.normalization.fused_layer_norm": {
            "fused_layer_norm_affine": fused_layer_norm_affine,
            "fused_rms_norm_affine": fused_rms_norm_affine,
        },
        "fused_weight_gradient_mlp_cuda": {"wgrad_gemm_accum_fp32": wgrad_gemm_accum_fp32},
        "amp_C": {"multi_tensor_adam_capturable": adam},
    },
}


def install(monkeypatch, flag, **replacements):
    """Makes the library importable. Returns the count of calls to each function."""
    calls = Counter()

    def counted(name, function):
        return lambda *args, **kwargs: calls.update([name]) or function(*args, **kwargs)

    for module, functions in MODULES[flag].items():
        members = {name: counted(name, replacements.get(name, function)) for name, function in functions.items()}
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**members))
    types = {dtype: f"TE {dtype}" for dtype in (torch.float32, torch.float16, torch.bfloat16)}
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.constants", SimpleNamespace(TE_DType=types))
    return calls
