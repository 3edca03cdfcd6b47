"""Ends a job's process groups.

Destroying an NCCL group waits for its kernels. Hosts run ahead of their GPUs, so after a failure one rank may have
launched a collective that another never will. That wait would last until the watchdog's timeout, so after a failure
the groups are aborted.
"""

import faulthandler
from contextlib import AbstractContextManager

import torch.distributed as dist

from domino import private
from domino.group import backend_of
from megatron.parallel.mesh import Mesh

ABORT_S = 30


class Groups(AbstractContextManager["Groups"]):
    """Closes the mesh when the context ends, and the default group too unless it existed before."""

    def __init__(self) -> None:
        self.ours = not dist.is_initialized()
        self.mesh: Mesh | None = None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not dist.is_initialized():
            return
        if error is not None and backend_of() == "nccl":
            self._abort()
            return
        if self.mesh is not None:
            self.mesh.close()
        if self.ours:
            dist.destroy_process_group()

    def _abort(self) -> None:
        # The monitor has ended, so nothing else would end a process that is stuck here.
        faulthandler.dump_traceback_later(ABORT_S, exit=True, file=2)
        try:
            if self.mesh is not None:
                self.mesh.release_graphs()
            if self.ours:
                private.abort_process_group()  # all in one call, so that none waits for another
            elif self.mesh is not None:
                for group in reversed(self.mesh.groups[1:]):
                    private.abort_process_group(group.process_group)
        finally:
            faulthandler.cancel_dump_traceback_later()
