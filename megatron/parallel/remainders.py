"""An fp32 master weight, kept as its bf16 weight and a 16-bit *remainder*: the difference of their bit patterns.

The weight is the master rounded to nearest even, as in any other run. An even weight is the rounding of 65,537
masters, since both ties go to it, and that is one more than 16 bits tell apart. So the tie that is further from zero is
kept as the next fp32 number towards zero, which has the same weight. That changes the last bit of one master
in 131,072.
"""

import torch
from torch import Tensor

REMAINDER = torch.int16


def join(weights: Tensor, remainders: Tensor) -> Tensor:
    """Returns the master weights as a new tensor."""
    return weights.float().view(torch.int32).add_(remainders).view(torch.float32)


def split(masters: Tensor, weights: Tensor, remainders: Tensor) -> None:
    """Writes `masters` into `weights` and `remainders`. All temporaries are on the device of `masters`."""
    masters = masters.float()
    rounded, limits = masters.bfloat16(), torch.iinfo(REMAINDER)
    weights.copy_(rounded)
    differences = masters.view(torch.int32) - rounded.float().view(torch.int32)
    remainders.copy_(differences.clamp_(limits.min, limits.max))
