"""Chooses the 8-bit codec's kernel, by the rules of the other fused kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from domino.compression.codec import Codec, Convert, convert
from megatron.config import Config
from megatron.errors import summary

LIMIT = 0.01  # of the result's norm: about a code's step, since a rounding may fall the other way


def choose_codec(config: Config, device: torch.device, agree: Callable[[str | None], str | None]) -> tuple[Codec, str]:
    """Returns the codec and a start-up line, which may be empty. Every rank must call it, since it calls `agree`."""
    asked = config.compute.fused_kernels
    if config.compute.fp64 or asked not in {"cuda": ("auto", "on"), "meta": ()}.get(device.type, ("on",)):
        return Codec(convert), ""
    if failure := agree(_failure(config, device)):
        return Codec(convert), f"warning: PyTorch's slower operators run in place of the 8-bit kernel: {failure}."
    from domino.fused import codec

    return Codec(codec.convert), "The 8-bit kernel agrees with PyTorch's operators."


def round_trips(kernel: Convert, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every way through the kernel: a sum of two terms that is rounded once, and one that is rounded twice."""
    codec, generator = Codec(kernel), torch.Generator().manual_seed(0)
    values = torch.randn(6, width, generator=generator)
    values[[0, 1, 3], ::5] = 0  # so a sum has two terms that are not rotated, or one, or none
    terms = codec.encode(values.to(device, dtype), 6, width).view(2, 3, -1)
    outs = torch.zeros(2, 3, width, dtype=dtype, device=device).unbind()
    sums = [codec.decode(codes, width, out) for codes, out in zip((terms, codec.add(terms, width)[None]), outs)]
    return torch.stack(sums).float()


def _failure(config: Config, device: torch.device) -> str | None:
    compute = config.compute
    dtype = torch.bfloat16 if compute.bf16 else torch.float16 if compute.fp16 else torch.float32
    try:
        from domino.fused import codec

        found, wanted = (
            round_trips(each, config.model.hidden_size, dtype, device) for each in (codec.convert, convert)
        )
    except Exception as error:  # a missing compiler, driver or feature each raises something else
        return f"it needs a GPU, Triton 3.6 or later and a C compiler ({summary(error)})"
    off = float((found - wanted).norm() / wanted.norm())
    return None if off <= LIMIT else f"it is off by {off:.2g}, where {LIMIT} is allowed"
