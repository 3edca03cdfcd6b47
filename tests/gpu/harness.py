"""Runs functions and training jobs on simulated GPUs. Tests get it as the fixture `gpus`.

    def body(scale):                              # at module level, so that it can be pickled
        return (torch.ones(1, device="cuda") * scale * dist.get_rank()).item()

    assert gpus.run(2, body, 10, order="links-last") == [0, 10]
    gpus.assert_graphs_match_eager(2, f"{JOB} --tensor-model-parallel-size 2 --input-split-dim seq")

The ranks of each world size serve all tests, until one fails. Their default process group is NCCL's. pytest's own
process sees no GPU.
"""

import contextlib
import gc
import io
import json
import os
import shlex
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.parallel.mesh import Mesh
from megatron.tools.selfcheck.compare import LLAMA, run_engine
from megatron.trainer.main import train
from tests.parallel.exact import assert_match
from tests.ranks import CONTEXT, TIMEOUT_S, Ranks
from tests.simulated_gpu import device

# torch._dynamo is left out, since it asks how many GPUs there are, and all ranks would keep that answer.
CONTEXT.set_forkserver_preload(
    [
        "tests.gpu.harness",
        "torch.fx.experimental.symbolic_shapes",
        "triton.experimental.gluon",
        "megatron.trainer.session",
        "tests.simulated_gpu.operators",
        "tests.simulated_gpu.triton_launches",
    ]
)

# Three steps of four micro-batches in all, with evaluation. A test's own flags come later, and win.
GPT = """--num-layers 2 --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 96 --seq-length 16
    --max-position-embeddings 16 --mock-data --tokenizer-type NullTokenizer --vocab-size 255 --micro-batch-size 2
    --global-batch-size 8 --train-iters 3 --lr 3e-3 --init-method-std 0.15 --hidden-dropout 0 --attention-dropout 0
    --eval-iters 1 --eval-interval 2 --log-interval 1"""
JOB = f"{GPT} {LLAMA} --group-query-attention --num-query-groups 2"


@dataclass
class Run:
    """What a training job did."""

    rows: list[dict]  # of its metrics file
    output: str  # what its ranks printed, rank 0 first
    counts: list[Counter]  # each rank's, from `device.counting`

    @property
    def curve(self):
        """Each iteration's loss and gradient norm, and each evaluation's loss."""
        return {
            f"{name} at {row['iteration']}": value
            for row in self.rows
            for name, value in row.items()
            if name.endswith("loss") or name == "grad_norm"
        }

    @property
    def chosen_split(self):
        """The flags that name what the job has chosen by timing, or nothing if it has timed nothing."""
        chosen = self.output.partition("--input-split-dim auto: ")[2].partition(" (")[0]
        if not chosen:
            return ""
        dim = chosen.replace(",", " ").split()[0].replace("unsplit", "none")
        return f"--input-split-dim {dim} --pair-micro-batches {'on' if 'paired' in chosen else 'off'}"

    @property
    def replayed(self):
        return all(counts["replays"] for counts in self.counts) and "CUDA graphs: off" not in self.output


