"""Gives PyTorch's operators their values on the simulated device.

An operator first runs as PyTorch's CUDA build has it: its checks, its allocations, and launches that compute nothing.
Then a closure joins its stream, which computes the same on the CPU. The closure holds addresses and owns no memory, so
a missing wait or a freed buffer gives wrong numbers.
"""

import threading
from functools import cache, partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu import device, philox
from tests.simulated_gpu.cpu_kernels import kernel_for

aten = torch.ops.aten
CPU = torch.device("cpu")
WITHOUT_VALUES = """empty empty_like empty_strided new_empty new_empty_strided empty_permuted record_stream
    _local_scalar_dense _unsafe_view set_ resize_ is_pinned _pin_memory is_same_size"""

WRAPPERS = ("DTensor", "AsyncCollectiveTensor")
MADE_OF_OPERATORS = ("_c10d_functional", "_dtensor", "fsdp")  # their kernels call others, which must be seen


def install():
    """Enters the mode in this thread and in every later one. Autograd's threads inherit it by themselves."""
    begin = threading.Thread._bootstrap_inner

    def begin_in_mode(thread):
        torch._C._push_on_torch_dispatch_stack(Values())
        begin(thread)

    threading.Thread._bootstrap_inner = begin_in_mode
    torch._C._push_on_torch_dispatch_stack(Values())


class Values(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or else the first operator imports all of torch.compile

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **kwargs)  # DTensor works out shapes on tensors that only claim to be on a GPU
        if any(kind.__name__ in WRAPPERS for kind in types):
            return NotImplemented  # the subclass unwraps its tensors, and the operator comes here again
        if func.namespace in MADE_OF_OPERATORS and "cuda" in device_types((*args, *kwargs.values())):
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        if not computes_values(func):
            return func(*args, **kwargs)
        places = device_types((*args, *kwargs.values()))
        if "cuda" not in places or "meta" in places:
            return func(*args, **kwargs)
        if "cpu" in places and func is aten.copy_.default:
            return transfer(*args, **kwargs)
        if "cpu" in places and func is aten._to_copy.default:
            non_blocking = kwargs.pop("non_blocking", False)
            kwargs["pin_memory"] = non_blocking and args[0].is_cuda
            return transfer(torch.empty_like(args[0], **kwargs), args[0], non_blocking)
        if reads_on_host(func, args, kwargs):
            results = func(*map_leaves(to_host, args), **kwargs)
            return map_leaves(lambda x: x.cuda() if isinstance(x, torch.Tensor) else x, results)
        return launch(func, args, kwargs)


@cache
def computes_values(func):
    if func.namespace != "aten" or func.is_view or torch.Tag.inplace_view in func.tags:
        return False
    return func.overloadpacket.__name__ not in WITHOUT_VALUES.split()


def reads_on_host(func, args, kwargs):
    """Says whether the result, or its shape, reaches the host. Such an operator waits for its stream."""
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return depends_on_values(func)


@cache
def depends_on_values(func):
    return torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags


def launch(func, args, kwargs):
    device.library.sim_inside_operator(True)
    try:
        results = func(*args, **kwargs)
    finally:
        device.library.sim_inside_operator(False)
        draw = philox.take_draw()
    options = {name: map_leaves(by_address, value) for name, value in kwargs.items() if name != "generator"}
    outputs = [by_address(result) for result in leaves(results)]
    device.enqueue(func, partial(compute, kernel_for(func, draw), map_leaves(by_address, args), options, outputs))
    return results


def compute(kernel, args, options, outputs):
    for output, value in zip(outputs, leaves(kernel(*args, **options))):
        if isinstance(output, torch.Tensor) and value is not None and output.data_ptr() != value.data_ptr():
            output.copy_(value if value.shape == output.shape else value.view(output.shape))


def by_address(x):
    """Returns a CPU tensor on a device tensor's memory. A host tensor is copied, as a launch's arguments are."""
    if isinstance(x, torch.device):
        return CPU
    if not isinstance(x, torch.Tensor):
        return x
    if not x.is_cuda:
        return x.detach().clone()
    storage = x.untyped_storage()
    if not storage.nbytes():
        return torch.empty(x.shape, dtype=x.dtype)
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=x.dtype).set_(borrowed, x.storage_offset(), x.shape, x.stride())


def transfer(target, source, non_blocking=False):
    """Copies between host and device. PyTorch would convert or rearrange with kernels that this mode does not see."""
    alike = target.dtype == source.dtype and target.shape == source.shape
    if alike and target.is_contiguous() and source.is_contiguous():
        return target.copy_(source, non_blocking)
    staged = torch.empty(target.shape, dtype=target.dtype, device=source.device)
    if source.is_cuda:
        launch(aten.copy_.default, (staged, source), {})
        return transfer(target, staged, non_blocking) if target.is_contiguous() else target.copy_(staged.cpu())
    moved = staged.copy_(source).to(target.device, non_blocking=non_blocking)
    return launch(aten.copy_.default, (target, moved), {})


def to_host(x):
    if isinstance(x, torch.Tensor) and x.is_cuda:
        return transfer(torch.empty_like(x, device=CPU), x)
    return x


# An operator's arguments and results are at most lists of lists, and PyTorch's pytrees would cost more than it does.


def leaves(tree):
    if not isinstance(tree, list | tuple):
        return [tree]
    return [leaf for branch in tree for leaf in leaves(branch)]


def map_leaves(function, tree):
    if not isinstance(tree, list | tuple):
        return function(tree)
    mapped = [map_leaves(function, branch) for branch in tree]
    return mapped if isinstance(tree, list) else tuple(mapped)


def device_types(arguments):
    found = set()
    for x in arguments:
        if isinstance(x, torch.Tensor):
            found.add("cuda" if x.is_cuda else x.device.type)
        elif isinstance(x, torch.device):
            found.add(x.type)
        elif isinstance(x, list | tuple):
            found |= device_types(x)
    return found
