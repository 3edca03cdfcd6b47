"""Gives the scans fla-core's kernels, once they have agreed with PyTorch's form on every rank, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from domino.slices import cut
from megatron.config import Config
from megatron.errors import summary
from megatron.model import kernel_check
from megatron.model.sublayer import module_of
from megatron.spec.model import spec_of
from megatron.spec.recurrent import ScanSpec, library_obstacle

if TYPE_CHECKING:
    from megatron.model.kernels import Kernels


def with_scans(
    kernels: Kernels, config: Config, device: torch.device, agree: Callable[[str | None], str | None], rank: int
) -> tuple[Kernels, list[str]]:
    """Returns the kernels, and start-up's lines. Every rank must call it."""
    if device.type != "cuda" or not any(isinstance(each, ScanSpec) for each in spec_of(config).sublayers):
        return kernels, []
    if why := agree(library_obstacle(config) or library_failure(kernels, config, device, rank)):
        return kernels, [f"warning: recurrent layers scan in PyTorch, which is slower and needs more memory: {why}."]
    return _with_library(kernels), ["Recurrent layers: fla-core's scans agree with PyTorch's."]


def library_failure(kernels: Kernels, config: Config, device: torch.device, rank: int = 0) -> str | None:
    """Says why this rank cannot use the library. Some versions of Triton give it wrong gradients."""
    dtype = torch.bfloat16 if config.compute.bf16 else torch.float16
    try:
        sizes = kernel_check.Sizes(config, rank, brief=device.type != "cuda")
        return kernel_check.mismatch(_with_library(kernels), kernels, sizes, device, dtype, _scans, coarse=True)
    except Exception as error:  # a missing package, a compiler's fault and a refused Triton each raise something else
        return f"fla-core failed ({summary(error)})"
    finally:
        torch.cuda.empty_cache()


def as_in_training(inputs: kernel_check.Inputs, *tensors: Tensor) -> Iterator[list[Tensor | None]]:
    """Yields a scan's arguments for each kind of call that the job makes. `tensors` end with the state.

    fla-core times its kernels at the first call with each number of rows, with and without a state. That waits for the
    whole device, which must not happen in a step, where a transfer may be waiting for this rank's pass.
    """
    config, since = inputs.sizes.config, inputs.since(tensors[0].shape[1])
    whole = config.run.micro_batch_size
    for count in sorted({whole, *map(len, cut(whole, config.parallel.input_split_count))} - {0}):
        rows = torch.arange(count, device=tensors[0].device) % kernel_check.ROWS
        *others, state, places = (None if each is None else each[rows] for each in (*tensors, since))
        yield [*others, None, places]
        yield [*others, state, places]


def _with_library(kernels: Kernels) -> Kernels:
    from megatron.fused.scan_library import decay_scan, delta_rule

    return replace(kernels, recurrent=kernels.recurrent._replace(delta_rule=delta_rule, decay_scan=decay_scan))


def _scans(inputs: kernel_check.Inputs, kernels: Kernels) -> kernel_check.Results:
    for spec in inputs.sizes.spec.sublayers:
        if isinstance(spec, ScanSpec):
            module: Any = module_of(spec)
            yield from module.try_library(spec, kernels, inputs)
