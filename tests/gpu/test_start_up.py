"""What start-up and the self-check do on GPUs, and what a failed capture leaves behind."""

import warnings
from unittest import mock

import pytest
import torch

from domino.graphs import Recorder
from domino.link import Link
from megatron.model.kernels import fused_failure
from megatron.parallel.mesh import Mesh
from megatron.tools.selfcheck import results
from megatron.tools.selfcheck.compare import LLAMA, Case


def own_device():
    return torch.device("cuda", torch.cuda.current_device())


def bytes_left_by_a_failed_capture():
    recorder, side = Recorder(Link(), own_device()), torch.cuda.Stream()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()

    def work():
        torch.empty(2**28, dtype=torch.uint8, device="cuda")
        side.wait_stream(torch.cuda.current_stream())  # as a collective in flight, which fails the capture's end too
        with torch.cuda.stream(side):
            torch.zeros(1, device="cuda")
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError) as kept:  # its traceback holds the graph
        recorder.capture("graph", work, timed=False)
    recorder.release()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() - before, kept.type


def test_a_failed_capture_gives_its_memory_back(gpus):
    ((left, _),) = gpus.run(1, bytes_left_by_a_failed_capture)
    assert left < 2**24


def warnings_of_making_groups(case):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mesh = Mesh(case.config, own_device())
    assert mesh.options("tp") is not None
    mesh.close()
    return [str(each.message) for each in caught]


def test_groups_with_options_are_made_without_a_warning(gpus):
    assert gpus.run(2, warnings_of_making_groups, Case(2, "--tensor-model-parallel-size 2", precision="")) == [[], []]


def failure_at_full_length(flags):
    """As on a real GPU, where the check has more tokens than in the interpreter."""
    with mock.patch("megatron.model.kernel_check.BRIEF_LENGTH", 256):
        return fused_failure(Case(2, f"{results.MODEL} {flags}", precision="").config, own_device(), rank=1)


@pytest.mark.parametrize(
    "flags",
    [
        f"{LLAMA} --bf16 --tensor-model-parallel-size 2 --fp8-format hybrid --qk-layernorm",
        "--fp16 --hidden-dropout 0.1 --num-experts 5 --expert-model-parallel-size 2",
        f"{results.LAYERS['DeepSeek-V3']} --tensor-model-parallel-size 2 --hidden-size 2048",
    ],
    ids=["fp8", "experts", "latent"],
)
def test_the_fused_kernels_pass_their_check(gpus, flags):
    assert gpus.run(1, failure_at_full_length, flags) == [None]
