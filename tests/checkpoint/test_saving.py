"""The folder's protocol: what is kept, what is refused, and what is left after a failure at any step."""

import errno
import itertools
import json
import os
import posix
import random
import re
import shutil
import signal
import threading
import time
import uuid
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron.checkpoint import files, native, open_checkpoint, writer
from megatron.checkpoint.folder import TRACKER, SaveFolder
from megatron.checkpoint.saver import Saver
from megatron.errors import UserError
from megatron.parallel.host_group import HostGroup
from megatron.parallel.shards import Shard
from tests.checkpoint.runs import GPT, assert_same, curve, flip, keeping, names, tensors, train
from tests.trainer.jobs import Processes, wait_until


@pytest.fixture
def run(tmp_path):
    """A finished run, with checkpoints at 2 and 4."""
    train(GPT, *keeping(tmp_path / "run"))
    return tmp_path / "run"


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_retention_and_the_rolling_checkpoint(tmp_path, mode):
    run = tmp_path / "run"
    flags = (GPT, *keeping(run, 3), "--save-retain-interval 6 --non-persistent-save-interval 1 --train-iters 14", mode)
    train(*flags)
    assert names(run) == ["iter_0000006", "iter_0000012", "iter_0000014", TRACKER, "non_persistent"]
    assert names(run / "non_persistent") == [] and (run / TRACKER).read_text() == "14"


def test_a_run_resumes_from_its_one_rolling_checkpoint(tmp_path, monkeypatch):
    from megatron.engine.step import Engine

    flags, run, step = (GPT, "--train-iters 7 --non-persistent-save-interval 1"), tmp_path / "run", Engine.step
    train(*flags, *keeping(tmp_path / "whole", 3))

    def failing(engine, batches, iteration, rates):
        if iteration == 6:
            raise UserError("the node failed")
        return step(engine, batches, iteration, rates)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="the node failed"):
        patch.setattr(Engine, "step", failing)
        train(*flags, *keeping(run, 3))
    assert names(run / "non_persistent") == ["iter_0000005"] and (run / TRACKER).read_text() == "3"
    train(*flags, *keeping(run, 3))
    assert curve(run) == curve(tmp_path / "whole")


def test_an_untracked_checkpoint_is_resumed_and_an_unfinished_one_cleared(run):
    (run / TRACKER).write_bytes(b"\xef\xbb\xbf 2\r\n\r\n")
    shutil.copytree(run / "iter_0000004", run / "iter_0000006.0123abcd.partial")
    train(GPT, *keeping(run))
    assert len(curve(run)) == 4
    assert names(run) == ["iter_0000002", "iter_0000004", TRACKER] and (run / TRACKER).read_text() == "4"


def test_going_back_keeps_the_later_checkpoints_out_of_the_way(run):
    later = tensors(run)
    train(GPT, *keeping(run), "--ckpt-step 2 --exit-interval 3")
    assert open_checkpoint(str(run)).progress["iteration"] == 3
    assert_same(tensors(run / "superseded/1/iter_0000004"), later)


def test_another_runs_checkpoints_are_never_overwritten(run, tmp_path):
    before = tensors(run)
    train(GPT, *keeping(tmp_path / "other"), "--exit-interval 2")
    for start in [(), ("--load", run, "--finetune"), ("--load", tmp_path / "other")]:
        with pytest.raises(UserError, match="already holds iter_0000004, a checkpoint of another run"):
            train(GPT, "--save", run, "--save-interval 1", *start)
    assert_same(tensors(run), before)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


