"""Python's side of the simulated device: closures on its streams, the order in which it runs them, and its counts."""

import _thread
import ctypes
import itertools
import os
import sys
import traceback
from collections import Counter
from contextlib import contextmanager

import torch

ORDERS = ("random", "links-first", "links-last", "side-first", "side-last")
LAUNCHES = ("kernels", "copies", "collectives", "replays")
OTHER_COUNTS = (
    "host_waits",
    "captures",
    "live_graphs",
    "communicators",
    "loaded_kernels",
    "work_beside_a_capture",
    "captured_pageable_copies",
)

library = ctypes.PyDLL("libcuda.so.1")
library.sim_enqueue_closure.argtypes = ctypes.c_void_p, ctypes.c_long
library.sim_launch.argtypes = ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_uint
library.sim_released_closure.restype = library.sim_count.restype = ctypes.c_long
library.sim_set_order.restype = library.sim_take_draw.restype = ctypes.c_bool
_closures, _numbers = {}, itertools.count()


def set_order(order, seed=0):
    """Chooses which of the streams that could run go first. The seed decides among equals."""
    if not library.sim_set_order(order.encode(), seed):
        raise ValueError(f"There is no order of streams named {order!r}. Choose from {', '.join(ORDERS)}.")


def counts():
    """Returns what this process has asked of the device so far. `launches` is the sum of the kinds in `LAUNCHES`."""
    found = Counter({name: library.sim_count(name.encode()) for name in LAUNCHES + OTHER_COUNTS})
    found["launches"] = sum(found[name] for name in LAUNCHES)
    return found


@contextmanager
def counting():
    """Yields a Counter, which afterwards holds the block's counts, and the allocator's `peak_bytes` during it."""
    torch.cuda.reset_peak_memory_stats()
    before, during = counts(), Counter()
    try:
        yield during
    finally:
        during.update(counts())
        during.subtract(before)
        during["peak_bytes"] = torch.cuda.max_memory_allocated()


def current_stream():
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def enqueue(name, closure):
    """Puts the closure on the current stream. It runs as late as the stream allows, or at each replay of a graph."""
    number = next(_numbers)
    _closures[number] = name, closure
    check(library.sim_enqueue_closure(current_stream(), number))


def check(error):
    if error:
        library.cudaGetLastError()
        raise RuntimeError(f"CUDA error {error}: the launch is invalid, or an earlier error has spoiled its capture")


def start_executor():
    # A thread of the `threading` module would get the dispatch mode, and would keep the process from ending.
    _thread.start_new_thread(_execute, ())


def _execute():
    next_closure = ctypes.CDLL("libcuda.so.1").sim_next_closure  # unlike `library`, this releases Python's lock
    next_closure.restype = ctypes.c_long
    torch.set_grad_enabled(False)
    while True:
        name, closure = _closures[next_closure()]
        try:
            closure()
        except BaseException:  # as on a GPU, the process cannot go on after a kernel's fault
            print(f"simulated GPU: {name} failed\n{traceback.format_exc()}", file=sys.__stderr__, flush=True)
            os._exit(134)
        while (number := library.sim_released_closure()) >= 0:
            del _closures[number]
