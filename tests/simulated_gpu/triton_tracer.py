"""Runs a Triton kernel's source, some hundred times faster than Triton's interpreter does.

That interpreter takes each program of the grid through Triton's front end, which checks and promotes types at every
operation. Here the front end runs once for each set of constants and each path through the kernel, and leaves a list
of array operations. A launch runs that list for all its programs at once. Where they disagree at a branch, they part.
"""

import sys
import threading
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tests.simulated_gpu.triton_arrays import ArrayBuilder, array_type

MOST_PROGRAMS = 256  # that run at once
# These depend on more than their arguments, so they are never computed while tracing.
IMPURE = ("create_get_", "create_load", "create_masked_", "create_store", "create_atomic_", "create_print")
UFUNCS = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
}


@dataclass(frozen=True)
class Slot:
    """A value that only a launch knows. Slots are numbered by the kernel's arguments, and then by its steps."""

    index: int

    def set_attr(self, name, value):
        """Hints to the compiler change no value."""


@dataclass
class Segment:
    """Steps with no branch among them, and then the slot whose value chooses the next segment, or None at the end."""

    steps: list
    branch: Slot | None
    following: dict = field(default_factory=dict)


class NewBranch(BaseException):
    """Ends a trace at the first branch for which it has no decision."""


class Tracer:
    """Takes the place of the interpreter's builder. It computes what is constant, and notes the rest as steps."""

    def __init__(self):
        self.arrays = ArrayBuilder()
        self.steps, self.slots, self.decisions = [], 0, []

    def __getattr__(self, name):
        if name.startswith("create_"):
            return partial(self.note, name)
        return getattr(self.arrays, name)

    def note(self, name, *args):
        if not name.startswith(IMPURE) and not any(isinstance(arg, Slot) for arg in args):
            return getattr(self.arrays, name)(*args)
        self.steps.append((getattr(self.arrays, name), args))
        return self.new_slot()

    def new_slot(self):
        self.slots += 1
        return Slot(self.slots - 1)

    def create_split(self, value):
        return tuple(self.note("create_half", value, half) for half in (0, 1))

    def value_of(self, tensor):
        """Returns the number that Python's `if`, `while` or `range` asks for."""
        if tensor.numel.value != 1:
            raise TypeError("a kernel can branch only on a scalar")
        if not isinstance(tensor.handle, Slot):
            return tensor.handle.data.item()
        if not self.decisions:
            raise NewBranch(tensor.handle)
        self.steps = []  # earlier segments have them
        return self.decisions.pop(0)

    def trace(self, kernel, arguments, decisions):
        """Returns the segment that follows these decisions."""
        self.steps, self.slots, self.decisions = [], 0, list(decisions)
        symbols = {
            name: tl.tensor(self.new_slot(), value.dtype) if isinstance(value, TensorHandle) else value
            for name, value in arguments.items()
        }
        try:
            kernel.rewrite()(**symbols)
        except NewBranch as branch:
            return Segment(self.steps, branch.args[0])
        return Segment(self.steps, None)


tracer, first_segments, one_at_a_time = Tracer(), {}, threading.Lock()


def run_grid(kernel, grid, arguments):
    key = kernel, *(each.dtype.name if isinstance(each, TensorHandle) else repr(each) for each in arguments.values())
    programs = np.indices(grid, np.int32).reshape(3, -1)
    with one_at_a_time, np.errstate(all="ignore"):
        if key not in first_segments:
            first_segments[key] = tracer.trace(kernel, arguments, ())
        tracer.arrays.grid_dim = grid
        for start in range(0, programs.shape[1], MOST_PROGRAMS):
            run_programs(kernel, arguments, first_segments[key], programs[:, start : start + MOST_PROGRAMS])


def run_programs(kernel, arguments, first, all_programs):
    groups = [(first, (), all_programs, [each for each in arguments.values() if isinstance(each, TensorHandle)])]
    while groups:
        segment, decisions, programs, slots = groups.pop()
        tracer.arrays.programs = programs
        for operation, args in segment.steps:
            slots.append(operation(*[slots[arg.index] if type(arg) is Slot else arg for arg in args]))
        if segment.branch is None:
            continue
        choices = slots[segment.branch.index].data.reshape(-1)
        values = set(choices.tolist())
        for value in values:
            path = (*decisions, value)
            if value not in segment.following:
                segment.following[value] = tracer.trace(kernel, arguments, path)
            if len(values) == 1:
                groups.append((segment.following[value], path, programs, slots))
            else:
                chosen = choices == value
                own_slots = [of_programs(slot, chosen) for slot in slots]
                groups.append((segment.following[value], path, programs[:, chosen], own_slots))


def of_programs(handle, chosen):
    if handle is None or len(handle.data) == 1:
        return handle
    return TensorHandle(handle.data[chosen], handle.dtype)


def reduce(input, axis, combine_fn, keep_dims=False, **_):
    name, axis = combine_fn.__name__, tl.core._unwrap_if_constexpr(axis)
    values = input[0] if isinstance(input, tuple) else input
    shape = [size.value for size in values.shape]
    axes = range(len(shape)) if axis is None else [axis % len(shape)]
    kept = [1 if dim in axes else size for dim, size in enumerate(shape) if keep_dims or dim not in axes]

    def result(handle, dtype):
        return tl.tensor(tracer.create_reshape(handle, kept, False), tl.block_type(dtype, kept) if kept else dtype)

    if name in UFUNCS:
        return result(tracer.create_reduce(values.handle, UFUNCS[name], axes), values.dtype)
    if name.startswith(("_argmax_", "_argmin_")):
        ufunc, find = (np.fmax, np.argmax) if name.startswith("_argmax_") else (np.fmin, np.argmin)
        best = result(tracer.create_reduce(values.handle, ufunc, axes), values.dtype)
        return best, result(tracer.create_find(values.handle, find, axes[0]), tl.int32)
    raise NotImplementedError(f"a reduction with {name} is not simulated")


def scan(input, axis, combine_fn, reverse=False, **_):
    if combine_fn.__name__ not in UFUNCS:
        raise NotImplementedError(f"a scan with {combine_fn.__name__} is not simulated")
    axis = tl.core._unwrap_if_constexpr(axis) % len(input.shape)
    return tl.tensor(tracer.create_scan(input.handle, UFUNCS[combine_fn.__name__], axis, bool(reverse)), input.type)


def truth(tensor):
    """A kernel's own `if` asks for the value. Triton's front end only asks whether an argument was given."""
    in_front_end = sys._getframe(1).f_globals["__name__"] in ("triton.language.semantic", "triton.language.core")
    return in_front_end or bool(tracer.value_of(tensor))


def install():
    """Patches Triton's language once and for all. The interpreter does that again at every call of a function."""
    interpreter.interpreter_builder = interpreter.interpreter_semantic.builder = tracer
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter.InterpretedFunction.__call__ = lambda function, *args, **options: function.rewrite()(*args, **options)
    TensorHandle.__post_init__ = lambda handle: None  # it checks the interpreter's own work, at every operation
    interpreter._get_np_dtype = array_type
    tl.reduce = tl.core.reduce = reduce
    tl.associative_scan = tl.core.associative_scan = scan
    tl.tensor.__bool__ = truth
    tl.tensor.__index__ = lambda tensor: int(tracer.value_of(tensor))
    tl.tensor.T = property(tl.trans)
