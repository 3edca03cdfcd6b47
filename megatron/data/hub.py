"""Calls to the Hugging Face hub, one process a node. The hub answers a large job's every rank with error 429.

The first process to lock a file in the node's temporary folder calls the hub, and notes the outcome there. The others
wait for the lock, and then read the hub client's cache. This needs no process group, so tools and their workers use it
too. Where the lock cannot be had, each process calls the hub itself. The file goes when a process that used it ends.
"""

import fcntl
import hashlib
import os
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import TypeVar

from megatron.errors import UserError, summary

T = TypeVar("T")
FRESH_S = 60  # ranks do not arrive together, so a download that ended this long ago still counts
DONE = b"done"


def once_a_node(request: object, fetch: Callable[[bool], T]) -> T:
    """`fetch(cached)` must not call the hub if `cached`. It raises UserError."""
    from huggingface_hub import constants

    key = repr((os.getuid(), socket.gethostname(), constants.ENDPOINT, constants.HF_HUB_CACHE, request))
    path, arrived = Path(tempfile.gettempdir(), f"megatron-hub-{hashlib.sha256(key.encode()).hexdigest()}"), time.time()
    with ExitStack() as stack:
        try:
            note = stack.enter_context(open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", 0))
            if os.fstat(note.fileno()).st_uid != os.getuid():  # whoever made it could hold the lock for ever
                raise PermissionError
            fcntl.flock(note, fcntl.LOCK_EX)
        except OSError:
            return fetch(False)
        # Unlike atexit, this also runs in the processes that multiprocessing forks.
        Finalize(None, path.unlink, kwargs={"missing_ok": True}, exitpriority=0)
        outcome, written = note.read(), os.fstat(note.fileno()).st_mtime
        if outcome == DONE and written > arrived - FRESH_S:
            with suppress(UserError):  # the cache has been cleared since
                return fetch(True)
        elif outcome not in (DONE, b"") and written > arrived:  # it failed while this process waited
            raise UserError(outcome.decode(errors="replace"))
        outcome = b""
        try:
            result, outcome = fetch(False), DONE
        except UserError as error:
            outcome = str(error).encode(errors="replace")
            raise
        finally:
            with suppress(OSError):
                note.truncate(os.pwrite(note.fileno(), outcome, 0))
        return result


def snapshot(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """A local folder with those of a repository's files that match `patterns`."""
    from huggingface_hub import snapshot_download

    def fetch(cached: bool) -> Path:
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns], local_files_only=cached))
        except Exception as error:  # the hub client and its HTTP library share no base class
            raise UserError(
                f"The Hugging Face hub did not give {name} ({summary(error)}). Check the name; a gated model needs "
                "HF_TOKEN, and a machine without network needs a downloaded folder."
            ) from None

    return once_a_node((name, tuple(patterns), revision), fetch)
