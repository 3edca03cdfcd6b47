"""benchmarks/gpu.py's timed parts, shrunk. Their times mean nothing here."""

import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.gpu_parts import wire
from domino.group import Group
from tests.gpu.harness import visible_gpus


def timed_waits():
    group, x = Group(dist.group.WORLD, name="tp"), torch.ones(4, device="cuda")
    link = group.link
    link.muted = link.timed = True
    link.turn(0)
    graph = torch.cuda.CUDAGraph()
    with wire.emulated(link, 360, high_priority=True), link.taping(True) as tape, torch.cuda.graph(graph):
        group.all_reduce(x).wait()
    return len(tape.waits)


def test_a_graph_times_its_waits_for_the_emulated_link_as_for_a_real_one(gpus):
    assert gpus.run(2, timed_waits) == [1, 1]


def test_the_real_jobs_are_timed_as_graphs():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "--only", "domino-13b", "stage", "packed"]
    with visible_gpus(1):
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("is replayed") == done.stdout.count("360 GB/s: ms") == 3, done.stdout
