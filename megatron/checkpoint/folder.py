"""A run's folder of checkpoints, with Megatron's names, kept so that a kill at any moment loses none.

    latest_checkpointed_iteration.txt    the newest lasting iteration
    iter_0000100/                        a lasting checkpoint
    non_persistent/iter_0000130/         the rolling one
    iter_0000140.1f3a9c0e.partial/       being written or removed, and never read
    superseded/                          checkpoints that a run went back past
    writer                               the job that is writing here (see writer.py)

A checkpoint gets its name by one rename, once all its files are durable, and loses it by one rename before any is
removed. So a folder with such a name is whole, and the tracker, which is written next, may lag by one.
"""

import re
import shutil
import sys
import uuid
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path

from megatron.atomic import sync, write_durably
from megatron.checkpoint.files import reading
from megatron.checkpoint.native import MANIFEST, read_manifest
from megatron.checkpoint.pieces import Damaged
from megatron.checkpoint.writer import Writer
from megatron.errors import UserError

TRACKER = "latest_checkpointed_iteration.txt"
ROLLING, SUPERSEDED, RELEASE = "non_persistent", "superseded", "release"
UNFINISHED = re.compile(r"iter_\d{7,}\.[0-9a-f]{8}\.partial")
OWN_ENTRY = re.compile(r"checkpoint\.json|pieces\.json|rank_\d+\.safetensors|tokenizer|\.nfs\w+")  # of a checkpoint


