"""Picks the attention kernel for a call.

A backend is a preference, not a demand: a launch script that asks for flash attention still runs in fp32 or on a
CPU, on the best kernel that can. The `meta` device counts as a Hopper GPU, so that a dry step takes a GPU's branches.
"""

from functools import cache
from typing import NamedTuple

import torch

from domino.attention.flash_kernels import Flash3

KERNELS = ("flash3", "cudnn", "flash2", "efficient", "cpu", "math")  # fastest first
BACKENDS = {
    "auto": (),
    "flash": ("flash3", "flash2"),
    "fused": ("cudnn",),
    "unfused": ("math",),
    "local": ("math",),
} | {name: (name,) for name in KERNELS}
LATENT_WIDTHS = 192, 128  # of DeepSeek's keys and values: the one unequal pair that cuDNN is given as it is


class Gpu(NamedTuple):
    capability: tuple[int, int]
    cudnn: bool  # a release that takes any length and wide heads: 9.15.1 or later
    flash: bool  # PyTorch was built with FlashAttention 2


@cache
def describe(device: torch.device) -> Gpu | None:
    if device.type == "meta":
        return Gpu((9, 0), cudnn=True, flash=True)
    if device.type != "cuda":
        return None
    cudnn = torch.version.hip is None and (torch.backends.cudnn.version() or 0) >= 91501
    return Gpu(torch.cuda.get_device_capability(device), cudnn, torch.backends.cuda.is_flash_attention_available())


def choose(
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    lengths: tuple[int, ...],
    plain: bool,
    dropout: float,
    backend: str = "auto",
    value_width: int | None = None,
) -> str:
    """Returns the kernel for heads of this width and key blocks of these lengths, of which the last is the diagonal.

    `plain` means that there is no window and there are no documents.
    """
    if backend not in BACKENDS:
        raise ValueError(f"unknown attention backend {backend!r}: choose from {', '.join(BACKENDS)}")
    gpu = describe(device)
    if gpu is None:
        return "cpu" if device.type == "cpu" and not dropout and "math" not in BACKENDS[backend] else "math"

    major, widths = gpu.capability[0], (width, value_width or width)
    width = max(widths)
    half = dtype in (torch.float16, torch.bfloat16) and major >= 8
    repeatable = torch.are_deterministic_algorithms_enabled()
    # FlashAttention 2's backward needs the shared memory of a data-centre GPU for heads wider than 192.
    widest = 256 if gpu.capability in ((8, 0), (9, 0)) or major == 10 else 192
    able = {
        "flash3": half and major == 9 and not dropout and width <= (128 if repeatable else 256) and Flash3.installed(),
        "cudnn": half and plain and not dropout and not repeatable and _cudnn_takes(gpu, widths, lengths),
        "flash2": half and gpu.flash and width <= widest,
        "efficient": half or dtype in (torch.float16, torch.float32),
        "cpu": False,
        "math": True,
    }
    for name in BACKENDS[backend]:
        if able[name]:
            return name
    # cuDNN is ahead only on Hopper and data-centre Blackwell. It also builds a graph for each new shape, which
    # would be most of the time at the ever-changing lengths of generation.
    if major not in (9, 10) or any(length % 64 for length in lengths) or not torch.backends.cuda.cudnn_sdp_enabled():
        able["cudnn"] = False
    return next(name for name in KERNELS if able[name])


def _cudnn_takes(gpu: Gpu, widths: tuple[int, int], lengths: tuple[int, ...]) -> bool:
    if not gpu.cudnn or min(lengths) == 1:
        return False
    # Without a causal mask, cuDNN's backward leaves the rest of a half-filled tile of keys unmasked. A query whose
    # log-sum-exp is below -88.7 then overflows there, and its gradient is NaN.
    if any(length % 128 == 64 for length in lengths[:-1]):
        return False
    if gpu.capability == (9, 0):
        return max(widths) <= 256
    return max(widths) <= 128 or (gpu.capability[0] == 10 and widths == LATENT_WIDTHS)
