"""The simulator notices CUDA's classic mistakes. Each case runs as it should be written, and then with its mistake."""

import pytest
import torch
import torch.distributed as dist

from tests.ranks import RankFailed
from tests.simulated_gpu import device


def wait_between_streams(right):
    x, side = torch.zeros(8, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(20):
        x += 1
    if right:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = x.clone()
    torch.cuda.synchronize()
    return y[0].item() == 20


def reuse_of_memory(right):
    """`x` is the only large tensor that comes and goes, so the next one takes its place, whatever ran before."""
    torch.cuda.empty_cache()
    x, y, side = torch.ones(2**20, device="cuda"), torch.zeros(8, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(20):
            y += x[:8]
    if right:
        x.record_stream(side)
    del x
    torch.full((2**20,), 5.0, device="cuda")
    torch.cuda.synchronize()
    return y[0].item() == 20


def input_of_a_graph(right):
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 2
    (x if right else x.clone()).fill_(3)
    graph.replay()
    return y[0].item() == 6


def wait_for_a_collective(right):
    x = torch.ones(8, device="cuda")
    work = dist.all_reduce(x, async_op=True)
    if right:
        work.wait()
    y = x.clone()
    work.wait()
    return y[0].item() == 2


def wait_for_a_copy_to_the_host(right):
    host = torch.zeros(8, pin_memory=True)
    host.copy_(torch.ones(8, device="cuda"), non_blocking=True)
    if right:
        torch.cuda.current_stream().synchronize()
    seen = host[0].item()
    torch.cuda.synchronize()
    return seen == 1


@pytest.mark.parametrize(
    ("case", "order"),
    [
        (wait_between_streams, "side-first"),
        (reuse_of_memory, "side-last"),
        (input_of_a_graph, "random"),
        (wait_for_a_collective, "links-last"),
        (wait_for_a_copy_to_the_host, "random"),
    ],
)
def test_a_mistake_gives_wrong_numbers(gpus, case, order):
    for each in device.ORDERS:
        assert gpus.run(2, case, True, order=each) == [True, True]
    assert gpus.run(2, case, False, order=order) == [False, False]


def read_in_a_capture():
    x = torch.ones(8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x[0].item()


def unjoined_stream():
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x += 1


def unequal_sizes():
    dist.all_reduce(torch.ones(1 + dist.get_rank(), device="cuda"))


def group_ends_before_its_graph():
    x, graph, group = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph(), dist.new_group()
    dist.all_reduce(x, group=group)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(x, group=group)
    dist.destroy_process_group(group)


@pytest.mark.parametrize(
    ("world", "case", "words"),
    [
        (1, read_in_a_capture, "the host waits for a capturing stream"),
        (1, unjoined_stream, "a capture has unjoined work"),
        (2, unequal_sizes, "is in all-reduce of"),
        (2, group_ends_before_its_graph, "a graph still holds a communicator"),
    ],
)
def test_an_illegal_call_fails(gpus, capfd, world, case, words):
    with type(gpus)() as own, pytest.raises(RankFailed):
        own.run(world, case)
    assert words in capfd.readouterr().err


def counted():
    x, graph = torch.ones(2**18, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
        x *= 2
    with device.counting() as counts:
        held = torch.cuda.memory_allocated()
        graph.replay()
        dist.all_reduce(x)
        value = (x + 1)[0].item()
    return value, counts, held


def test_the_counts_are_those_of_the_calls(gpus):
    value, counts, held = gpus.run(2, counted)[0]
    assert value == 9 and counts["peak_bytes"] == held + 2**20
    assert [counts[name] for name in (*device.LAUNCHES, "launches", "host_waits")] == [1, 1, 1, 1, 4, 1]
