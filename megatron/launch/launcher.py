"""Finds the process that started this rank. If it gets SIGKILL, no rank is told, and all would train and save on.

PR_SET_PDEATHSIG is not used: that signal comes when the parent's *thread* ends, and misses a launcher that has a
shell script between it and us.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# What each launcher sets for its children alone, innermost first. SLURM's own daemon ends a step's tasks. With none of
# these, the parent may be a shell that a job under nohup is meant to outlive.
MARKS = {
    "TORCHELASTIC_RUN_ID": "torchrun",
    "CROSS_RANK": "deepspeed",
    "OMPI_COMM_WORLD_RANK": "mpirun",
    "PMI_RANK": "mpirun",
}


@dataclass(frozen=True)
class Launcher:
    name: str
    pid: int
    child: int  # this process, or the script that leads to it

    @property
    def alive(self) -> bool:
        with suppress(OSError):  # being out of descriptors proves nothing
            return _parent(self.child) == self.pid
        return True


def find_launcher(env: Mapping[str, str]) -> Launcher | None:
    """The nearest ancestor without the variable that the launcher sets for its children."""
    mark = next((name for name in MARKS if name in env), None)
    if mark is None:
        return None
    child, parent = os.getpid(), os.getppid()
    with suppress(OSError):  # without /proc, assume the parent
        while f"\0{mark}=".encode() in b"\0" + Path(f"/proc/{parent}/environ").read_bytes():
            child, parent = parent, _parent(parent)
    return Launcher(MARKS[mark], parent, child)


def _parent(pid: int) -> int:
    """Returns the pid of a process's parent, or -1 if the process is gone."""
    if pid == os.getpid():
        return os.getppid()
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except (FileNotFoundError, ProcessLookupError):
        return -1
