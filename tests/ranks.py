"""Runs a function on several real processes that share a gloo process group.

    def body(scale):                      # at module level, so that it can be pickled
        return dist.get_rank() * scale

    assert run_ranks(2, body, 10) == [0, 10]

Ranks fork from a server that has imported torch and the trainer, so they start in a fraction of a second. They get
the caller's environment, working directory, stdout and stderr, and the variables that torchrun would set. `Ranks` keeps
the processes for several calls.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing import connection, reduction

CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = ["torch._dynamo", "pytest", "megatron.trainer.session", "megatron.trainer.main"]
# These take seconds to import, so the server has them too if the collected tests do.
PRELOADED_IF_USED = ["peft", "transformers.modeling_utils", "domino.models", "torch.distributed.checkpoint.state_dict"]
CONTEXT.set_forkserver_preload(PRELOADED)
TIMEOUT_S = 300


def preload_what_is_used():
    """A rank gets the caller's environment only after these imports, so the hub's client does not see it."""
    CONTEXT.set_forkserver_preload(PRELOADED + [name for name in PRELOADED_IF_USED if name in sys.modules])


def skip_disk_waits():
    """No test cuts the power, so none needs its thousands of small files on the disk before it goes on."""
    os.fsync = os.fstat


def prepare_rank(environment):
    """Sets up a process that the server has just forked."""
    import torch

    os.environ.clear()
    os.environ.update(environment)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    skip_disk_waits()
    gc.freeze()  # a collection would otherwise copy every page that is shared with the server


class RankFailed(AssertionError):
    """A rank raised, died or ran out of time. The text holds its traceback."""


def run_ranks(world, fn, *args, timeout=TIMEOUT_S):
    """Calls `fn(*args)` on `world` new ranks, and returns their results in rank order."""
    with Ranks(world, timeout) as ranks:
        return ranks.run(fn, *args)


class Ranks:
    """`world` processes that serve calls until closed. A failed call closes them: their groups may be out of step."""

    def __init__(self, world, timeout=TIMEOUT_S):
        self.world, self.timeout = world, timeout
        self.folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self.processes, self.pipes = [], []
        for rank in range(world):
            ours, theirs = CONTEXT.Pipe()
            args = (rank, world, self.folder.name, dict(os.environ), timeout, theirs)
            process = CONTEXT.Process(target=_serve, args=args)
            process.start()
            theirs.close()
            for stream in (1, 2):
                reduction.send_handle(ours, stream, process.pid)
            self.processes.append(process)
            self.pipes.append(ours)

    @property
    def closed(self):
        return not self.processes

    def run(self, fn, *args):
        try:
            # Plain pickle copies tensors. The pipe's own would share them, and that memory dies with the rank.
            call = pickle.dumps((fn, args))
            for pipe in self.pipes:
                pipe.send_bytes(call)
            return self._collect()
        except BaseException:
            self.close()
            raise

    def _collect(self):
        results, failures = {}, {}
        waiting = dict(zip(self.pipes, range(self.world)))
        deadline = time.monotonic() + self.timeout
        while waiting and (ready := connection.wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, value = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionResetError):
                    self.processes[rank].join(5)
                    succeeded, value = False, f"died with exit code {self.processes[rank].exitcode}"
                (results if succeeded else failures)[rank] = value
            if failures:  # the others may be waiting for the failed rank in a collective
                deadline = min(deadline, time.monotonic() + 0.5)
        if failures:
            raise RankFailed("\n".join(f"rank {rank} of {self.world}: {text}" for rank, text in failures.items()))
        if waiting:
            raise RankFailed(f"ranks {sorted(waiting.values())} of {self.world} took more than {self.timeout} s")
        return [results[rank] for rank in range(self.world)]

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes):
            process.join()
            pipe.close()
        self.processes, self.pipes = [], []
        self.folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _serve(rank, world, folder, environment, timeout, pipe):
    import torch.distributed as dist

    for stream in (1, 2):
        handle = reduction.recv_handle(pipe)
        os.dup2(handle, stream)
        os.close(handle)
    prepare_rank(environment)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")  # the flight recorder takes a stack trace at each collective
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world, timeout=timedelta(seconds=timeout)
    )
    while True:
        try:
            call = pipe.recv_bytes()
        except EOFError:  # the caller is gone
            return
        try:
            fn, args = pickle.loads(call)
            reply = pickle.dumps((True, fn(*args)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        sys.stdout.flush()
        sys.stderr.flush()
        pipe.send_bytes(reply)
