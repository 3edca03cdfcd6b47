"""benchmarks/gpu.py's timed parts, shrunk. Their times mean nothing here."""

import torch
import torch.distributed as dist

from benchmarks.gpu_parts import wire
from domino.group import Group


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
