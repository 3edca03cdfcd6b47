"""The operations of Triton's interpreter, for many programs at once and with a GPU's rounding.

Every array has one dim more than its block, in front. That has an entry for each program, or just one if all programs
have the same value. So the interpreter's elementwise operations work as they are.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

FLOATS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
_scalar_array_type = cache(interpreter._get_np_dtype)


def array_type(dtype):
    """This is the interpreter's `_get_np_dtype`, which builds its table anew at each call."""
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _scalar_array_type(dtype.scalar)


@cache
def all_memory(dtype):
    """Returns the whole address space as an array. It leaves out the first entry, since NumPy refuses address 0."""
    layout = {"data": (dtype.itemsize, False), "shape": (2**48 // dtype.itemsize,), "typestr": dtype.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def entries_at(addresses, dtype):
    if np.bitwise_or.reduce(addresses) % dtype.itemsize:
        raise ValueError("misaligned address")
    return addresses.view(np.int64) // dtype.itemsize - 1


def convert(handle, dtype):
    """Rounds to the nearest, and saturates in FP8. The interpreter truncates to bf16, and loses FP8's carry."""
    source, target = FLOATS[handle.dtype.scalar.name], FLOATS[dtype.name]
    values = torch.from_numpy(np.array(handle.data, order="C").view(f"i{source.itemsize}")).view(source)
    if target.itemsize == 1:
        values = values.float().clamp(-torch.finfo(target).max, torch.finfo(target).max)
    bits = values.to(target).view(getattr(torch, f"int{8 * target.itemsize}")).numpy()
    return TensorHandle(bits.view(array_type(dtype)), dtype)


def spread(handles, programs=1):
    """Returns the handles with as many entries as the longest of them has, and at least `programs`."""
    programs = max(programs, *(len(each.data) for each in handles))
    return [
        each if len(each.data) == programs else TensorHandle(each.data.repeat(programs, 0), each.dtype)
        for each in handles
    ]


class ArrayBuilder(interpreter.InterpreterBuilder):
    def __init__(self):
        super().__init__()
        self.options = interpreter.InterpreterOptions(sanitize_overflow=False)  # it has no effect without debugging
        self.programs = np.zeros((3, 1), np.int32)  # the running programs' places in the grid

    def create_get_program_id(self, axis):
        return TensorHandle(self.programs[axis], self.get_int32_ty())

    def create_addptr(self, pointers, offsets):
        width = array_type(pointers.get_element_ty()).itemsize
        return TensorHandle(
            pointers.data + np.multiply(offsets.data, width, dtype=np.int64).view(np.uint64), pointers.dtype
        )

    def create_masked_load(self, pointers, mask, other, *hints):
        """Without `other`, a GPU leaves the masked entries undefined. Here all their bits are set, which is NaN."""
        element = pointers.get_element_ty()
        dtype = array_type(element)
        pointers, mask = spread([pointers, mask], 1 if other is None else len(other.data))
        values = np.empty(pointers.data.shape, dtype)
        if other is None:
            values.view(np.uint8).fill(255)
        else:
            values[...] = other.data
        values[mask.data] = all_memory(dtype)[entries_at(pointers.data[mask.data], dtype)]
        return TensorHandle(values, element)

    def create_masked_store(self, pointers, value, mask, *hints):
        dtype = array_type(pointers.get_element_ty())
        pointers, value, mask = (each.data for each in spread([pointers, value, mask]))
        all_memory(dtype)[entries_at(pointers[mask], dtype)] = value[mask].view(dtype)

    def create_atomic_rmw(self, operation, pointers, value, mask, *ordering):
        return super().create_atomic_rmw(operation, *spread([pointers, value, mask], self.programs.shape[1]), *ordering)

    def create_atomic_cas(self, pointers, expected, value, *ordering):
        return super().create_atomic_cas(*spread([pointers, expected, value], self.programs.shape[1]), *ordering)

    def cast_impl(self, source, target):
        if "bf16" in (source.dtype.scalar.name, target.scalar.name):
            return convert(source, target.scalar)
        return super().cast_impl(source, target)

    def create_fp_to_fp(self, source, target, rounding):
        return convert(source, target.scalar)

    def create_maxnumf(self, a, b):
        return self.binary_op(a, b, np.fmax)

    def create_minnumf(self, a, b):
        return self.binary_op(a, b, np.fmin)

    def create_erf(self, x):
        return TensorHandle(torch.tensor(x.data).erf().numpy(), x.dtype)

    def create_make_range(self, block_type, start, stop):
        return TensorHandle(np.arange(start, stop, dtype=np.int32)[None], self.get_int32_ty())

    def create_splat(self, block_type, x):
        shape = [int(size) for size in block_type.shape]
        return self.create_broadcast(self.create_reshape(x, [1] * len(shape), False), shape)

    def create_unsplat(self, x):
        return self.create_reshape(x, [], False)

    def create_broadcast(self, x, shape):
        """This is `np.broadcast_to`, in a fifth of its time."""
        data = np.ascontiguousarray(x.data)
        strides = [0 if size == 1 else stride for size, stride in zip(data.shape, data.strides)]
        return TensorHandle(np.ndarray((len(data), *shape), data.dtype, data, 0, strides), x.dtype)

    def create_reshape(self, x, shape, may_reorder):
        return TensorHandle(x.data.reshape(len(x.data), *shape), x.dtype)

    def create_expand_dims(self, x, axis):
        return TensorHandle(x.data[(slice(None),) * (axis + 1) + (None,)], x.dtype)

    def create_trans(self, x, order):
        return TensorHandle(x.data.transpose(0, *(axis + 1 for axis in order)), x.dtype)

    def create_join(self, a, b):
        return super().create_join(*spread([a, b]))

    def create_cat(self, a, b):
        return TensorHandle(np.concatenate([each.data for each in spread([a, b])], axis=1), a.dtype)

    def create_gather(self, source, indices, axis):
        return super().create_gather(*spread([source, indices]), axis + 1)

    def create_histogram(self, *args):
        raise NotImplementedError("tl.histogram is not simulated")

    def create_half(self, x, half):
        return TensorHandle(x.data[..., half], x.dtype)

    def create_find(self, x, find, axis):
        return TensorHandle(find(x.data, axis + 1).astype(np.int32), self.get_int32_ty())

    def create_reduce(self, x, ufunc, axes):
        """The data is made contiguous, so that the order of a sum does not depend on how the block came about."""
        axes = tuple(axis + 1 for axis in axes)
        return TensorHandle(ufunc.reduce(np.ascontiguousarray(x.data), axes, x.data.dtype), x.dtype)

    def create_scan(self, x, ufunc, axis, reverse):
        flipped = (axis + 1,) if reverse else ()
        return TensorHandle(
            np.flip(ufunc.accumulate(np.flip(x.data, flipped), axis + 1, x.data.dtype), flipped), x.dtype
        )
