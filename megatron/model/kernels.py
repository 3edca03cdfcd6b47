"""The one place that picks kernels: PyTorch's, our fused ones, compiled ones or a library's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from domino import private
from domino.attention.choice import BACKENDS, choose
from domino.attention.slices import Merge, merge
from domino.fp8 import AddProduct, Fp8Matmuls, Quantise, add_product, quantise
from domino.linear import PLAIN, Matmuls
from megatron.config import Config
from megatron.errors import UserError, summary
from megatron.fused import expert_reference, reference
from megatron.fused.expert_reference import ExpertKernels
from megatron.fused.moments import widening
from megatron.fused.recurrent_reference import RecurrentKernels
from megatron.fused.reference import Dropout, Heads, NormWeights
from megatron.model import kernel_check, vendors
from megatron.model.recurrent.library import with_scans
from megatron.spec.model import spec_of

PYTORCH = vendors.Vendor(PLAIN, reference.layer_norm, reference.rms_norm, reference.adam_kernel)

Agree = Callable[[str | None], str | None]  # takes this rank's failure, and returns any rank's


@dataclass(frozen=True)
class Kernels:
    """The functions that a model computes with. megatron/fused/reference.py defines each."""

    matmuls: Matmuls  # of the layers' linears; the head's are always plain
    norm: reference.Norm
    add: Callable[[Tensor | None, Tensor, Dropout | None], Tensor]
    add_norm: Callable[[Tensor, Tensor, Dropout | None, NormWeights], tuple[Tensor, Tensor]]
    activation: Callable[[str], Callable[..., Tensor]]  # by its name
    split_qkv: Callable[[Tensor, Heads, tuple[NormWeights, NormWeights] | None], tuple[Tensor, ...]]
    adamw: reference.AdamW
    quantise: Quantise
    add_fp8_product: AddProduct = add_product
    merge: Merge = merge
    summarise: Callable[[Tensor, Tensor, Tensor | None], Tensor] = reference.summarise
    experts: ExpertKernels = ExpertKernels()
    recurrent: RecurrentKernels = RecurrentKernels()
    experts_read_device: bool = True  # `experts` read their row counts on the host, so no CUDA graph can hold them
    weighted: Callable[[Callable[..., Tensor], Tensor, Tensor], Tensor] = expert_reference.weighted
    joins_spans: bool = False  # `adamw` launches once a span, so neighbouring weights should share one
    uses_triton: bool = False
    notices: tuple[str, ...] = ()  # start-up lines

    def choose(self, definition: Callable[..., Any], fused: str) -> Callable[..., Any]:
        """Returns a kernel that only one kind of sublayer has: its definition, or Triton's by its "module:name"."""
        return resolve_name(fused) if self.uses_triton else definition

    def reserve(self, matrices: Iterable[tuple[int, int]], device: torch.device, chunks: int) -> None:
        """Takes memory for any lasting copies of the layers' matrices. It is called once, before the first pass."""
        if isinstance(self.matmuls, Fp8Matmuls):
            self.matmuls.reserve(matrices, device, chunks)

    def pass_ended(self) -> None:
        """Drops any temporary copies of weights. It is called after every forward and every backward."""
        if isinstance(self.matmuls, Fp8Matmuls):
            self.matmuls.pass_ended()

    def weights_changed(self) -> None:
        """Called after every update and load."""
        if isinstance(self.matmuls, Fp8Matmuls):
            self.matmuls.forget()


def compute_dtype(config: Config) -> torch.dtype:
    compute = config.compute
    chosen = {torch.bfloat16: compute.bf16, torch.float16: compute.fp16, torch.float64: compute.fp64}
    return next((dtype for dtype, given in chosen.items() if given), torch.float32)


