"""Two jobs with one --save, and states that must not take a good checkpoint's place."""

import ctypes
import math
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from megatron.checkpoint import folder, open_checkpoint, writer
from megatron.checkpoint.folder import TRACKER
from megatron.checkpoint.writer import WRITER, Writer
from megatron.engine.step import Engine
from megatron.errors import UserError
from megatron.job import checkpoints
from tests.checkpoint.runs import GPT, assert_same, keeping, names, tensors, train, words
from tests.ranks import run_ranks
from tests.trainer.jobs import curve, job, rows, wait_until


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run that has stopped half way, at 2."""
    monkeypatch.setattr(writer, "BEAT_S", 0.02)
    train(GPT, *keeping(tmp_path / "run"), "--exit-interval 2")
    return tmp_path / "run"


def before_step(monkeypatch, when, action):
    step = Engine.step

    def hooked(engine, batches, iteration, rates):
        if iteration == when:
            action(engine)
        return step(engine, batches, iteration, rates)

    monkeypatch.setattr(Engine, "step", hooked)


def test_a_second_job_is_refused_and_leaves_the_first_alone(run, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    first = Writer(run, "first")
    first.hold()
    (run / "iter_0000004.0123abcd.partial").mkdir()
    before = names(run)
    with pytest.raises(UserError, match=rf"in use by another job \(process {os.getpid()} on .* in SLURM job 77\)"):
        train(GPT, *keeping(run))
    train(GPT, *keeping(run), "--skip-train --eval-iters 1")
    assert names(run) == before and "unfinished" in before
    first.check()
    first.release()
    train(GPT, *keeping(run))
    assert names(run) == ["iter_0000002", "iter_0000004", TRACKER]


@pytest.mark.parametrize("left", [b"process 1 on lost-host\nabc\n", b"", b"\xff\xfe"])
def test_a_crash_blocks_no_restart(run, monkeypatch, left):
    monkeypatch.setattr(writer, "PATIENCE_S", 0.05)
    (run / WRITER).write_bytes(left)
    os.utime(run / WRITER, (time.time() + 3600,) * 2)  # another host's clock
    train(GPT, *keeping(run))
    assert names(run) == ["iter_0000002", "iter_0000004", TRACKER]


@pytest.mark.parametrize(("beat_s", "when"), [(3600, 4), (0.02, 3)], ids=["at its save", "at once"])
def test_a_job_that_has_lost_the_folder_stops_and_changes_nothing(run, monkeypatch, beat_s, when):
    def take_over(engine):
        (run / WRITER).write_text("process 1 on other\nabc\n")
        wait_until(lambda: beat_s > 1 or noticed)

    noticed, look = [], Writer._look

    def looking(self):
        noticed.extend([1] if self.successor else [])
        return look(self)

    monkeypatch.setattr(Writer, "_look", looking)
    monkeypatch.setattr(writer, "BEAT_S", beat_s)
    before_step(monkeypatch, 3, take_over)
    with pytest.raises(UserError, match=r"in use by another job \(process 1 on other\)"):
        train(GPT, *keeping(run), "--save-retain-interval 100")
    assert names(run) == ["iter_0000002", TRACKER, WRITER] and "other" in (run / WRITER).read_text()
    assert run.with_suffix(".jsonl").read_text().count("\n") == when


def test_a_job_that_only_evaluates_is_not_requeued_for_a_paused_run(run):
    assert "unfinished" in names(run)
    train(GPT, *keeping(run), "--skip-train --eval-iters 1")
    assert names(run) == ["iter_0000002", TRACKER]


def test_a_job_with_the_wrong_schedule_takes_over_nothing(run):
    (run / WRITER).write_text("process 1 on paused\nabc\n")
    with pytest.raises(UserError, match="The schedule differs"):
        train(GPT, *keeping(run), "--lr 0.5")
    assert "paused" in (run / WRITER).read_text()


def test_a_removed_mark_comes_back(run, monkeypatch):
    before_step(monkeypatch, 3, lambda _: (run / WRITER).unlink() or wait_until((run / WRITER).exists, 10))
    train(GPT, *keeping(run))
    assert names(run) == ["iter_0000002", "iter_0000004", TRACKER]


@pytest.mark.parametrize("moment", ["start-up", "training"])
def test_what_another_job_has_saved_meanwhile_stays(run, monkeypatch, moment):
    def other_job_finishes(result):
        shutil.copytree(run / "iter_0000002", run / "iter_0000200")
        (run / WRITER).unlink(missing_ok=True)
        return result

    if moment == "training":
        before_step(monkeypatch, 3, other_job_finishes)
    else:
        find = checkpoints.find_origin
        monkeypatch.setattr(checkpoints, "find_origin", lambda config: other_job_finishes(find(config)))
    with pytest.raises(UserError, match="Another job has saved iter_0000200"):
        train(GPT, *keeping(run))
    assert [path.name for path in folder.listed(run)] == ["iter_0000002", "iter_0000200"]


def test_everything_that_moves_to_superseded_is_named(run, capsys):
    train(GPT, *keeping(run, 1))
    train(GPT, *keeping(run), "--ckpt-step 2")
    assert f"moved iter_0000003, iter_0000004 to {run}/superseded/1" in capsys.readouterr().err


@pytest.mark.slow
def test_real_jobs_live_frozen_and_woken(tmp_path):
    flags = ["--train-iters", 10**6, "--lr-decay-iters", 100, "--save-interval", 10**6, "--global-batch-size", 4]
    with job(tmp_path, 2, *flags, "--exit-interval", 2) as ranks:
        ranks.succeed()
    with job(tmp_path, 2, *flags) as first:
        wait_until(lambda: len(rows(tmp_path)) > 3)
        with job(tmp_path, 2, *flags) as second:
            assert f"in use by another job (process {first.ranks[0].pid} on" in second.fail()
        for rank in range(2):
            first.signal(rank, signal.SIGSTOP)
        with job(tmp_path, 2, *flags, "--exit-interval", 7) as third:
            third.succeed()
        (tmp_path / "save" / "save-now").touch()
        for rank in range(2):
            first.signal(rank, signal.SIGCONT)
        assert "Another job has saved iter_0000007" in first.fail()
    assert names(tmp_path / "save") == ["iter_0000002", "iter_0000007", TRACKER, "save-now", "unfinished"]
    assert len(curve(tmp_path)) >= 7


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_weights_that_an_update_has_spoilt_are_not_saved(tmp_path, mode):
    """With no epsilon, Adam divides 0 by 0 in the rows of tokens that it has not met. That step's loss is finite."""
    flags = (GPT, "--untie-embeddings-and-output-weights", *keeping(run := tmp_path / "run", 1), mode)
    train(*flags, "--exit-interval 3")
    good = tensors(run)
    with pytest.raises(UserError, match=r"iteration 4 .* embedding.weight holds a NaN.*good checkpoint is .*0003\."):
        train(*flags, "--adam-eps 0 --save-retain-interval 100")
    assert_same(tensors(run), good)
    assert names(run) == ["iter_0000001", "iter_0000002", "iter_0000003", TRACKER]


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_finite_weights_that_give_nan_replace_no_checkpoint(run, mode):
    with pytest.raises(UserError, match="The loss is nan at iteration 4"):
        train(GPT, *keeping(run, 1), mode, "--lr 1e25 --override-opt-param-scheduler --save-retain-interval 100")
    assert names(run) == ["iter_0000002", "iter_0000003", TRACKER]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nor_is_a_spoilt_moment(run, monkeypatch, value):
    step = Engine.step

    def spoiling(engine, *args):
        result = step(engine, *args)
        engine.state()["exp_avg"][-1].tensor.view(-1)[-1] = value
        return result

    monkeypatch.setattr(Engine, "step", spoiling)
    with pytest.raises(UserError, match=r"the optimizer's exp_avg of \S+ holds a NaN or an infinity on rank 0"):
        train(GPT, *keeping(run), "--non-persistent-save-interval 1")
    assert open_checkpoint(str(run)).progress["iteration"] == 2


