"""Memory for CUDA graphs that leave tensors to later graphs, as a pipeline's forward does to its backward.

Graphs that share a pool overwrite each other's tensors unless they replay in the order of their capture, and a pool
for each open micro-batch would hold a pass's temporaries many times over. So only what *survives* a graph goes to its
owner's pool, and all else to the shared one. An eager rehearsal shows which operators' results survive.

An owner's pool holds nothing else, so every graph that fills it lays it out alike, and any later graph can read it.
Each capture checks both: that nothing survives in the shared pool, and that the addresses are those seen before.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from domino import private

SMALL, ROUNDING = 2**20, 512  # bytes. PyTorch's allocator keeps small tensors apart, in blocks of twice that size.


class Owner(NamedTuple):
    """The piece of work that is running."""

    pool: Hashable  # pieces that are never open at the same time may share one
    layout: Hashable  # equal for pieces that leave the same tensors in that pool


class Moved(RuntimeError):
    """A graph left its tensors elsewhere than an earlier one. A pool that has stopped growing cannot do that."""


Call = tuple[Any, int]  # an operator, and how often it had been called


class _Made(NamedTuple):
    call: Call
    result: int  # its place among the call's tensors
    share: float  # of the bytes that the call has made
    owner: Owner
    storage: weakref.ref[UntypedStorage]


class _Watch(private.TorchDispatchMode):
    """Notes every new storage. `perform(call, operator)` runs each operator."""

    def __init__(self, owner: Callable[[], Owner], perform: Callable[[Call, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._owner, self._perform, self._calls = owner, perform, Counter[Any]()
        self._made: list[_Made] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        call = func, self._calls[func]
        self._calls[func] += 1
        result = self._perform(call, partial(func, *args, **(kwargs or {})))
        old = {id(storage) for storage in private.storages((args, kwargs))}
        # The host's count too: in a capture, attention returns its seed on the device.
        new = {place: storage for place, storage in enumerate(private.storages(result)) if id(storage) not in old}
        total = sum(storage.nbytes() for storage in new.values()) or 1
        for place, storage in new.items():
            self._made.append(_Made(call, place, storage.nbytes() / total, self._owner(), weakref.ref(storage)))
        return result

    def survivors(self) -> list[_Made]:
        gc.collect()
        return [each for each in self._made if _size(each)]


def _size(made: _Made) -> int:
    storage = made.storage()
    return 0 if storage is None else storage.nbytes() + -storage.nbytes() % ROUNDING


class Survivors:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: dict[Hashable, dict[Call, dict[int, float]]] = {}  # by kind of graph: the surviving shares
        self._open: list[_Made] = []
        self._sizes: dict[Hashable, tuple[int, int]] = {}  # by layout: bytes in large tensors, and in small ones
        self._pools: dict[Hashable, Any] = {}
        self._addresses: dict[Owner, list[int]] = {}

    @contextmanager
    def rehearsing(self, kind: Hashable, owner: Callable[[], Owner]) -> Iterator[None]:
        """Surrounds an eager run of work that graphs of this kind will repeat, operator for operator."""
        with _Watch(owner, lambda _, operator: operator()) as watch:
            yield
        survivors = watch.survivors()
        self._calls[kind], self._open = {}, [*filter(_size, self._open), *survivors]
        for each in survivors:
            self._calls[kind].setdefault(each.call, {})[each.result] = each.share
        for pool, layout in {each.owner for each in survivors}:
            sizes = [_size(each) for each in self._open if each.owner.pool == pool]
            large = sum(size for size in sizes if size > SMALL)
            self._sizes[layout] = large, sum(sizes) - large

    def reserve(self, owners: set[Owner]) -> None:
        """Gives each pool one block for the most that it will hold. Call it on the stream of the captures."""
        for pool in dict.fromkeys(owner.pool for owner in owners if owner.pool not in self._pools):
            sizes = [self._sizes.get(owner.layout, (0, 0)) for owner in owners if owner.pool == pool]
            large, small = map(max, zip(*sizes))
            self._pools[pool] = private.new_pool(self._device)
            with private.allocating_in(self._pools[pool], self._device):
                wanted = [large, *[SMALL] * (small // SMALL + 1)]
                blocks = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in wanted]
            del blocks

    @contextmanager
    def placing(self, kind: Hashable, owner: Callable[[], Owner]) -> Iterator[None]:
        """Surrounds the work inside a capture."""
        lasting = self._calls[kind]

        def placed_whole(call: Call) -> bool:
            return sum(lasting[call].values()) > 1 / 2

        def perform(call: Call, operator: Callable[[], Any]) -> Any:
            if call not in lasting:
                return operator()
            in_pool = private.allocating_in(self._pools[owner().pool], self._device)
            if placed_whole(call):
                with in_pool:
                    return operator()
            # Most of what it makes is short-lived, as attention's output is when it moves to the host.
            results, places = operator(), count()
            with in_pool:
                return private.map_tensors(lambda x: x.clone() if next(places) in lasting[call] else x, results)

        with _Watch(owner, perform) as watch:
            yield
        found: dict[Owner, list[int]] = {}
        for call, result, _, made_by, storage in watch.survivors():
            if call not in lasting or not (result in lasting[call] or placed_whole(call)):
                raise RuntimeError(f"a result of {call[0]} outlives its graph, and did not in the rehearsal")
            if (alive := storage()) is not None and alive.device == self._device:
                found.setdefault(made_by, []).append(alive.data_ptr())
        if any(self._addresses.setdefault(made_by, addresses) != addresses for made_by, addresses in found.items()):
            raise Moved("two graphs keep a micro-batch's activations at different addresses")

    def forget_addresses(self) -> None:
        self._addresses.clear()

    def release(self) -> None:
        for pool in self._pools.values():
            private.release_pool(pool, self._device)
        for table in (self._pools, self._calls, self._sizes):
            table.clear()
        self.forget_addresses()