SHARD = "iter_0000004/rank_00000.safetensors"
HARMS = {
    "missing shard": (lambda run: (run / SHARD).unlink(), "rank_00000.safetensors: No such file"),
    "short shard": (lambda run: os.truncate(run / SHARD, 5000), "rank_00000.safetensors is damaged"),
    "flipped value": (
        lambda run: flip(run / SHARD, -5),
        "rank_00000.safetensors is damaged: the checksum of exp_avg_sq",
    ),
    "flipped header": (lambda run: flip(run / SHARD, 60), "rank_00000.safetensors is damaged"),
    "flipped length": (lambda run: flip(run / SHARD, 6), "rank_00000.safetensors is damaged"),
    "another iteration's shard": (
        lambda run: shutil.copy(run / SHARD.replace("4/", "2/"), run / SHARD),
        "rank_00000.safetensors is damaged, or is another checkpoint's",
    ),
    "flipped index": (lambda run: flip(run / "iter_0000004/pieces.json", 300), "pieces.json is damaged"),
    "no manifest": (lambda run: (run / "iter_0000004/checkpoint.json").unlink(), "checkpoint.json: No such file"),
    "empty manifest": (lambda run: os.truncate(run / "iter_0000004/checkpoint.json", 0), "checkpoint.json is damaged"),
    "edited manifest": (lambda run: edit(run / "iter_0000004/checkpoint.json", counters={}), "was edited"),
    "newer format": (lambda run: edit(run / "iter_0000004/checkpoint.json", version=99), "format version 99.*Upgrade"),
    "missing folder": (lambda run: shutil.rmtree(run / "iter_0000004"), "names iter_0000004, which is not there"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_refused_with_the_last_good_checkpoint(run, harm):
    damage, message = HARMS[harm]
    wanted = tensors(run)
    damage(run)
    with pytest.raises(UserError, match=f"{message}.*last good checkpoint is .*iter_0000002.*--ckpt-step 2"):
        train(GPT, *keeping(run))
    train(GPT, *keeping(run), "--ckpt-step 2")
    assert_same(tensors(run), wanted)


def test_a_stale_listing_does_not_fail_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(type(tmp_path), "glob", lambda self, pattern: iter(()))
    train(GPT, *keeping(tmp_path), "--exit-interval 2")
    assert open_checkpoint(str(tmp_path)).progress["iteration"] == 2


def test_a_checkpoint_that_lacks_a_file_is_not_called_good(run):
    for shard in (SHARD, SHARD.replace("4/", "2/")):
        (run / shard).unlink()
    with pytest.raises(UserError, match=r"No such file.*no good checkpoint beside it"):
        train(GPT, *keeping(run))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (TRACKER, "must hold an iteration"),
        ("iter_0000010/mp_rank_00/model_optim_rng.pt", "may be unfinished"),
        ("global_step10/mp_rank_00_model_states.pt", "holds global_step10"),
        ("model.safetensors", "neither"),
    ],
)
def test_no_run_starts_afresh_over_what_it_cannot_read(tmp_path, file, message):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("")
    with pytest.raises(UserError, match=message):
        train(GPT, "--load", tmp_path)


def test_a_save_folder_that_cannot_be_made_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write to --save"):
        train(GPT, "--save", tmp_path / "file/run", "--save-interval 1")


def saver_at(root, background=False, retain=None):
    """A saver that goes on from whatever `root` holds, and that iteration."""
    writer.PATIENCE_S = 0.01  # no job that these tests restart after is alive
    source = open_checkpoint(str(root))
    iteration, peers = source.progress["iteration"] if source else 0, HostGroup(timedelta(seconds=60), root=0)
    run_id = peers.together(lambda: None, lambda _: source.run_id if source else uuid.uuid4().hex)
    start_id = peers.together(lambda: None, lambda _: uuid.uuid4().hex)
    return Saver(
        SaveFolder(root, run_id, source and source.path, iteration, start_id), peers, background, retain
    ), iteration


def save(saver, values, iteration, lasting=True):
    """Saves a tensor whose entries all equal the iteration. Each rank holds one row."""
    shard = Shard("w", (dist.get_world_size(), values.numel()), (dist.get_rank(), 0), values.fill_(iteration)[None])
    progress = {"iteration": iteration}
    description = native.Description(
        run_id=saver.folder.run_id, flags={}, progress=progress, counters={}, data={}, tokenizer={}
    )
    saver.save({"weight": [shard]}, description, iteration, lasting)


def whole_iteration(root):
    """The iteration that a restart would get, having read every byte of it."""
    iteration = open_checkpoint(str(root)).progress["iteration"]
    assert (tensors(root)["weight", "w"] == iteration).all()
    return iteration