def name_of(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def iteration_of(checkpoint: Path) -> int:
    return -1 if checkpoint.name == RELEASE else int(checkpoint.name.removeprefix("iter_"))


def listed(root: Path) -> list[Path]:
    """Every folder with an iteration's name, oldest first. At one iteration the lasting one comes last."""
    with reading(root):
        found = [path for place in (root / ROLLING, root) if place.is_dir() for path in place.iterdir()]
    return sorted((path for path in found if re.fullmatch(r"iter_\d{7,}", path.name)), key=iteration_of)


def beside(checkpoint: Path) -> list[Path]:
    """The checkpoints of the run's folder that this one lies in. There are none if that may not be listed."""
    with suppress(Damaged):
        return listed(checkpoint.parent.parent if checkpoint.parent.name == ROLLING else checkpoint.parent)
    return []


def tracked(root: Path) -> Path | None:
    """The checkpoint that the tracker names, whether or not it exists."""
    path = root / TRACKER
    with reading(path):
        if not path.exists():
            return None
        text = path.read_text(encoding="utf-8-sig").strip().lower()
    if text != RELEASE and not re.fullmatch(r"[0-9]{1,18}", text):
        raise Damaged(f"{path} must hold an iteration or the word release, not {text[:40]!r}.")
    return root / (RELEASE if text == RELEASE else name_of(int(text)))


def newest(root: Path) -> Path | None:
    """Ours are whole by their name; Megatron's only once a tracker names them."""
    ours = [path for path in listed(root) if (path / MANIFEST).exists()]
    named = [path for place in (root / ROLLING, root) if (path := tracked(place))]
    return max(reversed([*ours, *named]), key=iteration_of, default=None)


def run_of(checkpoint: Path) -> str | None:
    try:
        return str(read_manifest(checkpoint)["run_id"])
    except Damaged:
        return None


class SaveFolder:
    """The changes that one rank makes to `--save` for a run."""

    def __init__(
        self,
        root: str | Path,
        run_id: str,
        resumed: Path | None,
        iteration: int,
        start_id: str,
        seen: Collection[Path] | None = None,
    ):
        """`resumed` is the checkpoint that the run goes on from, at `iteration`. `start_id` is new at each start.

        `seen` is what the folder held before `resumed` was chosen. The default is what it holds now.
        """
        self.root, self.run_id, self.resumed, self.iteration = Path(root), run_id, resumed, iteration
        self.writer = Writer(self.root, start_id)
        self.replaced: set[Path] = set()  # checkpoints that `prune` will remove
        self._seen = set(listed(self.root) if seen is None else seen)

    def holds(self, checkpoint: Path) -> bool:
        return any(path.samefile(checkpoint) for path in listed(self.root))

    def claim(self) -> None:
        """Refuses a folder that is another run's or in use, clears unfinished saves away, and becomes its writer."""
        self.root.mkdir(parents=True, exist_ok=True)
        sync(self.root.resolve().parent)
        at_home = self.resumed is not None and self.holds(self.resumed)
        if not at_home:
            self._refuse([p for p in listed(self.root) if iteration_of(p) > self.iteration or run_of(p) != self.run_id])
        self.writer.evict()
        # Before anything is written, since a killed save may have filled the disk. It also leaves a frozen job, which
        # may be about to publish, with nothing to rename.
        for unfinished in [*self.root.glob("iter_*.partial"), *self.root.glob(f"{ROLLING}/iter_*.partial")]:
            if UNFINISHED.fullmatch(unfinished.name):
                with suppress(FileNotFoundError):
                    self._remove(unfinished)
        present = self._held()
        # A kill may have come before the tracker's turn.
        if at_home and present[-1] == self.root / name_of(self.iteration):
            write_durably(self.root / TRACKER, str(self.iteration).encode())

    def draft(self, iteration: int) -> Path:
        """Returns the folder where ranks write.

        The start's id keeps two jobs that were given one folder from mixing their files.
        """
        return self.root / f"{name_of(iteration)}.{self.writer.start_id[:8]}.partial"

    def publish(self, whole: Path, iteration: int, lasting: bool, retain: int | None) -> Path:
        """Gives a durable checkpoint its name, and notes what it replaces."""
        others = [path for path in self._held() if path != whole]
        later = [path for path in others if iteration_of(path) > self.iteration or iteration_of(path) == iteration]
        earlier = [path for path in others if path not in later]
        if self.resumed is None:
            self._refuse(later)
        if later:
            self._set_aside(later, earlier)
        target = (self.root if lasting else self.root / ROLLING) / name_of(iteration)
        target.parent.mkdir(exist_ok=True)
        whole.rename(target)
        sync(target.parent)
        sync(self.root)
        if lasting:
            write_durably(self.root / TRACKER, str(iteration).encode())
        self.iteration = iteration

        stale = [path for path in earlier if path.parent.name == ROLLING and path.parent != self.root]
        if lasting and retain:
            stale += [
                path for path in [p for p in earlier if p.parent == self.root][-1:] if iteration_of(path) % retain
            ]
        self.replaced |= {path for path in stale if run_of(path) == self.run_id}
        return target

    def prune(self) -> None:
        """Removes the replaced checkpoints, unless another job has taken the folder or someone has added to them."""
        while self.replaced and self.writer.visible():
            path = self.replaced.pop()
            try:
                if added := [entry.name for entry in path.iterdir() if not OWN_ENTRY.fullmatch(entry.name)]:
                    print(f"keeping {path}, since it holds {min(added)}, which no save wrote", file=sys.stderr)
                else:
                    self._remove(path)
            except OSError as error:
                print(f"warning: cannot remove {path}: {error.strerror}", file=sys.stderr)

    def _held(self) -> list[Path]:
        """The folder's checkpoints, once it is sure that this job is its writer and no other has got ahead."""
        present = listed(self.root)  # first, so that it cannot have those of a job that takes over after the check
        self.writer.hold()
        if new := [path for path in present if iteration_of(path) > self.iteration and path not in self._seen]:
            raise UserError(
                f"Another job has saved {new[-1].name} to --save {self.root} since this one started, and a folder has "
                "one writer. Start again to go on from there, or choose another --save."
            )
        return present

    def _remove(self, path: Path) -> None:
        """Renames first, so that no other job publishes half of it. What NFS holds open goes at a later start."""
        path = path.rename(path.with_name(f"{path.name.partition('.')[0]}.{uuid.uuid4().hex[:8]}.partial"))
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path, ignore_errors=True)

    def _set_aside(self, later: list[Path], earlier: list[Path]) -> None:
        """Moves away the checkpoints past `--ckpt-step`, which would be taken for this run's newest. None is lost."""
        lasting = [path for path in earlier if path.parent == self.root]
        if lasting:
            write_durably(self.root / TRACKER, str(iteration_of(lasting[-1])).encode())
        else:
            (self.root / TRACKER).unlink(missing_ok=True)
        (self.root / ROLLING / TRACKER).unlink(missing_ok=True)
        place = next(path for n in count(1) if not (path := self.root / SUPERSEDED / str(n)).exists())
        for path in reversed(later):
            target = place / path.relative_to(self.root)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
            self._seen.discard(path)
        names = ", ".join(str(path.relative_to(self.root)) for path in later)
        print(f"warning: moved {names} to {place}, as the run went back; they are yours to delete", file=sys.stderr)

    def _refuse(self, foreign: list[Path]) -> None:
        if not foreign:
            return
        run = run_of(foreign[-1])
        whose = "later in this run" if run == self.run_id else f"of another run (run id {run or 'unknown'})"
        raise UserError(
            f"--save {self.root} already holds {foreign[-1].name}, a checkpoint {whose}. To go on from it, pass "
            f"--load {self.root} without --finetune (--pretrained-checkpoint names the start of a fine-tuning run). "
            "For a new run, choose another --save."
        )
