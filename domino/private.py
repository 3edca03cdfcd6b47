"""PyTorch's private names, outside the attention kernels. When a release moves one, it is mended here."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only

foreach_copy_, foreach_mul_, foreach_norm = torch._foreach_copy_, torch._foreach_mul_, torch._foreach_norm
fused_adamw_, fused_sgd_, scaled_mm = torch._fused_adamw_, torch._fused_sgd_, torch._scaled_mm
LIFT_FRESH = torch.ops.aten.lift_fresh.default  # how `torch.tensor` reaches a dispatch mode
abort_process_group, default_store = (
    dist.distributed_c10d._abort_process_group,
    dist.distributed_c10d._get_default_store,
)
_C: Any = torch._C  # CPU builds lack some of it


def entry(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply`, without PyTorch's Python prologues in either pass.

    They serve `torch.func` and other spellings of `backward`, and cost about as much as the calls themselves.
    """
    node: Any = function._backward_cls
    node.apply = function.backward
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def version(x: Tensor) -> int:
    """Counts its changes in place."""
    return x._version


def base(x: Tensor) -> Tensor:
    """What it is a view of, or itself."""
    return x if x._base is None else x._base


def leave_graph_pool(device: torch.device, pool: Any, error: RuntimeError) -> None:
    """Does for the allocator what PyTorch leaves undone when `capture_end` has raised `error`.

    Before 2.14, `CUDAGraph.reset` gives the pool back only if CUDA accepted the capture. Giving it back twice would
    abort the process, so this does nothing for a graph that failed later, while it was being instantiated.
    """
    capture_was_refused = "captur" in str(error).partition("\n")[0]  # CUDA's errors say "capture" or "capturing"
    if torch.__version__ >= "2.14.0.dev0" or not capture_was_refused:
        return
    with suppress(RuntimeError):  # 2.13 has already stopped routing allocations to the pool, and 2.11 has not
        _C._cuda_endAllocateToPool(device.index, pool)
    _C._cuda_releasePool(device.index, pool)


def with_timeout(options: Any, timeout: timedelta) -> Any:
    """Returns a group's `pg_options`, if any, with its timeout in them. `new_group` warns when the two differ."""
    if options is not None:
        options._timeout = timeout
    return options


def nccl_version() -> tuple[int, int, int]:
    """Returns the version of the NCCL that is loaded, which may be newer than the one PyTorch was built with."""
    return _C._distributed_c10d.ProcessGroupNCCL.get_runtime_nccl_version()


def register_generator(graph: Any, generator: torch.Generator) -> None:
    """Lets a capture draw from a generator. From 2.14 on, a capture finds its generators by itself."""
    if torch.__version__ < "2.14.0.dev0":
        graph.register_generator_state(generator)


def new_pool(device: torch.device) -> Any:
    """Returns a pool of the allocator, as a CUDA graph has one. It keeps its memory until `release_pool`."""
    pool = torch.cuda.graph_pool_handle()
    _C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    _C._cuda_endAllocateToPool(device.index, pool)
    return pool


@contextmanager
def allocating_in(pool: Any, device: torch.device) -> Iterator[None]:
    """This thread's tensors come from the pool, also inside a capture that has another one."""
    _C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device.index, pool)
        release_pool(pool, device)


def release_pool(pool: Any, device: torch.device) -> None:
    _C._cuda_releasePool(device.index, pool)


def storages(tree: Any) -> list[torch.UntypedStorage]:
    """Returns those of the tensors in nested tuples, lists and dicts."""
    # This runs for every operator under a dispatch mode, where PyTorch's own walk over trees costs more than most do.
    if isinstance(tree, tuple | list | dict):
        return [each for branch in (tree.values() if isinstance(tree, dict) else tree) for each in storages(branch)]
    return [tree.untyped_storage()] if isinstance(tree, Tensor) else []


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Replaces the tensors in nested tuples, lists and dicts, in the order of `storages`."""
    return tree_map_only(Tensor, function, tree)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Counts the tensors, in Python and in C++, that lie in this storage."""
    return _C._storage_Use_Count(storage._cdata) - 1  # `storage` itself is one user


def nccl_trace() -> bytes:
    return _C._distributed_c10d._dump_nccl_trace(includeStackTraces=False)


def allow_recompiles(count: int) -> None:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def swap_saved_tensors_hooks(stack: list[Any]) -> list[Any]:
    """Replaces this thread's `saved_tensors_hooks`, outermost first, and returns those that it had."""
    old: list[Any] = []
    while (hooks := _C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        old.insert(0, hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    for hooks in stack:
        _C._autograd._push_saved_tensors_default_hooks(*hooks)
    return old


def thread_modes() -> tuple[bool, int, int]:
    """Returns whether this thread is outside an autograd forward, and its counts of dispatch and function modes."""
    return _C._is_fwd_grad_enabled(), _C._len_torch_dispatch_stack(), _C._len_torch_function_stack()


def after_backward(callback: Callable[[], None]) -> None:
    """Has the backward pass that is running call `callback` when it ends, unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_global_forward_hooks() -> bool:
    """Says whether someone has registered a forward hook for all modules at once."""
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def hooks_of(module: Any) -> tuple[bool, bool]:
    """Says whether a module has forward hooks, and whether it has backward hooks."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward), bool(module._backward_hooks or module._backward_pre_hooks)


def has_gradient_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def local_tensor(dtensor: Any) -> Tensor:
    """Returns a DTensor's own part, without the autograd node of `to_local`."""
    return dtensor._local_tensor


def dtensor_like(dtensor: Any, local: Tensor) -> Tensor:
    """Makes `local` this rank's part of a DTensor that is laid out like `dtensor`.

    `from_local` would add an autograd node, and would move `local` to the mesh's device.
    """
    kind: Any = type(dtensor)
    return kind.__new__(kind, local, dtensor._spec, requires_grad=False)  # `__init__` only serves torch.export


def wrap_dtensor_unscale(wrap: Callable[[Any], Any]) -> None:
    """Replaces DTensor's handler for the operator behind `GradScaler.unscale_` with `wrap(handler)`."""
    from torch.distributed.tensor import DTensor

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    operator = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    handlers[operator] = wrap(handlers[operator])


def before_torch_save(check: Callable[[Any, Any, Any, int], None]) -> None:
    """Has `torch.save` call `check` with its first four arguments before it opens the file.

    Replacing `torch.save` itself would miss the programs that have imported it by name.
    """
    original = torch.serialization._check_save_filelike

    def checked(f: Any) -> None:
        original(f)
        given = sys._getframe(1).f_locals
        check(given["obj"], f, given["pickle_module"], given["pickle_protocol"])

    torch.serialization._check_save_filelike = checked


def fsdp_precision(module: Any) -> Any:
    """Returns the `MixedPrecisionPolicy` that `fully_shard` was given for this module."""
    return module._get_fsdp_state()._mp_policy


def changes_an_argument(operator: Any) -> bool:
    return operator._schema.is_mutable


def only_accumulates(leaf: Any) -> bool:
    """Says whether the running backward pass would do nothing with a leaf's gradient but add it to `.grad`.

    It would not under `autograd.grad` or `backward(inputs=...)`, or if the leaf has hooks.
    """
    return not (leaf._backward_hooks or leaf._post_accumulate_grad_hooks) and torch.autograd._is_checkpoint_valid()