def test_a_killed_save_is_cleared_before_anything_is_written(run, monkeypatch):
    (draft := run / "iter_0000004.aaaaaaaa.partial").mkdir()
    writes = []

    def audit(event, args):
        if writes is not None and event == "open" and str(args[0]).startswith(str(run)) and args[2] & os.O_CREAT:
            writes.append(draft.exists())

    sys.addaudithook(audit)
    train(GPT, *keeping(run))
    found, writes = writes, None  # a hook cannot be removed
    assert found and not any(found)


FULL_DISK = """
set -e
mount -t tmpfs -o size=600k none "$0"
"$@" --exit-interval 2
mkdir "$0/iter_0000004.aaaaaaaa.partial"
! cat /dev/zero >"$0/iter_0000004.aaaaaaaa.partial/rank_00000.safetensors"
"$@" >>"$0/log" 2>&1
ls "$0"
"""


@pytest.mark.slow
def test_a_restart_on_a_disk_that_a_killed_save_has_filled(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    command = [sys.executable, "-m", "megatron", *words(GPT, "--save", tmp_path, "--load", tmp_path)]
    script = ["unshare", "-rm", "bash", "-c", FULL_DISK, tmp_path, *command, "--save-interval", "2"]
    listing = subprocess.run(script, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    assert listing.split()[-4:] == ["iter_0000002", "iter_0000004", TRACKER, "log"]


def train_without_privileges(parent):
    header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, nothing) == 0  # root too is now bound by modes
    with pytest.raises(PermissionError):
        os.listdir(parent)
    train(GPT, *keeping(parent / "run"), "--exit-interval 2")
    (parent / "run/iter_0000002").rename(parent / "iter_0000002")
    train(GPT, "--load", parent / "iter_0000002", "--save", parent / "on", "--save-interval 2")


@pytest.mark.skipif(sys.platform != "linux", reason="drops Linux's capabilities")
def test_folders_under_a_parent_that_may_not_be_listed(tmp_path):
    (parent := tmp_path / "scratch").mkdir(0o311)  # to its owner, what mode 711 is to others
    try:
        run_ranks(1, train_without_privileges, parent)
    finally:
        parent.chmod(0o755)
    assert names(parent / "on") == ["iter_0000004", TRACKER]


def start_from_own_copy(folders):
    with pytest.raises(UserError, match="Rank 1 finds another checkpoint than rank 0"):
        train(GPT, "--pretrained-checkpoint", folders[dist.get_rank()])
    train(GPT, "--train-iters 2 --save-interval 2 --save", folders[dist.get_rank()].with_suffix(".own"))


@pytest.mark.slow
def test_nodes_with_their_own_weights_or_their_own_save_folder(run, tmp_path, capfd):
    """The two checkpoints have one run id and one iteration, as Megatron's and Hugging Face's always have."""
    shutil.copytree(run, other := tmp_path / "other")
    train(GPT, *keeping(run))
    train(GPT, *keeping(other), "--adam-beta1 0.5")
    assert not torch.equal(*(tensors(each)["weight", "final_norm.weight"] for each in (run, other)))
    run_ranks(2, start_from_own_copy, [run, other])
    assert "warning: --save on rank 1 does not seem to be rank 0's folder" in capfd.readouterr().err
