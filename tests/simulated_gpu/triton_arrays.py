"""The operations of Triton's interpreter, for many programs at once and with a GPU's rounding.

Every array has one dim more than its block, in front. That has an entry for each program, or just one if all programs
have the same value. So the interpreter's elementwise operations work as they are.
"""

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


def convert(handle, dtype):
    """Rounds to the nearest, and saturates in FP8. The interpreter truncates to bf16, and loses FP8's carry."""
    source, target = FLOATS[handle.dtype.scalar.name], FLOATS[dtype.name]
    values = torch.from_numpy(np.array(handle.data, order="C").view(f"i{source.itemsize}")).view(source)
    if target.itemsize == 1:
        values = values.float().clamp(-torch.finfo(target).max, torch.finfo(target).max)
    bits = values.to(target).view(getattr(torch, f"int{8 * target.itemsize}")).numpy()
    return TensorHandle(bits.view(interpreter._get_np_dtype(dtype)), dtype)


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

    def create_masked_load(self, pointers, mask, other, *hints):
        if other is None:  # a GPU leaves such entries undefined, so here all their bits are set, which is NaN
            dtype = interpreter._get_np_dtype(pointers.get_element_ty())
            bits = np.full(pointers.data.shape, -1, f"i{dtype.itemsize}")
            other = TensorHandle(bits.view(dtype), pointers.get_element_ty())
        return super().create_masked_load(*spread([pointers, mask, other]), *hints)

    def create_masked_store(self, pointers, value, mask, *hints):
        super().create_masked_store(*spread([pointers, value, mask]), *hints)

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
        return TensorHandle(np.broadcast_to(x.data, (len(x.data), *shape)), x.dtype)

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

    def create_half(self, x, array_axis, half, squeeze):
        data = np.split(x.data, 2, array_axis)[half]
        return TensorHandle(data.squeeze(array_axis) if squeeze else data, x.dtype)

    def create_reduce(self, x, ufunc, axes):
        """The data is made contiguous, so that the order of a sum does not depend on how the block came about."""
        axes = tuple(axis + 1 for axis in axes)
        return TensorHandle(ufunc.reduce(np.ascontiguousarray(x.data), axes, x.data.dtype), x.dtype)

    def create_scan(self, x, ufunc, axis, reverse):
        flipped = (axis + 1,) if reverse else ()
        return TensorHandle(
            np.flip(ufunc.accumulate(np.flip(x.data, flipped), axis + 1, x.data.dtype), flipped), x.dtype
        )
