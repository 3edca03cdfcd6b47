"""2,000 steps on 4 ranks, with 10 kills at random moments and another layout for the second half."""

import json
import os
import random
import signal
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest

from tests.trainer.jobs import TP2, curve, job, wait_until

STEPS, KILLS, SEED = 2000, 10, 0
COMMON = ["--train-iters", STEPS, "--global-batch-size", 4, "--lr", 1e-3, "--log-interval", 100, "--async-save"]
COMMON += ["--save-interval", 500, "--non-persistent-save-interval", 20, "--exit-interval", STEPS // 2]
COMMON += ["--eval-iters", 1, "--eval-interval", 50, "--check-weight-hash-across-dp-replicas-interval", 100]
LAYOUTS = [TP2, ["--pipeline-model-parallel-size", 2, "--zero-stage", 3]]
WARM_STEPS = 100  # an allocator grows for a while, and the first save and evaluation start their threads


def sample(folder, engine, iteration):
    if iteration % 10 == 0:
        own = Path("/proc/self")
        resident = int((own / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        counts = [len(os.listdir(own / name)) for name in ("task", "fd")]
        with open(folder / f"samples-{engine.mesh.rank}", "a") as file:
            file.write(json.dumps([os.getpid(), iteration, resident, *counts]) + "\n")


def samples(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def reached(folder, ranks, iteration):
    assert all(process.is_alive() for process in ranks.ranks), ranks.output
    return any(pid == ranks.ranks[0].pid and at >= iteration for pid, at, *_ in samples(folder / "samples-0")[-1:])


def assert_flat(folder, least_steps):
    lives = defaultdict(list)
    for path in folder.glob("samples-*"):
        for pid, *values in samples(path):
            lives[pid].append(values)
    long = [life[WARM_STEPS // 10 :] for life in lives.values() if len(life) * 10 >= least_steps]
    assert len(long) >= 4
    for life in long:
        early, late = life[: len(life) // 3], life[-(len(life) // 3) :]
        # The least of several samples, since a background save holds a thread and some files for a moment.
        memory, threads, files = (min(each[i] for each in late) - min(each[i] for each in early) for i in (1, 2, 3))
        assert memory < 2 * 2**20 and threads <= 0 and files <= 0, life


@pytest.mark.slow
def test_soak(tmp_path, monkeypatch):
    # PyTorch's ring of recent collectives is bounded, but takes hundreds of steps to fill, which looks like a leak.
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    whole, broken, draw = tmp_path / "whole", tmp_path / "broken", random.Random(SEED)
    with job(whole, 4, *COMMON, *LAYOUTS[0], fault=partial(sample, whole)) as ranks:
        ranks.succeed(3000)
    assert_flat(whole, STEPS // 2)

    for half, layout in enumerate(LAYOUTS):
        start = partial(job, broken, 4, *COMMON, *layout, fault=partial(sample, broken))
        # Kills come early in each half, which leaves a long last stretch to show any growth.
        for moment in sorted(draw.sample(range(30, STEPS // 4), KILLS // 2)):
            with start() as ranks:
                wait_until(partial(reached, broken, ranks, half * STEPS // 2 + moment), 3000)
                time.sleep(draw.uniform(0, 0.2))
                ranks.signal(victim := draw.randrange(4), signal.SIGKILL)
                assert ranks.fail().startswith(f"error: rank {victim} on ")
        with start() as ranks:
            ranks.succeed(3000)
        if half == 0:
            assert curve(broken) == curve(whole)

    assert sorted(curve(broken)) == list(range(1, STEPS + 1))
    assert_flat(broken, STEPS // 5)
    left = {path.name for path in (broken / "save").iterdir() if not path.is_dir() or any(path.iterdir())}
    assert left == {"latest_checkpointed_iteration.txt", *(f"iter_{n:07d}" for n in range(500, STEPS + 1, 500))}
