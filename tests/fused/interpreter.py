"""Triton's interpreter, with a GPU's rounding."""

import inspect
from functools import cache

import numpy as np
import pytest
import torch

interpreter = pytest.importorskip("triton.runtime.interpreter", reason="Triton exists only for Linux")

TYPES = {
    "fp32": (torch.float32, np.int32),
    "fp16": (torch.float16, np.int16),
    "bf16": (torch.bfloat16, np.int16),
    "fp8e4nv": (torch.float8_e4m3fn, np.int8),
    "fp8e5": (torch.float8_e5m2, np.int8),
}


def convert(values, source, target, rounding):
    """The interpreter's own conversion truncates to bf16, and loses the carry when it rounds to FP8."""
    (source, source_bits), (target, target_bits) = TYPES[source.name], TYPES[target.name]
    tensor = torch.from_numpy(np.ascontiguousarray(values).view(source_bits).copy()).view(source).to(target)
    bits = tensor.view(getattr(torch, target_bits.__name__)).numpy()
    return bits.view(f"u{bits.itemsize}").reshape(values.shape)


@cache
def builtins_of(package):
    return [name for name, member in inspect.getmembers(package) if interpreter.tl.core.is_builtin(member)]


def patch_builtins(package, builder, scope):
    """The interpreter's own searches the whole language at each call of a function, which is a third of its time."""
    for name in builtins_of(package):
        if interpreter.tl.core.is_builtin(member := getattr(package, name)):
            interpreter._patch_attr(package, name, member, builder, scope)


def round_as_a_gpu_does():
    interpreter._convert_float, interpreter._patch_builtin = convert, patch_builtins
