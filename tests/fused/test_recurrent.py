"""The recurrent sublayers' kernels against their definitions in float64, under Triton's interpreter."""

import pytest
import torch

from megatron.fused import convolution, gated_norm
from megatron.fused import recurrent_reference as reference
from tests.fused.test_kernels import BF16, F32, compare, random


@pytest.mark.parametrize(
    ("length", "channels", "taps", "history", "documents", "silu", "dtype"),
    [
        (35, 130, 4, True, True, True, F32),
        (31, 5, 3, False, False, False, BF16),
        (2, 7, 4, True, True, True, F32),
        (1, 7, 4, False, False, True, F32),
    ],
)
def test_convolution(length, channels, taps, history, documents, silu, dtype):
    x, weight = random(2, length, channels, dtype=dtype), random(channels, taps, dtype=dtype)
    earlier = random(2, taps - 1, channels, dtype=dtype, seed=1) if history else None
    bias = random(channels, dtype=dtype) if silu else None
    since = torch.stack([(torch.arange(length) + 2) % 7, torch.arange(length) % 33]) if documents else None
    kernel, definition = (lambda *x, of=of: of.convolve(*x, since, silu) for of in (convolution, reference))
    compare(kernel, definition, x, earlier, weight, bias, dtype=dtype)


@pytest.mark.parametrize(
    ("tokens", "groups", "width", "gate_first", "dtype"),
    [(19, 3, 130, False, F32), (5, 2, 24, True, F32), (3, 2, 16, False, BF16), (0, 1, 8, True, F32)],
)
def test_gated_norm(tokens, groups, width, gate_first, dtype):
    x, gate = (random(tokens, groups * width, dtype=dtype, seed=seed) for seed in (0, 1))
    gain = random(groups * width if gate_first else width, dtype=dtype)
    kernel, definition = (
        lambda *x, of=of: of.gated_norm(*x, width, 0.01, gate_first) for of in (gated_norm, reference)
    )
    compare(kernel, definition, x, gate, gain, dtype=dtype)