def choose_kernels(
    config: Config, device: torch.device, agree: Agree = lambda failure: failure, rank: int = 0
) -> Kernels:
    """Chooses the kernels. Every rank must call it, since it calls `agree`: ranks that repeat a weight stay identical
    only if they run the same kernels.
    """
    compute, notices = config.compute, [_attention_notice(config, device)]
    if compute.fp8_format and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device)
        raise UserError(f"--fp8-format needs an Ada, Hopper or later GPU, not {name}; drop the flag.")

    # A step on `meta` only sizes a job. It has no values for a compiler or another library to work on.
    real = device.type != "meta"
    compiled = _compiler(device) if compute.compile and real else lambda function: function
    vendor = replace(PYTORCH, layer_norm=compiled(PYTORCH.layer_norm), rms_norm=compiled(PYTORCH.rms_norm))
    if real and (compute.use_transformer_engine or compute.use_apex):
        flag = "--use-transformer-engine" if compute.use_transformer_engine else "--use-apex"
        vendor = vendors.load(flag, PYTORCH, device, compute_dtype(config))
        notices.append(f"{flag}: the library's linears, norms and Adam agree with PyTorch's.")
    kernels = references(config, vendor, compiled)

    if real and not compute.fp64 and compute.fused_kernels in (("auto", "on") if device.type == "cuda" else ("on",)):
        if failure := agree(fused_failure(config, device, rank)):
            notices.append(f"warning: PyTorch's slower kernels run in place of the fused ones: {failure}.")
        else:
            kernels, others = _overlay(config, kernels)
            notices.append(f"Fused kernels: Triton's agree with PyTorch's{others}.")
    kernels, lines = with_scans(kernels, config, device, agree, rank)
    notices += lines
    if compute.fp8_format:
        matmuls = Fp8Matmuls(compute.fp8_format, _fp8_capacity(config), kernels.quantise, kernels.add_fp8_product)
        kernels = replace(kernels, matmuls=matmuls)
        notices.append(
            f"--fp8-format {compute.fp8_format}: the layers' linears use PyTorch's FP8 matmul. Scales are current, "
            "not delayed, and each slice has its own, so results depend on the split."
        )
    return replace(kernels, notices=tuple(notices))


def references(
    config: Config, vendor: vendors.Vendor = PYTORCH, compiled: Callable[[Any], Any] = lambda function: function
) -> Kernels:
    norm = partial(reference.norm, vendor.layer_norm if config.model.normalization == "LayerNorm" else vendor.rms_norm)
    return Kernels(
        matmuls=vendor.matmuls,
        norm=norm,
        add=reference.add,
        add_norm=partial(reference.add_norm, norm),
        activation=lambda name: compiled(reference.ACTIVATIONS[name]),
        split_qkv=partial(reference.split_qkv, norm, compiled(reference.rotate)),
        adamw=partial(reference.adamw, partial(widening, vendor.adamw)),
        quantise=compiled(quantise),
    )


def fused(config: Config) -> Kernels:
    """Imports Triton."""
    from domino.fused import merge, quantise
    from megatron.fused import (
        activation,
        adam,
        convolution,
        gated_norm,
        grouped,
        loss,
        norm,
        qkv,
        router,
        sorting,
    )

    model, fp8 = config.model, bool(config.compute.fp8_format)
    # With neither RoPE nor a norm, the split is three views, which no kernel beats.
    changes_heads = model.rope_kind or (model.qk_layernorm and model.qk_layernorm_scope == "head")
    return Kernels(
        matmuls=PLAIN,
        norm=partial(norm.norm, fp8),
        add=norm.add,
        add_norm=partial(norm.add_norm, fp8),
        activation=lambda name: partial(activation.activation, name, fp8),
        split_qkv=partial(qkv.split_qkv, fp8) if changes_heads else references(config).split_qkv,
        adamw=adam.adamw,
        quantise=quantise.quantise,
        add_fp8_product=grouped.add_fp8_product,
        merge=merge.merge,
        summarise=loss.summarise,
        experts=ExpertKernels(
            router.route,
            sorting.sort,
            partial(sorting.gather, fp8),
            sorting.combine,
            grouped.multiply,
            grouped.add_products,
        ),
        recurrent=RecurrentKernels(convolution.convolve, gated_norm.gated_norm),
        experts_read_device=False,
        weighted=lambda activation, x, weights: activation(x, weights=weights),
        joins_spans=config.optimizer.optimizer == "adam",
        uses_triton=True,
    )


