"""Adam's moments in bf16. The arithmetic stays in fp32, and only what is stored is rounded.

Rounding to nearest would stall: at a beta of 0.999 a moment decays by less than half of bf16's last place, so it would
never fall. So a *dither* is added before the low 16 bits are dropped. It runs evenly through their range from step to
step, which makes each moment right on average. It depends on the step alone, so replicas and layouts round alike.
"""

import torch
from torch import Tensor

from megatron.fused.reference import AdamKernel, AdamSettings
from megatron.spec.buckets import STAGED
from megatron.spec.muon import runs

GOLDEN = 40503  # 2**16 over the golden ratio: its multiples fill the range more evenly than any other number's


def dither(step: int) -> int:
    return step * GOLDEN % 2**16


def rounded(values: Tensor, step: int) -> Tensor:
    """Returns fp32 values that bf16 holds exactly. fp32 `values` are overwritten."""
    return values.float().view(torch.int32).add_(dither(step)).bitwise_and_(-(2**16)).view(torch.float32)


def widening(kernel: AdamKernel, tensors: list[list[Tensor]], settings: AdamSettings, skip: Tensor) -> None:
    """Runs a kernel that needs moments in the weights' type. bf16 ones are widened for it, a few at a time."""
    wide = tensors[0][0].dtype
    if all(column[0].dtype == wide for column in tensors):
        kernel(tensors, settings, skip)
        return
    rows = [row for whole in zip(*tensors) for row in zip(*(tensor.split(STAGED) for tensor in whole))]
    for run in runs([len(row[0]) for row in rows], STAGED):
        stored = list(zip(*rows[run]))
        widened = [[tensor.to(wide) for tensor in column] for column in stored]
        kernel(widened, settings, skip)
        for narrow_column, wide_column in zip(stored, widened):
            if narrow_column[0].dtype != wide:
                for target, values in zip(narrow_column, wide_column):
                    target.copy_(rounded(values, settings.step))
