"""Saves from all ranks at once, in the foreground or beside training.

Each rank writes its own file into a draft folder. Their reports are merged on the way to rank 0, which adds the
manifest and publishes the folder. A rank that fails still takes part in both exchanges, so every rank learns the
outcome and none is left waiting. In the background the same steps run on a thread, from a copy of the state in host
memory.
"""

import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from megatron.checkpoint import native
from megatron.checkpoint.folder import SaveFolder, newest
from megatron.checkpoint.native import Description, Outgoing, Written
from megatron.errors import UserError
from megatron.parallel.host_group import HostGroup
from megatron.parallel.shards import Shard

CACHE_LINE = 64  # bytes


class Saver:
    """Saves a job's checkpoints. All ranks call each method together."""

    def __init__(self, folder: SaveFolder, peers: HostGroup, background: bool = False, retain: int | None = None):
        self.folder, self.peers, self.retain = folder, peers, retain
        self.longest_s = 0.0
        self._writers = HostGroup(peers.timeout, root=0) if background else peers
        self._thread = ThreadPoolExecutor(1, "checkpoint") if background else None
        self._finite = True  # the last step's loss was finite
        self._in_flight: Future[None] | None = None
        self._copy = torch.empty(0, dtype=torch.uint8)
        try:
            peers.together(lambda: None, lambda _: folder.claim())
        except (OSError, UserError) as error:
            self.close()
            if isinstance(error, UserError):
                raise
            raise UserError(f"Cannot write to --save {folder.root}: {error}.") from None

    def save(self, state: Mapping[str, list[Shard]], description: Description, iteration: int, lasting: bool) -> None:
        self.wait()
        started = time.monotonic()
        pieces = native.pieces_of_shards(state)
        if self._thread is None:
            self._write(pieces, description, iteration, lasting, started)
        else:
            self._in_flight = self._thread.submit(
                self._write, self._copied(pieces), description, iteration, lasting, started
            )

    def keep(self, rolling: Path, iteration: int) -> None:
        """Makes the rolling checkpoint a lasting one."""
        self.wait()
        with self._explaining(iteration):
            self.peers.together(lambda: None, lambda _: self.folder.publish(rolling, iteration, True, self.retain))

    def poll(self, finite: bool = True) -> None:
        """Call after each step. Raises, on all ranks at the same call, once a background save has failed.

        Rank 0 alone raises if another job has taken the folder, and the monitor stops the others. A checkpoint stays
        until a step after its successor has had a `finite` loss, since finite weights can still give NaN.
        """
        self.folder.writer.check()
        self._finite = finite
        if self._in_flight is None or not self.peers.first(not self._in_flight.done()):
            self.wait()

    def wait(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.result()
        if self._finite and self.folder.replaced:
            if self._thread is None:
                self.folder.prune()
            else:
                self._thread.submit(self.folder.prune)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
            self._writers.close()
        if self._finite:
            self.folder.prune()
        self.folder.writer.release()

    def _copied(self, pieces: Sequence[Outgoing]) -> list[Outgoing]:
        """The same pieces in one host buffer. It is kept, because touching fresh pages costs more than the copy."""
        spans = [-(-piece.entry.nbytes // CACHE_LINE) * CACHE_LINE for piece in pieces]
        if self._copy.numel() < sum(spans):
            self._copy = torch.empty(sum(spans), dtype=torch.uint8)
        copies, offset = [], 0
        for piece, span in zip(pieces, spans):
            entry = piece.entry
            values = self._copy[offset : offset + entry.nbytes].view(entry.dtype).view(entry.shape)
            values.copy_(entry.values())
            copies.append(replace(piece, entry=replace(entry, values=values.detach)))
            offset += span
        return copies

    def _write(
        self, pieces: Sequence[Outgoing], description: Description, iteration: int, lasting: bool, started: float
    ) -> None:
        draft, rank = self.folder.draft(iteration), self._writers.rank

        def write() -> Written:
            if not pieces:
                return Written({}, {})
            _refuse_non_finite(pieces, rank)
            draft.mkdir(parents=True, exist_ok=True)
            return native.write_rank(draft, rank, pieces)

        def publish(written: Written) -> float:
            self.folder.writer.hold()  # a job that took over has removed the draft, and that is the cause to name
            # One listing saves a look for each file, but a network file system may answer it from an old cache.
            unlisted = set(map(native.file_of, written.files)) - {path.name for path in draft.glob("*")}
            if unseen := next((name for name in sorted(unlisted) if not (draft / name).exists()), None):
                raise UserError(f"Rank 0 cannot see {unseen}: --save must be one folder that all nodes share")
            native.write_manifest(draft, [written], description)
            path = self.folder.publish(draft, iteration, lasting, self.retain)
            seconds = time.monotonic() - started
            print(f"saved iteration {iteration} to {path} in {seconds:.1f} s", file=sys.stderr, flush=True)
            return seconds

        with self._explaining(iteration):
            self.longest_s = max(self.longest_s, self._writers.together(write, publish, Written.merged))

    @contextmanager
    def _explaining(self, iteration: int) -> Iterator[None]:
        try:
            yield
        except (OSError, UserError) as error:
            if self.peers.rank == 0:
                shutil.rmtree(self.folder.draft(iteration), ignore_errors=True)
            good = newest(self.folder.root)
            kept = f"The last good checkpoint is {good}." if good else "There is no earlier checkpoint."
            raise UserError(
                f"Cannot save iteration {iteration} to {self.folder.root}: {str(error).rstrip('.')}. {kept}"
            ) from None


def _refuse_non_finite(pieces: Sequence[Outgoing], rank: int) -> None:
    """A step checks its loss and gradients, not what the update makes of them. No run can go on from such a state."""
    for piece in pieces:
        values = piece.entry.values()
        # The extremes show any NaN or infinity in one pass, with no tensor of flags.
        if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            what = piece.name if piece.kind == "weight" else f"the optimizer's {piece.kind} of {piece.name}"
            raise UserError(
                f"{what} holds a NaN or an infinity on rank {rank}. Check --lr and --adam-eps, or suspect that device"
            )
