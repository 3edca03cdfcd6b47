"""Notices when ranks save or load their parts of a state dict as if those were the whole.

A file for each rank is a valid save, and a rank that pickles its part cannot tell yet whether the others will. So the
ranks count their pickled parts in the store, and a process whose parts have no counterparts ends as a failure.
"""

import os
import sys
import time
import warnings
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from domino.group import Group
from domino.models.parts import is_cut
from domino.private import default_store

PATIENCE_S = 60  # how long a process that is ending waits for the others to save their parts
ADVICE = "Call domino.full_state_dict(model) on every rank and save that, or use torch.distributed.checkpoint"

pickled_a_part = False  # whether this process has pickled a part since the last call of a model
_stores: dict[tuple[int, ...], Any] = {}  # by a TP group's ranks; a script may save after destroy_process_group
_counts: dict[tuple[int, ...], tuple[Any, int]] = {}  # the store and this rank, by the ranks that share a saved tensor


def place(x: DTensor) -> tuple[Any, ...]:
    """Returns which part of the whole `x` is. A pickled mesh remembers the coordinate of the rank that saved it."""
    mesh = x.device_mesh
    return x.shape, x.placements, mesh.shape, tuple(mesh.get_coordinate() or ())


def watch(group: Group) -> None:
    """Has the parts on this TP group counted whenever they are pickled."""
    if group.size > 1:
        _stores[group.ranks] = default_store()


def count_pickled_parts() -> None:
    """Wraps DTensor's pickling, which any part passes through: a weight, a copy of one, or an optimizer's moment."""
    original = DTensor.__reduce_ex__

    def reduce(self: DTensor, protocol: Any) -> Any:
        if is_cut(self) and (coordinate := self.device_mesh.get_coordinate()):
            last_axis = tuple(self.device_mesh.mesh[tuple(coordinate[:-1])].tolist())
            if last_axis in _stores:
                _count(self, _stores[last_axis])
                warnings.warn(
                    f"this saves only this rank's part, so every rank must save a file of its own. Or else: {ADVICE}",
                    stacklevel=1,
                )
        return original(self, protocol)

    DTensor.__reduce_ex__ = reduce  # type: ignore[assignment, method-assign]


def forget() -> None:
    """Starts the counts again, because the caller is about to raise an error about the parts that were saved."""
    for holders, (store, rank) in _counts.items():
        store.set(_key(holders, rank), "0")


def _key(holders: tuple[int, ...], rank: int) -> str:
    return f"domino/{holders}/parts saved by {rank}"


def _count(part: DTensor, store: Any) -> None:
    global pickled_a_part
    pickled_a_part = True
    grid, coordinate = part.device_mesh.mesh, tuple(part.device_mesh.get_coordinate() or ())
    along_cuts = tuple(
        index if each.is_replicate() else slice(None) for index, each in zip(coordinate, part.placements)
    )
    holders, rank = tuple(grid[along_cuts].flatten().tolist()), int(grid[coordinate])
    if not _counts:  # unlike atexit, this also runs in the processes that multiprocessing forks
        Finalize(None, _fail_if_parts_are_missing, exitpriority=-1000)
    _counts[holders] = store, rank
    with suppress(dist.DistError):  # the store may have ended with the first rank
        store.add(_key(holders, rank), 1)


def _fail_if_parts_are_missing() -> None:
    deadline = time.monotonic() + PATIENCE_S
    for holders, (store, rank) in _counts.items():
        with suppress(dist.DistError):  # the store may have ended with the first rank, which has made its own check
            saved = store.add(_key(holders, rank), 0)
            while missing := [other for other in holders if store.add(_key(holders, other), 0) < saved]:
                if time.monotonic() > deadline:
                    print(
                        f"rank {rank} saved its part of a state_dict(), but ranks {missing} did not save theirs within "
                        f"{PATIENCE_S} s of its end, so the file is incomplete. {ADVICE}",
                        file=sys.stderr,
                        flush=True,
                    )
                    sys.stdout.flush()
                    os._exit(1)  # an exception at this point would leave the exit status at 0
                time.sleep(0.05)
