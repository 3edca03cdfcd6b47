"""Files that appear whole or not at all: written under a private name beside their place, then renamed.

There are no locks. Writers of one file do not disturb each other's bytes, and the first to finish removes the drafts
of the others, killed ones included.
"""

import glob
import os
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yields a draft name for each path. If the block succeeds, the drafts take the paths' places, in order."""
    mark = uuid.uuid4().hex
    drafts = [path.with_name(f".{path.name}.{mark}.draft") for path in paths]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder")
    try:
        yield drafts
        for draft in drafts:
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
        for draft, path in zip(drafts, paths):
            draft.replace(path)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
    for path in paths:
        for stale in path.parent.glob(f".{glob.escape(path.name)}.{'?' * len(mark)}.draft"):
            stale.unlink(missing_ok=True)


@contextmanager
def tidy_on_termination() -> Iterator[None]:
    """SLURM ends a job with SIGTERM. As an exception, that removes the drafts on its way out."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
