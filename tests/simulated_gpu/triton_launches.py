"""Puts Triton's launches on the simulated device's streams, with arguments typed as Triton's compiler types them."""

import inspect
from functools import cache, partial

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from tests.simulated_gpu import device, triton_tracer


def install():
    triton_tracer.install()
    interpreter.InterpretedFunction.run = run


def run(kernel, *args, grid, warmup, **options):
    if warmup:
        return
    parameters = parameters_of(kernel)
    given = dict(zip(parameters, args)) | options
    values = {name: given.get(name, parameter.default) for name, parameter in parameters.items()}
    if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
        raise TypeError(f"{kernel.__name__} was launched without {missing[0]}")
    grid = (*(grid(values) if callable(grid) else grid), 1, 1)[:3]
    if not all(grid):
        return
    arguments = {name: as_argument(value, parameters[name].annotation) for name, value in values.items()}
    compute = partial(triton_tracer.run_grid, kernel, grid, arguments)
    places = {value.device.type for value in values.values() if isinstance(value, torch.Tensor)}
    if "cuda" not in places:
        compute()
        return
    if places != {"cuda"}:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    device.check(device.library.sim_launch(device.current_stream(), *grid))
    device.enqueue(kernel.__name__, compute)


@cache
def parameters_of(kernel):
    return dict(inspect.signature(kernel.fn, eval_str=True).parameters)


def as_argument(value, annotation):
    """Returns a constant as it is, and anything else as the interpreter's handle of an address or a number."""
    if value is None or annotation is tl.constexpr or isinstance(value, tl.constexpr):
        return value
    if isinstance(value, torch.Tensor):
        return interpreter.TensorHandle(np.array([value.data_ptr()], np.uint64), type_named(mangle_type(value)))
    if not isinstance(value, int | float):
        raise NotImplementedError(f"a kernel's argument of type {type(value).__name__} is not simulated")
    dtype = annotation if isinstance(annotation, tl.dtype) else type_named(mangle_type(value))
    return interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype)


@cache
def type_named(name):
    return tl.str_to_ty(name, None)
