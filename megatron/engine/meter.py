"""Counts the bytes that tensors hold, on any device: on `meta` it sizes a job that no machine at hand could run.

    with MemoryMeter() as meter:
        engine = Engine(config, mesh)
        state = meter.live
        meter.reset_peak()
        engine.step(...)
    activations = meter.peak - state

The meter sees every operator's results, in backward too, and counts each new storage until it is freed, so views
count once. It does not see a kernel's scratch space, an allocator's rounding or a communication library's buffers.
It runs Python for every operator: never time a step under it.
"""

import threading
import weakref
from typing import Any, Self

import torch
from torch import UntypedStorage

from domino.private import LIFT_FRESH, TorchDispatchMode, storages


class MemoryMeter(TorchDispatchMode):
    """Counts the `live` and `peak` bytes of the storages made or resized while it is entered. It may be entered again.

    With `device`, storages on other kinds of device are left out.
    """

    def __init__(self, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self._device_type = None if device is None else torch.device(device).type
        self._sizes: dict[int, int] = {}  # by the id of a storage, whose Python object lives as long as its memory
        self._lock = threading.RLock()  # a back end's thread may drop the last reference to a tensor

    def reset_peak(self) -> None:
        self.peak = self.live

    def __enter__(self) -> Self:
        # A storage's resize, by which sharded weights come and go, bypasses the dispatcher.
        resize = self._resize = UntypedStorage.resize_

        def counted_resize(storage: UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            self._count(storage)
            return result

        UntypedStorage.resize_ = counted_resize  # type: ignore[method-assign, assignment]
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A view of a tensor from before the meter is not new memory.
        inputs = () if func is LIFT_FRESH else (args, kwargs)
        old = {id(storage) for storage in storages(inputs)}
        for storage in storages(result):
            if id(storage) in self._sizes or id(storage) not in old:
                self._count(storage)
        return result

    def _count(self, storage: UntypedStorage) -> None:
        if self._device_type not in (None, storage.device.type):
            return
        key, size = id(storage), storage.nbytes()
        with self._lock:
            if key not in self._sizes:
                weakref.finalize(storage, self._free, key).atexit = False
            growth = size - self._sizes.get(key, 0)
            self._sizes[key] = size
            self.live += growth
            self.peak = max(self.peak, self.live)

    def _free(self, key: int) -> None:
        with self._lock:
            self.live -= self._sizes.pop(key)
