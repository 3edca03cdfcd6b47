"""What computes each CUDA operator on the CPU. Most do it themselves. `KERNELS` has those that differ on the CPU."""

from functools import cache, partial

import torch

from tests.simulated_gpu import attention, philox

aten = torch.ops.aten


def kernel_for(func, draw):
    """Returns a function of the operator's arguments. `draw` is what the operator took from a generator, if any."""
    kernel = _listed(func)
    if draw is None:
        return kernel or func
    if kernel is not None:
        return lambda *args, **options: kernel(*args, **options, state=draw.read())
    return lambda *args, **options: func.overloadpacket(*args, **options, generator=philox.generator_for(draw.read()))


@cache
def _listed(func):
    return KERNELS.get(func.overloadpacket.__name__)


def dropout(x, rate, train, state=(0, 0)):
    if train is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand(x.shape, generator=philox.generator_for(state)) >= rate
    return x * kept / (1 - rate if rate < 1 else 1), kept


def matmul(func, *args, out=None, out_dtype=None, **options):
    """cuBLAS accumulates in fp32, and may return that."""
    return func(*(wide(x) for x in args if isinstance(x, torch.Tensor)), **options)


def scaled_mm(a, b, scale_a, scale_b, bias=None, *rest, **options):
    return (a.float() @ b.float()) * scale_a * scale_b + (0 if bias is None else bias)


def rms_norm(x, shape, weight, epsilon):
    scale = (wide(x).square().mean(-1, keepdim=True) + (epsilon or torch.finfo(torch.float32).eps)).rsqrt()
    return x * scale * (1 if weight is None else weight), scale


def rms_norm_backward(grad, x, shape, scale, weight, wanted):
    normed, inner = x * scale, wide(grad) * (1 if weight is None else weight)
    grad_x = (inner - normed * (inner * normed).mean(-1, keepdim=True)) * scale
    return grad_x, (grad * normed).reshape(-1, x.shape[-1]).sum(0)


def widened(func, *args):
    """The CUDA kernel keeps its statistics in fp32."""
    return func(*(wide(x) if isinstance(x, torch.Tensor) else x for x in args))


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


KERNELS = {
    "_flash_attention_forward": attention.flash_forward,
    "_flash_attention_backward": attention.flash_backward,
    "_scaled_dot_product_flash_attention": attention.sdpa_flash_forward,
    "_scaled_dot_product_flash_attention_backward": attention.sdpa_flash_backward,
    "_scaled_dot_product_efficient_attention": attention.efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
    "native_dropout": dropout,
    "_scaled_mm": scaled_mm,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "native_layer_norm": partial(widened, aten.native_layer_norm),
    "native_layer_norm_backward": partial(widened, aten.native_layer_norm_backward),
    "_embedding_bag_forward_only": lambda *args: aten._embedding_bag_forward_only(*args)[0],
    "_softmax": lambda x, dim, half_to_float: wide(x).softmax(dim),
    "_log_softmax": lambda x, dim, half_to_float: wide(x).log_softmax(dim),
    **{name: partial(matmul, getattr(torch, name)) for name in ("mm", "addmm", "bmm", "baddbmm")},
}
