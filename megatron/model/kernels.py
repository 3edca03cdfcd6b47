"""The one place that picks kernels. The model's elementwise work is pure functions of tensors, listed here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domino.attention_choice import BACKENDS, choose
from domino.fp8 import Fp8Products, quantise
from domino.linear import PLAIN, Products
from megatron.config import Config
from megatron.errors import UserError
from megatron.model import vendors


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return torch.layer_norm(x, gain.shape, gain, bias, epsilon)


def rms_norm(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return torch.rms_norm(x, gain.shape, gain, epsilon)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gelu_erf(x: Tensor) -> Tensor:
    return F.gelu(x)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE on the leading entries of each head. `sin` carries the sign of each pair's first entry."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        turned, rest = x.split([width, x.shape[-1] - width], -1)
        return torch.cat([rotate(turned, cos, sin, interleaved), rest], -1)
    partners = x.unflatten(-1, (width // 2, 2)).flip(-1).flatten(-2) if interleaved else x.roll(width // 2, -1)
    return torch.addcmul(x * cos, partners, sin)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": swiglu,
    "squared_relu": squared_relu,
    "gelu_tanh": gelu_tanh,
    "gelu_erf": gelu_erf,
}

PYTORCH = vendors.Vendor(PLAIN, layer_norm, rms_norm, torch._fused_adamw_)


@dataclass(frozen=True)
class Kernels:
    products: Products  # of the layers' linears; the head's are always plain
    norm: vendors.Norm
    activation: Callable[[Tensor], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor, bool], Tensor]
    adamw: Callable[..., None]  # called like torch._fused_adamw_
    notices: tuple[str, ...]  # start-up lines

    def weights_changed(self) -> None:
        """Called after every update and load."""
        if isinstance(self.products, Fp8Products):
            self.products.forget()


def compute_dtype(config: Config) -> torch.dtype:
    compute = config.compute
    chosen = {torch.bfloat16: compute.bf16, torch.float16: compute.fp16, torch.float64: compute.fp64}
    return next((dtype for dtype, given in chosen.items() if given), torch.float32)


def choose_kernels(config: Config, device: torch.device) -> Kernels:
    compute, notices = config.compute, [_attention_notice(config, device)]
    # A step on `meta` only sizes a job. It has no values for a compiler or another library to work on.
    real = device.type != "meta"
    fuse = _compiler(device) if compute.compile and real else lambda function: function
    vendor = replace(PYTORCH, layer_norm=fuse(layer_norm), rms_norm=fuse(rms_norm))
    if real and (compute.use_transformer_engine or compute.use_apex):
        flag = "--use-transformer-engine" if compute.use_transformer_engine else "--use-apex"
        vendor = vendors.load(flag, PYTORCH, device, compute_dtype(config))
        notices.append(f"{flag}: the library's linears, norms and Adam agree with PyTorch's.")

    products = vendor.products
    if compute.fp8_format:
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
            name = torch.cuda.get_device_name(device)
            raise UserError(f"--fp8-format needs an Ada, Hopper or later GPU, not {name}; drop the flag.")
        products = Fp8Products(compute.fp8_format, _fp8_capacity(config), fuse(quantise))
        notices.append(
            f"--fp8-format {compute.fp8_format}: the layers' linears use PyTorch's FP8 product. Scales are current, "
            "not delayed, and each slice has its own, so results depend on the split."
        )

    norm = vendor.layer_norm if config.model.normalization == "LayerNorm" else vendor.rms_norm
    activation = fuse(_ACTIVATIONS[config.model.activation])
    return Kernels(products, norm, activation, fuse(rotate), vendor.adamw, tuple(notices))


def _compiler(device: torch.device) -> Callable[[Any], Any]:
    # A function is compiled again for each kind of call: queries or keys, each FP8 operand, with and without
    # gradients. Past the default limit of 8 it would run uncompiled.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # Otherwise each rank times its own choice of reduction order, and replicated norms differ in the last place.
    fuse = partial(torch.compile, options={"deterministic": True})
    try:
        fuse(squared_relu)(torch.ones(8, device=device))
    except torch._dynamo.exc.TorchDynamoException as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"--compile needs a C++ compiler, and Triton on GPUs ({cause}); install them or drop it."
        ) from error
    return fuse


def _fp8_capacity(config: Config) -> int | None:
    """Under ZeRO 3, only two layers' worth of FP8 weights are kept, since slices run close together."""
    if config.parallel.zero_stage < 3:
        return None
    experts = -(-(config.moe.num_experts or 0) // config.parallel.expert_model_parallel_size)
    return 2 * (4 + 2 * config.parallel.weight_split_count + 2 * experts)


def _attention_notice(config: Config, device: torch.device) -> str:
    model, backend, dtype = config.model, config.compute.attention_backend, compute_dtype(config)
    documents = config.data.reset_attention_mask or config.data.dataloader_inter_document_masking
    plain = not documents and (model.window is None or model.window >= model.seq_length - 1)
    name = choose(device, dtype, model.head_width, (model.seq_length,), plain, model.attention_dropout, backend)
    if backend == "auto" or name in BACKENDS[backend]:
        return f"Attention kernel: {name}."
    return (
        f"Attention kernel: {name}. --attention-backend {backend} cannot take this job's device, precision, "
        "head width, mask or dropout."
    )
