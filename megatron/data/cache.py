"""Keeps built indexes on disk, so that a restart maps them instead of shuffling again.

An entry is one file of `.npy` arrays end to end and then their checksum, named by a hash of everything that went into
it. Building is deterministic and the file appears whole, so there is nothing to lock: whoever misses an entry builds
it, and the first finished copy stays. That also serves nodes that share no disk.
"""

import functools
import glob
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from megatron.atomic import creating, drafts_in, holds, remove
from megatron.data.descriptors import check_limits, mapped
from megatron.errors import UserError

FORMAT = 3
WORTH_KEEPING = 100_000  # steps of work; less takes milliseconds, and is kept only where the user named a folder
CHECKSUM_BYTES = 8
BLOCK = 1 << 20
Arrays = list[np.ndarray]


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "megatron-domino"


class IndexCache:
    """Uses `folder` if given; else `index-cache/` beside the data, or the user's cache if that is read-only."""

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self.notices: list[str] = []
        self._earlier_drafts = functools.cache(drafts_in)  # listed once: a large blend has thousands of entries

    def get(self, key: dict[str, object], beside: str, work: int, count: int, build: Callable[[], Arrays]) -> Arrays:
        """The `count` one-dimensional arrays that `build` returns; `key` must hold all that they depend on."""
        if self.folder is None and work < WORTH_KEEPING:
            return build()
        name = hashlib.sha256(json.dumps([FORMAT, key], sort_keys=True).encode()).hexdigest()[:32] + ".index"
        own = user_cache()
        folders = [Path(self.folder)] if self.folder else [Path(beside).parent / "index-cache", own / "index-cache"]
        for folder in folders:
            if (found := self._load(folder / name, count)) is not None:
                return found
        arrays = build()
        for folder in folders:
            try:
                _save(folder / name, arrays)
            except OSError as error:
                failure = error  # harmless if another job finished first and removed our draft: the load succeeds
            else:
                failure = OSError(f"{name} could not be read back")
            if (found := self._load(folder / name, count)) is not None:
                remove(self._earlier_drafts(folder).get(name, ()))
                return found
        if not self.folder:
            self._tell("Sample indexes are rebuilt at each start: no cache folder is writable. Set --data-cache-path.")
        elif glob.glob("*.index", root_dir=self.folder):  # built ahead by another release or user: no reason to stop
            self._tell(f"Warning: sample indexes are rebuilt at each start, until {self.folder} can be written to.")
        else:
            raise UserError(f"Cannot write to --data-cache-path {self.folder}: {failure}. Name a writable folder.")
        return arrays

    def _tell(self, notice: str) -> None:
        self.notices += [] if notice in self.notices else [notice]

    def _load(self, path: Path, count: int) -> Arrays | None:
        """Returns the entry's arrays, or None if it is missing or damaged.

        A damaged one is removed, to make room for a good one.
        """
        try:
            with open(path, "rb") as file:
                stat = os.fstat(file.fileno())
                if _checksum(file, path, stat.st_size - CHECKSUM_BYTES) == file.read():
                    return _arrays(file, count)
            self._tell(f"Warning: the cached index {path} was damaged, and is built again. Check its disk.")
            if holds(path, stat):  # otherwise another job has replaced it already
                path.unlink()
        except OSError as error:
            check_limits(error)
        return None


def _checksum(file: BinaryIO, path: Path, size: int) -> bytes:
    """Hashes the entry's name and its first `size` bytes.

    They are read, not mapped: a bad disk is then an error, not SIGBUS.
    """
    digest = xxhash.xxh3_64(path.name.encode())
    file.seek(0)
    for at in range(0, size, BLOCK):
        digest.update(file.read(min(BLOCK, size - at)))
    return digest.digest()


def _save(path: Path, arrays: Arrays) -> None:
    with creating(path) as draft, open(draft, "w+b") as file:
        for array in arrays:
            np.save(file, array)
            file.write(bytes(-file.tell() % 64))
        file.write(_checksum(file, path, file.tell()))


def _arrays(file: BinaryIO, count: int) -> Arrays:
    view, arrays = mapped(file), []
    file.seek(0)
    for _ in range(count):
        np.lib.format.read_magic(file)
        (length,), _, dtype = np.lib.format.read_array_header_1_0(file)
        arrays.append(np.frombuffer(view, dtype, length, file.tell()))
        end = file.tell() + arrays[-1].nbytes
        file.seek(end + -end % 64)
    return arrays
