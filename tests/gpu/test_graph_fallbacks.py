"""When graphs cannot be used on some rank, all ranks run eagerly, and one line says why."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron.api import Block, Recipe
from tests.gpu.harness import JOB, assert_same_curve
from tests.parallel.exact import CP, TP

SHORT = f"{JOB} --num-layers 1 --train-iters 2 --global-batch-size 4"
ON = "--cuda-graphs on"


def lines_on_graphs(run):
    return [line for line in run.output.splitlines() if "CUDA graphs:" in line]


def captures_on_rank_1():
    return torch.cuda.is_current_stream_capturing() and dist.get_rank() == 1


def plain(losses, normalisers, labels):
    return losses


def runs_out_of_memory(losses, normalisers, labels):
    if captures_on_rank_1():
        raise torch.OutOfMemoryError("CUDA out of memory.\nMore.")
    return losses


def reads_the_device(losses, normalisers, labels):
    if dist.get_rank() == 1:
        losses.sum().item()
    return losses


def differs_in_a_graph(losses, normalisers, labels):
    return losses * 2 if captures_on_rank_1() else losses


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (runs_out_of_memory, "on rank 1, the capture failed (OutOfMemoryError: CUDA out of memory)."),
        (reads_the_device, "on rank 1, the capture failed"),
        (differs_in_a_graph, "differs from an eager pass's"),
    ],
)
def test_trouble_on_one_rank_ends_in_eager_passes_on_all(gpus, loss, words):
    flags = f"{SHORT} {CP} 2 --input-split-dim seq --zero-stage 1 --hidden-dropout 0.2"
    run = gpus.train(2, f"{flags} {ON}", Recipe(loss=loss))
    (line,) = lines_on_graphs(run)
    assert line.startswith("warning: CUDA graphs: off, since") and words in line
    assert_same_curve(run, gpus.train(2, f"{flags} --cuda-graphs off", Recipe(loss=plain)), 0)


HELD = []


def fill_rank_1(full):
    """The simulated device's memory costs nothing until it is written."""
    HELD.clear()
    torch.cuda.empty_cache()
    if full and dist.get_rank() == 1:
        HELD.append(torch.empty(torch.cuda.mem_get_info()[0] - 250 * 2**20, dtype=torch.uint8, device="cuda"))


def test_graphs_give_way_when_they_would_leave_too_little_memory(gpus):
    gpus.run(2, fill_rank_1, True)
    try:
        run = gpus.train(2, SHORT)
    finally:
        gpus.run(2, fill_rank_1, False)
    (line,) = lines_on_graphs(run)
    assert "on rank 1, they would leave too little memory" in line
    assert_same_curve(run, gpus.train(2, f"{SHORT} --cuda-graphs off"), 0)


def captures_slices_only(losses, normalisers, labels):
    if torch.cuda.is_current_stream_capturing() and losses.numel() == 2 * 16:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return losses


def test_a_split_that_cannot_be_captured_leaves_the_others_their_graphs(gpus):
    run = gpus.train(2, f"{SHORT} {TP} 2 {ON} --input-split-dim auto", Recipe(loss=captures_slices_only))
    lines = "\n".join(lines_on_graphs(run))
    assert "the capture failed" in lines and "is replayed" in lines and "--input-split-dim auto:" in run.output


class Dropping(Block):
    def forward(self, x, context):
        return x + F.dropout((yield from super().forward(x, context)) - x)


class Passing(Block):
    def forward(self, x, context):
        return (yield from super().forward(x, context))


@pytest.mark.parametrize(
    ("more", "block", "words"),
    [
        ("", Dropping, "off, since a replay would skip your block's or loss's Python"),
        ("--enable-cuda-graph", Dropping, "would skip your block's"),
        (ON, Dropping, "your code draws random numbers in layers.0"),
        (f"{ON} --hidden-dropout 0.1", Passing, "each micro-batch is replayed"),
        ("--cuda-graphs off", Passing, None),
    ],
)
def test_one_line_says_whether_a_job_with_its_own_block_is_replayed(gpus, more, block, words):
    run = gpus.train(1, f"{SHORT} --eval-iters 0 {more}", Recipe(block=block))
    assert [words in line for line in lines_on_graphs(run)] == ([True] if words else [])
    assert run.replayed == (words is not None and "is replayed" in words)
