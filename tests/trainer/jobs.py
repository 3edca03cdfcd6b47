"""Small jobs on real processes, started with no launcher, so that rank 0 hosts the store and nothing cleans up."""

import json
import os
import secrets
import shlex
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.ranks import CONTEXT, prepare_rank

TINY = shlex.split(
    "--num-layers 2 --hidden-size 16 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8 "
    "--micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 0.01 --lr-warmup-iters 2 --log-interval 1 "
    "--mock-data --tokenizer-type NullTokenizer --vocab-size 50 --make-vocab-size-divisible-by 8 --eval-iters 0"
)
TP2 = ["--tensor-model-parallel-size", "2"]


def flags(folder, *more):
    """A job that keeps its metrics and checkpoints in `folder`, and resumes from them."""
    files = ["--metrics-file", folder / "metrics.jsonl", "--save", folder / "save", "--load", folder / "save"]
    return [*TINY, *map(str, [*files, "--save-interval", 2, *more])]


def rows(folder, key="loss"):
    path = Path(folder) / "metrics.jsonl"
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, whole) if key in row]


def curve(folder):
    """Each iteration's loss and gradient norm. An iteration that a restart repeated must have repeated exactly."""
    found = {}
    for row in rows(folder):
        point = row["loss"], row["grad_norm"], row["lr"], row["consumed_samples"]
        assert found.setdefault(row["iteration"], point) == point, f"iteration {row['iteration']} did not repeat"
    return found


def free_port():
    """Below the range that the kernel hands out, where another process could get it before rank 0 has started."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 10000 + secrets.randbelow(10000))) as server:
            return server.getsockname()[1]


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.05)


class Processes:
    """Calls `body(*args)` on each rank, as a command would. All their output goes to one file."""

    def __init__(self, folder, world, body, *args):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.log = Path(folder) / f"log-{time.monotonic_ns()}"
        self.log.touch()
        env = os.environ | {"WORLD_SIZE": str(world), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.ranks = [
            CONTEXT.Process(target=_rank, args=(env | {"RANK": str(rank)}, self.log, body, args))
            for rank in range(world)
        ]
        for process in self.ranks:
            process.start()

    @property
    def output(self):
        return self.log.read_text()

    def signal(self, rank, number):
        os.kill(self.ranks[rank].pid, number)

    def wait(self, timeout=180):
        """Every rank's exit status. None of them may be left."""
        deadline = time.monotonic() + timeout
        for process in self.ranks:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.ranks]
        assert None not in codes, f"exit statuses {codes} after {timeout} s:\n{self.output}"
        return codes

    def succeed(self, timeout=180):
        assert not any(self.wait(timeout)), self.output
        return self.output

    def fail(self, timeout=180):
        """The one error message."""
        assert all(self.wait(timeout)), self.output
        assert self.output.count("error: ") == 1, self.output
        return self.output[self.output.index("error: ") :]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.ranks:
            process.kill()
            process.join()


def job(folder, world, *more, fault=None):
    """`fault(engine, iteration)` is called on every rank before each step."""
    return Processes(folder, world, _train, flags(folder, *more), fault)


def _train(argv, fault):
    from megatron.engine.step import Engine
    from megatron.trainer.main import command

    step = Engine.step

    def faulty_step(engine, batches, iteration, rates):
        fault(engine, iteration)
        return step(engine, batches, iteration, rates)

    if fault:
        Engine.step = faulty_step
    sys.argv[1:] = argv
    command()


def _rank(env, log, body, args):
    prepare_rank(env)
    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    body(*args)
