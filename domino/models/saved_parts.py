"""Keeps ranks from saving their parts of a state dict as if those were the whole.

A file for each rank is a valid save. So before `torch.save` opens a file for parts, the ranks that hold the other parts
meet in the job's store and compare their paths. The store serves, unlike a collective, when a rank never comes, and
after `destroy_process_group`.
"""

import io
import os
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from domino.group import Group
from domino.models import agreement
from domino.models.parts import is_cut
from domino.private import before_torch_save, default_store

# A rank waits this long where no mistake is likely: for the first rank, or after a save that all ranks took part in.
LONG_PATIENCE_S = 600
ADVICE = (
    "Call domino.full_state_dict(model) on every rank and save that on one, or use torch.distributed.checkpoint, or "
    "have every rank torch.save to a path with its rank in it"
)
# The modules that may pickle a part. Asynchronous checkpoints send theirs to another process.
_PICKLERS = ("torch.serialization", "multiprocessing.reduction", "copy")

Ranks = tuple[int, ...]
_stores: dict[Ranks, tuple[Any, int]] = {}  # the store and this rank, by a TP group's ranks


def place(x: DTensor) -> tuple[Any, ...]:
    """Returns which part of the whole `x` is. A pickled mesh remembers the coordinate of the rank that saved it."""
    mesh = x.device_mesh
    return x.shape, x.placements, mesh.shape, tuple(mesh.get_coordinate() or ())


def watch(group: Group) -> None:
    """Has the parts on this TP group checked whenever they are saved."""
    if group.size > 1:
        _stores[group.ranks] = default_store(), group.ranks[group.rank]


def guard_pickling() -> None:
    """Checks each `torch.save`, and refuses parts to other picklers, whose files cannot be known."""
    original = DTensor.__reduce_ex__

    def reduce(self: DTensor, protocol: Any) -> Any:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if _tp_ranks(self) in _stores and not any(name in _PICKLERS for name in callers):
            raise ValueError(f"pickling this tensor would keep only this rank's part of it. {ADVICE}")
        return original(self, protocol)

    DTensor.__reduce_ex__ = reduce  # type: ignore[assignment, method-assign]
    before_torch_save(_check_save)


def _tp_ranks(x: Any) -> Ranks:
    """Returns the ranks along the last axis of a part's mesh, and none for anything but a part."""
    if is_cut(x) and (coordinate := x.device_mesh.get_coordinate()):
        return tuple(x.device_mesh.mesh[tuple(coordinate[:-1])].tolist())
    return ()


def _holders(part: DTensor) -> Ranks:
    """Returns the ranks whose parts make up the whole tensor, together with this one."""
    axes = zip(part.device_mesh.get_coordinate() or (), part.placements)
    along_cuts = tuple(index if placement.is_replicate() else slice(None) for index, placement in axes)
    return tuple(part.device_mesh.mesh[along_cuts].flatten().tolist())


def _check_save(saved: Any, file: Any, pickle_module: Any, protocol: int) -> None:
    """Refuses a save of parts, be they weights, copies of them or an optimizer's moments, that would lose some."""
    found: dict[Ranks, tuple[Any, int]] = {}

    class Finder(pickle_module.Pickler):
        def persistent_id(self, x: Any) -> str | None:
            if (ranks := _tp_ranks(x)) in _stores:
                found[_holders(x)] = _stores[ranks]
            return "left out" if isinstance(x, Tensor) or torch.is_storage(x) else None

    Finder(io.BytesIO(), protocol).dump(saved)
    name = file if isinstance(file, os.PathLike) else getattr(file, "name", file)
    path = os.fsencode(os.path.realpath(name)) if isinstance(name, str | os.PathLike) else b""
    for holders in sorted(found, key=len, reverse=True):
        store, rank = found[holders]
        try:
            paths = _meet(dist.PrefixStore(f"domino/{holders}/saves", store), holders, rank, path)
        except dist.DistError:  # without torchrun, the store ends with rank 0
            if 0 not in holders:
                return
            paths = None
        if paths is None:
            raise ValueError(
                f"rank {rank} was about to save only its own part of the tensors that ranks {list(holders)} share, and "
                f"the others did not come to save theirs. Nothing was written. {ADVICE}"
            )
        if shared := next((each for each in paths if each and paths.count(each) > 1), None):
            raise ValueError(
                f"several ranks were about to save their parts to {os.fsdecode(shared)}, where one would overwrite "
                f"the others. Nothing was written. {ADVICE}"
            )


def _meet(store: Any, holders: Ranks, rank: int, path: bytes) -> list[bytes] | None:
    """Returns every holder's path, or None if some did not come in time. Those who came get the same answer."""
    turn = int(store.compare_set("turn", "", "0"))
    keys, verdict = [f"{turn}/{each}" for each in holders], f"{turn}/verdict"
    first = rank == min(holders)
    patience = agreement.PATIENCE_S if first and not store.check(["have met"]) else LONG_PATIENCE_S
    store.set(f"{turn}/{rank}", path)
    all_came = _wait(lambda: store.check(keys), patience)
    met = store.compare_set(verdict, "", "met" if all_came else "missed") == b"met"
    store.compare_set("turn", str(turn), str(turn + 1))
    if not met:
        return None
    store.set("have met", "yes")
    paths = [store.get(key) for key in keys]
    store.add(f"{turn}/left", 1)
    if first:  # the store may end with this rank
        _wait(lambda: store.add(f"{turn}/left", 0) == len(holders), patience)
    return paths


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (done := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return done