class Gpus(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._ranks, self._cpu_runs = {}, {}

    def run(self, world, fn, *args, order="random", seed=0):
        """Calls `fn(*args)` on each rank, and returns the results. `order` is one of `device.ORDERS`."""
        return self._ranks_for(world, on_gpus=True).run(_in_order, order, seed, fn, args)

    def on_mesh(self, fn, case, *args, **order):
        """Calls `fn(case, mesh, *args)` on each of the ranks of a self-check's `Case`."""
        return self.run(case.world, _on_mesh, fn, case, args, **order)

    def train(self, world, flags, recipe=None, **order):
        """Runs the trainer with these flags, and returns the `Run`."""
        run = _train_with(lambda *call: self.run(world, *call, **order), flags, recipe)
        assert not any(counts["live_graphs"] > 0 for counts in run.counts), "a graph has outlived its job"
        if run.replayed:
            assert not any(counts["captured_pageable_copies"] for counts in run.counts), "a graph reads host memory"
        return run

    def train_on_cpus(self, world, flags):
        if (world, flags) not in self._cpu_runs:
            self._cpu_runs[world, flags] = _train_with(self._ranks_for(world, on_gpus=False).run, flags, None)
        return self._cpu_runs[world, flags]

    def assert_graphs_match_eager(self, world, flags, **order):
        """The job is replayed, and gives the bits of its eager run. Returns both runs, the replayed one first."""
        replayed = self.train(world, flags, **order)
        assert replayed.replayed, replayed.output
        eager = self.train(world, f"{flags} --cuda-graphs off", **order)
        assert_same_curve(replayed, eager, 0)
        return replayed, eager

    def assert_matches_cpus(self, world, flags, tolerance=2e-5, **order):
        """The job gives the curve that PyTorch's kernels give on CPUs. Returns its run on the GPUs."""
        run = self.train(world, flags, **order)
        assert_same_curve(run, self.train_on_cpus(world, f"{flags} --fused-kernels off"), tolerance)
        return run

    def assert_exact(self, case, **order):
        """Losses, gradients and weights match the one-process oracle in float64. Returns each rank's `Outcome`."""
        outcomes = self.on_mesh(run_engine, case, **order)
        assert_match(case, outcomes)
        return outcomes

    def _ranks_for(self, world, on_gpus):
        key = world, on_gpus
        if key not in self._ranks or self._ranks[key].closed:
            with visible_gpus(world if on_gpus else 0):
                ranks = self._ranks[key] = self.enter_context(Ranks(world))
            if on_gpus:
                ranks.run(_change_to_nccl, ranks.folder.name)
        return self._ranks[key]


def visible_gpus(count):
    """Processes that start within this context see so many simulated GPUs."""
    return mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=",".join(map(str, range(count))))


def assert_same_curve(found, expected, tolerance):
    assert expected.curve and None not in expected.curve.values(), expected.output
    if found.curve != pytest.approx(expected.curve, rel=tolerance, abs=0):
        lines = [f"{name}: {found.curve.get(name)}, expected {value}" for name, value in expected.curve.items()]
        raise AssertionError("\n".join([f"The curves differ by more than {tolerance}.", *lines, found.output]))


def _change_to_nccl(folder):
    rank, world = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    torch.cuda.set_device(rank)
    meeting = f"file://{folder}/nccl"
    dist.init_process_group("nccl", meeting, timedelta(seconds=TIMEOUT_S), world_size=world, rank=rank)


def _in_order(order, seed, fn, args):
    device.set_order(order, seed)
    with mock.patch.dict(os.environ):  # the trainer sets CUDA's and NCCL's variables
        result = fn(*args)
    torch.cuda.synchronize()
    gc.collect()  # the next test starts without this one's memory and groups
    return result


def _on_mesh(fn, case, args):
    mesh = Mesh(case.config, torch.device("cuda", torch.cuda.current_device()))
    result = fn(case, mesh, *args)
    dist.barrier(device_ids=[mesh.device.index])  # no rank may close a connection that another still reads
    mesh.close()
    return result


def _train_with(run, flags, recipe):
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        outputs, counts = zip(*run(_train, [*shlex.split(flags), "--metrics-file", str(metrics)], recipe))
        return Run([json.loads(line) for line in metrics.read_text().splitlines()], "".join(outputs), list(counts))


class _Copied(io.StringIO):
    """Keeps what is printed, and passes it on at once, since a failed job may end its process."""

    def write(self, text):
        sys.__stderr__.write(text)
        return super().write(text)


def _train(argv, recipe):
    counting = device.counting() if torch.cuda.is_initialized() else contextlib.nullcontext(Counter())
    output = _Copied()
    with counting as counts, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        train(argv, recipe=recipe)
    return output.getvalue(), counts
