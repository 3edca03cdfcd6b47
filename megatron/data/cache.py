"""Keeps built indexes on disk, so that a restart maps them instead of shuffling again.

An entry is one file of `.npy` arrays end to end, named by a hash of everything that went into it. Building is
deterministic and the file appears by rename, so there is nothing to lock: whoever misses an entry builds it, and any
finished copy is right. That also serves nodes that share no disk.
"""

import hashlib
import json
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from megatron.data.atomic import replacing
from megatron.errors import UserError

FORMAT = 2
WORTH_KEEPING = 100_000  # steps of work; less takes milliseconds, and is kept only where the user named a folder
Arrays = list[np.ndarray]


class IndexCache:
    """Uses `folder` if given; else `index-cache/` beside the data, or the user's cache if that is read-only."""

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self.notices: list[str] = []

    def get(self, key: dict[str, object], beside: str, work: int, count: int, build: Callable[[], Arrays]) -> Arrays:
        """The `count` one-dimensional arrays that `build` returns; `key` must hold all that they depend on."""
        if self.folder is None and work < WORTH_KEEPING:
            return build()
        name = hashlib.sha256(json.dumps([FORMAT, key], sort_keys=True).encode()).hexdigest()[:32] + ".index"
        own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "megatron-domino"
        folders = [Path(self.folder)] if self.folder else [Path(beside).parent / "index-cache", own / "index-cache"]
        for folder in folders:
            if (found := _load(folder / name, count)) is not None:
                return found
        arrays = build()
        for folder in folders:
            try:
                _save(folder / name, arrays)
            except OSError as error:
                failure = error  # or another builder finished first and removed our draft, which the load shows
            else:
                failure = OSError("it could not be read back")
            if (found := _load(folder / name, count)) is not None:
                return found
        if self.folder:
            raise UserError(f"Cannot write to --data-cache-path {self.folder}: {failure}. Name a writable folder.")
        notice = "Sample indexes are rebuilt at each start: no cache folder is writable. Set --data-cache-path."
        self.notices += [] if notice in self.notices else [notice]
        return arrays


def _save(path: Path, arrays: Arrays) -> None:
    with replacing(path) as (draft,), open(draft, "wb") as file:
        for array in arrays:
            np.save(file, array)
            file.write(bytes(-file.tell() % 64))


def _load(path: Path, count: int) -> Arrays | None:
    """None if the entry is missing or cut short. One map, and so one file descriptor, serves all its arrays."""
    try:
        with open(path, "rb") as file:
            view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            arrays = []
            for _ in range(count):
                np.lib.format.read_magic(file)
                (length,), _, dtype = np.lib.format.read_array_header_1_0(file)
                arrays.append(np.frombuffer(view, dtype, length, file.tell()))
                end = file.tell() + arrays[-1].nbytes
                file.seek(end + -end % 64)
            return arrays
    except (OSError, ValueError):
        return None