def fused_failure(config: Config, device: torch.device, rank: int = 0) -> str | None:
    """Returns the reason why this rank cannot use the fused kernels, or None."""
    try:
        from domino.fused.common import INTERPRETED

        if device.type != "cuda" and not INTERPRETED:
            return "Triton needs a GPU, or TRITON_INTERPRET=1"
        sizes = kernel_check.Sizes(config, rank, brief=INTERPRETED)
        return kernel_check.mismatch(fused(config), references(config), sizes, device, compute_dtype(config))
    except Exception as error:  # a missing compiler, driver or feature each raises something else
        return f"they need Triton 3.6 or later and a C compiler ({summary(error)})"
    finally:
        torch.cuda.empty_cache()  # a weight that was cut out of the check's blocks would pin the rest of them


def _overlay(config: Config, chosen: Kernels) -> tuple[Kernels, str]:
    """The fused kernels, except where a flag has asked for others, and the words for that."""
    compute, kept, words = config.compute, [], ""
    if compute.compile:
        kept += ["norm", "add_norm", "activation", "weighted", "split_qkv", "quantise"]
        words += "; --compile replaces those for norms, activations, RoPE and FP8"
    if compute.use_transformer_engine or compute.use_apex:
        kept += ["matmuls", "norm", "add_norm", "adamw", "joins_spans"]
        if config.model.qk_layernorm:
            kept.append("split_qkv")
        words += "; the library replaces those for norms and Adam"
    return replace(fused(config), **{name: getattr(chosen, name) for name in kept}), words


def _compiler(device: torch.device) -> Callable[[Any], Any]:
    # A function is compiled again for each kind of call: queries or keys, each FP8 operand, with and without
    # gradients. Past the default limit of 8 it would run uncompiled.
    private.allow_recompiles(64)
    # Otherwise each rank times its own choice of reduction order, and replicated norms differ in the last place.
    fuse = partial(torch.compile, options={"deterministic": True})
    try:
        fuse(reference.squared_relu)(torch.ones(8, device=device))
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"--compile needs a C++ compiler, and Triton on GPUs ({cause}); install them or drop it."
        ) from error
    return fuse


def _fp8_capacity(config: Config) -> int | None:
    """Returns how many FP8 weights are kept, or None for all.

    Under ZeRO 3 or --fp8-param-gather, only two layers' worth of FP8 weights are kept, since slices run close together.
    """
    if config.parallel.zero_stage < 3 and not config.compute.fp8_param_gather:
        return None
    layers = dict.fromkeys(spec_of(config).kinds)
    matrices = max(sum(stack[0].role == "matrix" for stack in layer.parameters() if stack) for layer in layers)
    return 2 * (matrices + 2 * config.parallel.weight_split_count)


def _attention_notice(config: Config, device: torch.device) -> str:
    model, backend, dtype = config.model, config.compute.attention_backend, compute_dtype(config)
    plain = not config.data.masks_documents and (model.window is None or model.window >= model.seq_length - 1)
    name = choose(
        device,
        dtype,
        model.head_width,
        (model.seq_length,),
        plain,
        model.attention_dropout,
        backend,
        value_width=model.value_width,
    )
    if backend == "auto" or name in BACKENDS[backend]:
        return f"Attention kernel: {name}."
    return (
        f"Attention kernel: {name}. --attention-backend {backend} cannot take this job's device, precision, "
        "head width, mask or dropout."
    )
