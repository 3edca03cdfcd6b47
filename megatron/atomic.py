"""Files that appear whole or not at all: written under a private name beside their place, then moved there.

There are no locks. Writers of one file do not disturb each other's bytes, and the first to finish removes the drafts
of the others, killed ones included. What is replaced keeps its permissions, and a folder that exists stays that folder.
"""

import errno
import os
import re
import shutil
import signal
import stat
import sys
import threading
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{32}\.draft", re.DOTALL)
DRAFT_FOLDER = re.compile(r"\.(.+)\.[0-9a-f]{32}\.partial", re.DOTALL)
ACCESS_LIST = "system.posix_acl_access"


def drafts_in(folder: Path, pattern: re.Pattern[str] = DRAFT) -> dict[str, list[Path]]:
    """Returns the folder's drafts, by the name of the file that each is a draft of."""
    found: dict[str, list[Path]] = {}
    with suppress(OSError):
        for match in filter(None, map(pattern.fullmatch, os.listdir(folder))):
            found.setdefault(match[1], []).append(folder / match[0])
    return found


def remove(paths: Iterable[Path]) -> None:
    """Removes the files that it can. In a shared folder, some may be another user's."""
    for path in paths:
        with suppress(OSError):
            path.unlink()


@contextmanager
def _drafting(paths: Sequence[Path]) -> Iterator[list[Path]]:
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder")
    drafts = [path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft") for path in paths]
    try:
        yield drafts
    finally:
        remove(filter(os.path.lexists, drafts))


def sync(path: Path) -> None:
    """Makes a file durable, or a folder's list of names, unless we may not list it (mode 711) or it cannot be done."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def write_durably(path: Path, content: bytes) -> None:
    """Writes a file so that after a crash it holds what it held before, or all of `content`."""
    with replacing(path) as (draft,):
        draft.write_bytes(content)
    sync(path.parent)


def write_output(path: Path, content: bytes) -> None:
    """Writes a file that the user names. A link, a pipe or a device, such as /dev/stdout, is written through."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_bytes(content)
    else:
        write_durably(path, content)


def is_vacant(folder: Path) -> bool:
    """Says whether `filling` can take this place: it is absent, or a folder that holds nothing but drafts."""
    return not folder.exists() or (folder.is_dir() and all(map(DRAFT_FOLDER.fullmatch, os.listdir(folder))))


@contextmanager
def filling(folder: Path, last: Collection[str] = ()) -> Iterator[Path]:
    """Yields a draft folder. If the block succeeds, `folder`, which is vacant, gets the draft's contents.

    A new folder appears by one rename. One that exists may be private, a mount point or a shell's working folder, so
    the draft lies inside it and its entries move up. Those in `last`, by which readers know the folder, move last.
    """
    home = folder if folder.exists() else folder.parent
    draft = home / f".{folder.name}.{uuid.uuid4().hex}.partial"
    try:
        draft.mkdir(parents=True)
        yield draft
        if not is_vacant(folder):
            raise OSError(errno.ENOTEMPTY, "something else has written to it meanwhile")
        if folder.exists():
            _move_all(sorted(draft.iterdir(), key=lambda entry: entry.name in last), folder)
        else:
            draft.rename(folder)
        for place in (folder, folder.parent):
            sync(place)
            for other in drafts_in(place, DRAFT_FOLDER).get(folder.name, ()):
                shutil.rmtree(other, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _move_all(entries: Sequence[Path], folder: Path) -> None:
    try:
        for entry in entries:
            entry.rename(folder / entry.name)
    except BaseException:  # a signal too
        for entry in entries:
            if not entry.exists():
                (folder / entry.name).rename(entry)
        raise


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yields a draft name for each path. If the block succeeds, the drafts take the paths' places, in order.

    Files that belong together cannot change in one rename. So all the old ones step aside before a new one comes: a
    kill may leave some missing, but never an old one beside a new one.
    """
    with _drafting(paths) as drafts, _drafting(paths) as asides:
        modes = {draft: _create_like(path, draft) for path, draft in zip(paths, drafts) if path.is_file()}
        yield drafts
        for draft in drafts:
            if draft in modes:
                with suppress(PermissionError):  # a file system without modes
                    draft.chmod(modes[draft])
            sync(draft)
        for path in paths:
            remove(other for other in drafts_in(path.parent).get(path.name, ()) if other not in drafts)
        old = [(path, aside) for path, aside in zip(paths, asides) if len(paths) > 1 and os.path.lexists(path)]
        new = [draft.stat() for draft in drafts]
        try:
            for source, target in [*reversed(old), *zip(drafts, paths)]:
                source.replace(target)
        except BaseException:  # a signal too
            if not holds(paths[-1], new[-1]):
                remove(path for path, file in zip(paths, new) if holds(path, file))
                for path, aside in old:
                    with suppress(FileNotFoundError):
                        aside.replace(path)
            raise


def _create_like(old: Path, draft: Path) -> int:
    """Creates a private draft with the old file's owner, group and access list. Returns the mode that it must get."""
    before = old.stat()
    draft.touch(0o600)
    for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
        with suppress(OSError):  # only root may give a file away, and only a member may give it to a group
            os.chown(draft, owner, group)
    if draft.stat().st_gid != before.st_gid:  # the old group's rights must not pass to ours
        return stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG
    if sys.platform == "linux":
        with suppress(OSError):  # it has one only if its folder hands one down
            os.removexattr(draft, ACCESS_LIST)
        with suppress(OSError):
            os.setxattr(draft, ACCESS_LIST, os.getxattr(old, ACCESS_LIST))
            draft.chmod(0o600)
    return stat.S_IMODE(before.st_mode)


def holds(path: Path, file: os.stat_result) -> bool:
    """Says whether that file is there, and not another writer's or none."""
    return path.exists() and os.path.samestat(path.stat(), file)


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yields a draft name. The draft becomes `path`, unless another writer was first.

    Replacing that copy would end, with SIGBUS, every process on another NFS client that has it mapped.
    """
    with _drafting([path]) as (draft,):
        yield draft
        sync(draft)
        try:
            os.link(draft, path)
        except OSError:
            if not os.path.lexists(path):  # a file system without hard links
                draft.replace(path)


@contextmanager
def tidy_on_termination() -> Iterator[None]:
    """Turns SLURM's SIGTERM and a closed terminal's SIGHUP into an exception, which removes the drafts on its way."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, previous)
        yield
