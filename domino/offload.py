"""Moves what a forward pass stores for backward to the host's memory, and fetches it ahead of backward.

While a unit of the model runs, autograd's saved tensors pass through hooks, which group them by their storage. A
storage leaves as soon as nothing but autograd holds it. So views move once, keys stay until the last slice has read
them, weights and tables never move, and nothing can change a tensor while it travels.

    forward    unit u       its copies start
               unit u + 1   computes; at its end the stream waits for them, and their memory is free
    backward   unit u + 1   its first read of a saved tensor starts the fetches of unit u
               unit u       waits for each tensor when it reads it

These are fixed places in the pass, so a CUDA graph frees and reuses memory as an eager pass does. Each pass waits for
all the copies that it starts.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from domino import private
from domino.host import Copy, Host
from domino.scheduler import Step, in_turns

T = TypeVar("T")
ALIGNMENT = 256  # bytes, of each storage's place on the host
GROWTH = 1 / 32  # the least share by which a space grows, so that varying sizes add few blocks


class HostSpace:
    """The host memory of one open micro-batch. It only grows, so the addresses in a CUDA graph stay valid."""

    def __init__(self, host: Host, device: torch.device) -> None:
        self._host, self._device = host, device
        self._blocks: list[Tensor] = []
        self.size = 0

    def grow_to(self, size: int) -> None:
        if size <= self.size:
            return
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a graph offloads more activations than the eager pass before it")
        more = max(size - self.size, int(self.size * GROWTH))
        self._blocks.append(self._host.buffer(more + -more % ALIGNMENT, torch.uint8))
        self.size += len(self._blocks[-1])

    def pieces(self, start: int, size: int) -> list[Tensor]:
        """Returns these bytes, in one piece for each block that they touch."""
        self.grow_to(start + size)
        found, stop = [], start + size
        for block in self._blocks:
            if start < len(block) and stop > 0:
                found.append(block[max(start, 0) : stop])
            start, stop = start - len(block), stop - len(block)
        return found


@dataclass(eq=False)
class _Storage:
    """The memory under some saved tensors. Backward needs it first where forward saved it last."""

    saved: WeakSet[_Saved] = field(default_factory=WeakSet)
    unit: int = 0
    number: int = 0  # of its last save in the pass
    module: str | None = None  # if it is known better than by who saves it
    on_host: list[Tensor] = field(default_factory=list)
    arriving: Copy | None = None


class _Saved:
    """What autograd holds in place of a tensor."""

    def __init__(self, x: Tensor, unit: int) -> None:
        # An operator's own result would form a cycle with its node. ZeRO may give a parameter other memory.
        self.tensor: Tensor | None = x if isinstance(x, torch.nn.Parameter) else x.detach()
        self.unit, self.version = unit, private.version(x)
        self.storage: _Storage | None = None
        self._dtype = x.dtype
        self._geometry: tuple[Any, ...] = ()

    @property
    def changed(self) -> bool:
        return self.tensor is not None and private.version(self.tensor) != self.version

    def leave(self) -> None:
        assert self.tensor is not None
        self._geometry = self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()
        self.tensor = None

    def return_to(self, memory: Tensor) -> None:
        self.tensor = memory.view(self._dtype).as_strided(*self._geometry)
        self.version = private.version(self.tensor)


class Offload:
    """The stored activations of one micro-batch. Run its forward and then its backward, each inside `with`."""

    def __init__(
        self, host: Host, space: HostSpace, device: torch.device, moving: Mapping[int, Container[str]], least: float
    ) -> None:
        """`moving` names, by unit, the modules whose storages move if they have at least `least` elements."""
        self._host, self._space, self._device, self._moving, self._least = host, space, device, moving, least
        self.used = 0  # bytes of the space
        self._in_forward, self._saves = True, 0
        self._present: WeakKeyDictionary[UntypedStorage, _Storage] = WeakKeyDictionary()
        self._chosen: dict[_Storage, None] = {}  # those that will leave, in order
        self._away: dict[int, list[_Storage]] = {}  # by unit
        self._fetched: int | None = None  # the earliest unit whose fetches have started
        self._older: list[Copy] = []  # started before the current unit
        self._newer: list[Copy] = []

    def watching(self, step: Step[T], unit: int, module: Callable[[], str]) -> Step[T]:
        """Returns one slice's step through a unit, with the hooks set. `module` tells who is saving a tensor.

        The unit after one that moves is watched too, since its backward starts the fetches.
        """
        if self._in_forward and torch.is_grad_enabled() and (unit in self._moving or unit - 1 in self._moving):
            hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: self._pack(x, unit, module()), self._unpack)
            return in_turns(step, lambda: hooks)  # they belong to the thread
        return step

    def keep(self, x: Tensor, unit: int, module: str = "") -> Callable[[], Tensor]:
        """Stores a tensor outside autograd. The result returns it in backward."""
        return partial(self._unpack, self._pack(x, unit, module))

    def assign(self, x: Tensor, module: str) -> None:
        """Counts the memory under `x` as this module's, whichever module saves it."""
        if self._in_forward:
            self._present.setdefault(x.untyped_storage(), _Storage()).module = module

    def unit_ended(self) -> None:
        """Frees what left before this unit. Call it when the last slice has passed through a unit."""
        if self._in_forward:
            self._send()
            _wait(self._older)
            self._older, self._newer = self._newer, []

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        """Waits for every copy, also if the pass has failed: else one could write into memory that is in use again."""
        self._in_forward = False
        self._present.clear()
        self._chosen.clear()
        _wait(self._older)
        _wait(self._newer)

    def _pack(self, x: Tensor, unit: int, module: str) -> _Saved:
        self._send()
        saved = _Saved(x, unit)
        if self._can_move(x):
            storage = saved.storage = self._present.setdefault(x.untyped_storage(), _Storage())
            storage.saved.add(saved)
            self._saves += 1
            storage.unit, storage.number = unit, self._saves
            self._chosen.pop(storage, None)
            if (storage.module or module) in self._moving.get(unit, ()):
                self._chosen[storage] = None
        return saved

    def _can_move(self, x: Tensor) -> bool:
        plain = type(x) is Tensor and x.layout == torch.strided and not (x.is_conj() or x.is_neg())
        if not plain or x.device != self._device:
            return False
        elements, rest = divmod(x.untyped_storage().nbytes(), x.element_size())
        return elements >= max(self._least, 1) and not rest

    def _send(self) -> None:
        """Starts the copy of each chosen storage that only its saved tensors still hold."""
        for storage in list(self._chosen):
            saved = list(storage.saved)
            if not saved or any(each.changed for each in saved):
                del self._chosen[storage]
                continue
            x = saved[0].tensor
            assert x is not None
            if private.tensors_on(x.untyped_storage()) > len(saved):
                continue
            del self._chosen[storage]
            memory = x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0).view(torch.uint8)
            storage.on_host = self._space.pieces(self.used, len(memory))
            self.used += len(memory) + -len(memory) % ALIGNMENT
            self._newer.append(self._host.to_host(list(zip(storage.on_host, _cut_like(memory, storage.on_host)))))
            self._away.setdefault(storage.unit, []).append(storage)
            for each in saved:
                each.leave()

    def _unpack(self, saved: _Saved) -> Tensor:
        storage = saved.storage
        if not self._in_forward:
            self._fetch_ahead(saved.unit)
        elif storage is not None and storage.on_host:  # a user's block takes a gradient within its forward
            _wait(self._older)
            _wait(self._newer)
            self._fetch(storage)
        if storage is not None and storage.arriving is not None:
            storage.arriving.wait()
        if saved.changed:  # under hooks, autograd does not check this
            raise RuntimeError("A tensor that backward needs has been modified by an inplace operation.")
        assert saved.tensor is not None
        return saved.tensor

    def _fetch_ahead(self, unit: int) -> None:
        """Starts the fetches of this unit, if they are still due, and those of the next one that has any."""
        while self._away and (self._fetched is None or self._fetched >= unit):
            self._fetched = max(self._away)
            for storage in sorted(self._away.pop(self._fetched), key=lambda each: -each.number):
                self._fetch(storage)

    def _fetch(self, storage: _Storage) -> None:
        pieces, storage.on_host = storage.on_host, []
        if pieces and storage.saved:
            memory = torch.empty(sum(map(len, pieces)), dtype=torch.uint8, device=self._device)
            storage.arriving = self._host.to_device(list(zip(_cut_like(memory, pieces), pieces)))
            self._newer.append(storage.arriving)
            for each in storage.saved:
                each.return_to(memory)


def _cut_like(memory: Tensor, pieces: list[Tensor]) -> list[Tensor]:
    return list(memory.split_with_sizes([len(piece) for piece in pieces]))


def _wait(copies: list[Copy]) -> None:
    for copy in copies:
        copy.wait()
    copies.clear()