def fill_the_disk(root, background):
    saver, _ = saver_at(root, background, retain=100)
    save(saver, torch.empty(10), 1)
    saver.wait()
    write = files.write_tensors

    def full(path, entries, checksums):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    files.write_tensors = full if dist.get_rank() == 1 else write
    try:
        with pytest.raises(UserError) as caught:
            save(saver, torch.empty(10), 2)
            for _ in range(100_000):
                saver.poll()
    finally:
        files.write_tensors = write
        saver.close()
    return str(caught.value)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_on_one_rank_fails_on_all_and_keeps_the_last_checkpoint(on_ranks, tmp_path, background):
    for message in on_ranks(2, fill_the_disk, tmp_path, background):
        assert "No space left on device on rank 1" in message and message.endswith("iter_0000001.")
    assert names(tmp_path) == ["iter_0000001", TRACKER] and whole_iteration(tmp_path) == 1


def train_beside_a_stalled_disk(root):
    saver, _ = saver_at(root, background=True)
    release, write, values = threading.Event(), files.write_tensors, torch.empty(10)
    files.write_tensors = lambda *args, **options: release.wait(60) and write(*args, **options)
    try:
        save(saver, values, 1)
        saver.poll()
        values.fill_(-1)
        assert open_checkpoint(str(root)) is None
        dist.barrier()
        release.set()
        saver.wait()
    finally:
        files.write_tensors = write


def test_a_background_save_waits_for_no_disk_and_keeps_its_own_copy(on_ranks, tmp_path):
    on_ranks(2, train_beside_a_stalled_disk, tmp_path)
    assert whole_iteration(tmp_path) == 1


def snapshots_at_every_step(root):
    """Copies the folder before each change to it, which is all that a kill could leave."""
    saver, _ = saver_at(root / "run", retain=100)
    save(saver, torch.empty(10), 1)
    finished, taken, log = 1, [], []
    real = {name: getattr(posix, name) for name in ("rename", "replace", "unlink", "rmdir", "fsync")}

    def watched(name):
        def call(*args, **kwargs):
            taken.append((shutil.copytree(root / "run", root / str(len(taken))), finished))
            target = os.readlink(f"/proc/self/fd/{args[0]}") if name == "fsync" else args[-1]
            log.append((name, re.sub(r"\.([0-9a-f]{8})+\.", ".", Path(target).name)))
            return real[name](*args, **kwargs)

        return call

    vars(os).update({name: watched(name) for name in real})
    try:
        for iteration, lasting in [(2, False), (3, False), (4, True)]:
            save(saver, torch.empty(10), iteration, lasting)
            finished = iteration
            saver.poll()
    finally:
        vars(os).update(real)
    saver.close()
    for copy, done in taken:
        assert whole_iteration(copy) >= done
        resumed, iteration = saver_at(copy)
        save(resumed, torch.empty(10), iteration + 1)
        resumed.close()
        assert whole_iteration(copy) == iteration + 1 and not list(copy.glob("**/iter_*.partial"))
    return log


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="names a descriptor's file through /proc")
def test_every_step_of_a_save_leaves_a_whole_checkpoint_and_is_durable_in_order(on_ranks, tmp_path):
    (log,) = on_ranks(1, snapshots_at_every_step, tmp_path)
    order = [
        ("fsync", "rank_00000.safetensors"),
        ("fsync", ".checkpoint.json.draft"),
        ("rename", "iter_0000004"),
        ("fsync", "run"),
        ("replace", TRACKER),
        ("rename", "iter_0000001.partial"),
    ]
    rest = iter(log[log.index(("rename", "iter_0000002.partial")) :])
    assert all(step in rest for step in order), log


def save_forever(root, background):
    dist.init_process_group("gloo")
    saver, start = saver_at(root, background, retain=1000)
    values = torch.empty(2_000_000)
    for iteration in itertools.count(start + 1):
        save(saver, values, iteration, lasting=iteration % 3 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True])
def test_sigkill_at_random_moments_loses_no_finished_checkpoint(tmp_path, background):
    chance, root, interrupted = random.Random(background), tmp_path / "run", 0
    for _ in range(20):
        with Processes(tmp_path / "logs", 2, save_forever, root, background) as job:
            wait_until(lambda: "saved iteration" in job.output)
            time.sleep(chance.uniform(0, 0.3))
            for rank in chance.sample(range(2), 2):
                job.signal(rank, signal.SIGKILL)
            job.wait()
            finished = int(job.output.rsplit("saved iteration ", 1)[1].split()[0])
        interrupted += any(root.glob("**/iter_*.partial"))
        assert whole_iteration(root) >= finished
    assert interrupted, "no kill came during a save"
