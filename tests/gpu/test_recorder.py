"""The stream of captures follows the work before it, and the work after it follows that stream."""

import gc

import torch

from domino.graphs import Recorder
from domino.link import Link


def recorder_and_zeros():
    device = torch.device("cuda", torch.cuda.current_device())
    torch.cuda.empty_cache()  # freeing memory later would wait for the device, and hide a missing wait
    return Recorder(Link(), device), torch.zeros(8, device=device)


def read_on_the_stream():
    recorder, x = recorder_and_zeros()
    x += 1
    with recorder.on_stream():
        return x.tolist()


def test_the_stream_sees_earlier_work(gpus):
    assert gpus.run(1, read_on_the_stream, order="side-first") == [[1] * 8]


def read_after_the_stream():
    recorder, x = recorder_and_zeros()
    with recorder.on_stream():
        x += 1
    return x.tolist()


def test_later_work_sees_the_streams(gpus):
    assert gpus.run(1, read_after_the_stream, order="side-last") == [[1] * 8]


def kept_by_the_allocator():
    recorder, _ = recorder_and_zeros()
    before = torch.cuda.memory_reserved()
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    with recorder.on_stream():
        return torch.cuda.memory_reserved() - before


def test_the_stream_gets_the_memory_that_the_default_stream_has_freed(gpus):
    assert gpus.run(1, kept_by_the_allocator) == [0]


def backward_beside_garbage():
    recorder, weight = recorder_and_zeros()
    weight.requires_grad_().grad = torch.zeros_like(weight)

    def work():
        (weight * 2).sum().backward()

    gc.disable()
    cycle = [weight * 3]  # its autograd graph was made on the default stream
    cycle.append(cycle)
    del cycle
    try:
        recorder.capture("backward", work, timed=False)
    finally:
        gc.enable()
    recorder.replay("backward")
    found = weight.grad.tolist()
    recorder.release()
    return found


def test_a_leftover_autograd_graph_does_not_spoil_a_capture(gpus):
    assert gpus.run(1, backward_beside_garbage) == [[2] * 8]
