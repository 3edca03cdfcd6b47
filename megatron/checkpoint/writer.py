"""One job at a time writes to a folder. The file `writer` names it, and the job touches that file every second.

A new job that sees the file change is refused. If it stays as it is, its job has died or is frozen, and the new job
takes its place. Should the old job wake, it finds another name there, and stops before it changes anything.

File locks are not used. Lustre and NFS are often mounted without them or with locks that only one node sees, and a
frozen or lost host keeps its lock. This needs only exclusive creation, and compares no clocks.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from megatron.errors import UserError

WRITER = "writer"
BEAT_S = 1.0
PATIENCE_S = 5.0  # what a restart after a crash waits


class Writer:
    def __init__(self, root: Path, start_id: str) -> None:
        self.path, self.start_id = root / WRITER, start_id
        self.successor: str | None = None  # the job that has taken the folder from this one
        self._released, self._creating = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def evict(self) -> None:
        """Removes the file of a job that shows no sign of life. It needs no room on the disk."""
        first, deadline = self._look(), time.monotonic() + PATIENCE_S
        while (seen := self._look()) and not self._ours(seen):
            if seen != first:
                raise self._in_use(seen[0])
            if time.monotonic() > deadline:
                self.path.unlink(missing_ok=True)
            else:
                time.sleep(BEAT_S / 10)

    def hold(self) -> None:
        """Takes the folder if nobody has it, and raises if another job does."""
        self._create()
        if not self._ours(seen := self._look()):
            raise self._in_use(seen[0] if seen else "")
        if self._thread is None:
            self._thread = threading.Thread(target=self._beat, name="writer", daemon=True)
            self._thread.start()

    def check(self) -> None:
        """Raises once the folder has been taken. It touches no file, so every step can afford it."""
        if self.successor is not None:
            raise self._in_use(self.successor)

    def visible(self) -> bool:
        """Says, on any rank, whether its folder is the one that this job holds."""
        with suppress(OSError):
            os.listdir(self.path.parent)  # makes NFS forget that a name was missing
            return self._ours(self._look())
        return False

    def release(self) -> None:
        if self._thread is not None:
            self._released.set()
            self._thread.join()
            with suppress(OSError):
                if self._ours(self._look()):
                    self.path.unlink()

    def _create(self) -> None:
        job = f" in SLURM job {number}" if (number := os.environ.get("SLURM_JOB_ID")) else ""
        with self._creating, suppress(FileExistsError):
            if self._look() is None:
                with self.path.open("x") as file:
                    file.write(f"process {os.getpid()} on {socket.gethostname()}{job}\n{self.start_id}\n")

    def _beat(self) -> None:
        while not self._released.wait(BEAT_S):
            with suppress(OSError):
                if self._ours(seen := self._look()):
                    os.utime(self.path)
                elif seen is None:  # someone removed it, perhaps a job that then failed to start
                    self._create()
                elif seen[0]:  # an empty file may be our own, which `hold` is writing again
                    self.successor = seen[0]

    def _look(self) -> tuple[str, int] | None:
        """The file's text and time. NFS answers a plain `stat` from its cache, but asks the server on opening."""
        try:
            with self.path.open(errors="replace") as file:
                return file.read(1000), os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return None

    def _ours(self, seen: tuple[str, int] | None) -> bool:
        return seen is not None and seen[0].endswith(f"\n{self.start_id}\n")

    def _in_use(self, text: str) -> UserError:
        who = text.partition("\n")[0] or "which is just starting"
        return UserError(
            f"--save {self.path.parent} is in use by another job ({who}), and a folder has one writer. "
            "Let that job go on, or end it and start this one again. For a second run, choose another --save."
        )
