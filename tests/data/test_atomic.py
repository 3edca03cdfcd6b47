"""Files that belong together, when their writer is stopped at each rename in turn; and what they keep."""

import os
import signal
import stat
from pathlib import Path

import pytest

from megatron.atomic import filling, is_vacant, replacing, tidy_on_termination
from megatron.data import indexed
from megatron.data.indexed import TokenFile
from megatron.errors import UserError
from tests.data.helpers import read, write

OLD, NEW = [[[1, 2, 3]], [[4]]], [[[5]], [[6, 7, 8]]]  # of one size, so that either index passes with either .bin
RENAMES = 4


def at_each_rename(monkeypatch, before=lambda count: None, after=lambda count: None):
    rename, counter = Path.replace, iter(range(100))

    def watched(source, target):
        before(count := next(counter))
        rename(source, target)
        after(count)

    monkeypatch.setattr(Path, "replace", watched)


def test_a_kill_never_leaves_new_tokens_under_an_old_index(monkeypatch):
    def look(_):
        try:
            seen.append(read("x"))
        except UserError as error:
            seen.append("refused" if "was killed before it had finished" in str(error) else error)

    write("x", OLD)
    seen = []
    at_each_rename(monkeypatch, after=look)
    write("x", NEW)
    assert seen == ["refused"] * (RENAMES - 1) + [NEW]
    assert sorted(os.listdir()) == ["x.bin", "x.idx"]


@pytest.mark.parametrize("count", range(RENAMES))
@pytest.mark.parametrize(
    ("when", "error"), [("before", PermissionError), ("before", SystemExit), ("after", KeyboardInterrupt)]
)
def test_an_error_or_a_signal_between_the_renames_brings_the_old_pair_back(count, when, error, monkeypatch):
    def fail(now):
        if now == count:
            raise error

    write("x", OLD)
    at_each_rename(monkeypatch, **{when: fail})
    with pytest.raises(UserError if error is PermissionError else error):
        write("x", NEW)
    assert read("x") == (NEW if (when, count + 1) == ("after", RENAMES) else OLD)
    assert sorted(os.listdir()) == ["x.bin", "x.idx"]


@pytest.mark.parametrize("count", range(RENAMES))
def test_a_second_writer_in_between_gives_no_mixed_pair(count, monkeypatch):
    write("x", NEW)
    at_each_rename(monkeypatch, before=lambda now: now == count and write("x", OLD))
    with pytest.raises(UserError, match="no other job is writing"):
        write("x", NEW)
    assert read("x") == OLD


def test_a_pair_that_is_replaced_between_its_two_opens_is_refused(monkeypatch):
    write("x", OLD)
    os.utime("x.idx", (0, 0))
    reader = indexed.Reader
    monkeypatch.setattr(indexed, "Reader", lambda path: write("x", NEW) and reader(path))
    with pytest.raises(UserError, match=r"x\.idx was replaced while it was being opened"):
        TokenFile("x")


@pytest.mark.parametrize("mode", [0o600, 0o440, 0o664])
def test_a_replaced_file_keeps_its_mode_and_group_and_its_draft_is_private(mode):
    group = 4321 if os.getuid() == 0 else os.getgroups()[-1]
    (path := Path("x")).write_text("old")
    os.chown(path, -1, group)
    path.chmod(mode)
    with replacing(path) as (draft,):
        draft.write_text("new")
        assert not draft.stat().st_mode & 0o077
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) == ("new", mode, group)


def test_a_folder_that_exists_stays_the_same_folder_and_gets_its_mark_last(monkeypatch):
    (folder := Path("out").resolve()).mkdir(mode=0o700)
    before, rename, moved = folder.stat(), Path.rename, []
    monkeypatch.setattr(Path, "rename", lambda source, target: moved.append(source.name) or rename(source, target))
    with filling(folder, last=["b"]) as draft:
        assert draft.parent == folder
        for name in "abc":
            (draft / name).touch()
    assert os.path.samestat(before, folder.stat()) and folder.stat().st_mode == before.st_mode
    assert sorted(os.listdir(folder)) == ["a", "b", "c"] and moved[-1] == "b"


@pytest.mark.parametrize("exists", [False, True])
def test_a_stopped_writer_of_a_folder_leaves_nothing_and_a_killed_one_is_cleared_away(exists):
    folder = Path("out").resolve()
    if exists:
        folder.mkdir()
    for number in (signal.SIGTERM, signal.SIGHUP):
        previous = signal.signal(number, signal.SIG_DFL)  # which nohup changes
        with pytest.raises(SystemExit), tidy_on_termination(), filling(folder) as draft:
            (draft / "a").touch()
            signal.raise_signal(number)
        signal.signal(number, previous)
        assert list(Path().rglob("*")) == ([Path("out")] if exists else [])
    draft.mkdir()  # as a kill leaves it
    Path("out.partial").touch()
    assert is_vacant(folder)
    with filling(folder) as draft:
        (draft / "a").touch()
    assert sorted(map(str, Path().rglob("*"))) == ["out", "out.partial", "out/a"]


def test_what_appears_in_the_folder_meanwhile_is_not_overwritten():
    (folder := Path("out").resolve()).mkdir()
    with pytest.raises(OSError, match="something else has written"), filling(folder) as draft:
        (draft / "a").write_text("ours")
        (folder / "a").write_text("theirs")
    assert os.listdir(folder) == ["a"] and (folder / "a").read_text() == "theirs"
