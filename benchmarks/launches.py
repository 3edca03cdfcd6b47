"""Counts what full-size jobs cost the host and the allocator, eagerly and as CUDA graphs, on the simulated GPU.

    SIMGPU=shapes scripts/simulated_gpu.sh python benchmarks/launches.py [--jobs JOB ...] [TRAINER FLAGS]

One process plays one rank of each job. PyTorch, its allocator and Triton's compiler are real, and kernels do nothing.
A steady micro-batch is the difference between a longer and a shorter step, and "rest" is what a step costs beside its
micro-batches. Launches are kernels, copies, collectives and replays. The host's time is the longer step's over its
micro-batches, and leaves out the driver's share of each launch. "Peak" is the most that tensors and the graphs' pool
hold, from start-up to an evaluation, and "reserved" adds the allocator's slack. cuDNN is not simulated, so attention
runs on FlashAttention 2.
"""

import argparse
import gc
import math
import multiprocessing
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[1]))  # last, so that PYTHONPATH can name another checkout

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.gpu_parts import jobs
from megatron.config import Config, parse
from megatron.config.layout import Layout
from megatron.engine.step import Engine
from megatron.errors import UserError, run_command
from megatron.launch.startup import prepare_cuda
from megatron.model.moe import MoE
from megatron.parallel.dispatch_limits import DispatchLimits
from megatron.parallel.experts import Sizes
from megatron.parallel.mesh import Mesh
from megatron.planner.memory import memory
from megatron.planner.rank import RankPlan
from megatron.spec.model import spec_of
from megatron.spec.program import ROUND, Round, rounds_of
from megatron.text import table
from megatron.tools.selfcheck.compare import RATES, random_batches

LLAMA = """--bf16 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --group-query-attention --hidden-dropout 0 --attention-dropout 0
    --use-distributed-optimizer --micro-batch-size 1"""
SHORT_JOB = "--tensor-model-parallel-size 2 --input-split-dim seq --hidden-dropout 0 --attention-dropout 0"
# Each has its number of GPUs and its flags.
JOBS = {
    "domino_gpt3_13b": (
        8,
        """--num-layers 40 --hidden-size 5120 --num-attention-heads 64 --seq-length 1024 --max-position-embeddings 1024
        --padded-vocab-size 50304 --micro-batch-size 16 --global-batch-size 16 --fp16 --tensor-model-parallel-size 8""",
    ),
    "llama3_70b": (
        64,
        f"""{LLAMA} --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64
        --num-query-groups 8 --seq-length 8192 --max-position-embeddings 8192 --padded-vocab-size 128256
        --global-batch-size 512 --tensor-model-parallel-size 8 --pipeline-model-parallel-size 4 --sequence-parallel""",
    ),
    "llama3_8b_lora": (
        2,
        f"""{LLAMA} --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
        --num-query-groups 8 --seq-length 4096 --max-position-embeddings 8192 --padded-vocab-size 128256
        --global-batch-size 16 --tensor-model-parallel-size 2 --lora-rank 16""",
    ),
    "llama3_8b_offload": (
        4,
        f"""{LLAMA} --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
        --num-query-groups 8 --seq-length 4096 --max-position-embeddings 8192 --padded-vocab-size 128256
        --global-batch-size 64 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel
        --optimizer-cpu-offload""",
    ),
    "qwen3_30b_a3b": (
        32,
        f"""{LLAMA} --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32
        --num-query-groups 4 --kv-channels 128 --qk-layernorm --num-experts 128 --moe-router-topk 8
        --moe-ffn-hidden-size 768 --moe-aux-loss-coeff 0.001 --seq-length 4096 --max-position-embeddings 4096
        --padded-vocab-size 151936 --global-batch-size 512 --expert-model-parallel-size 8""",
    ),
    "delta_net": (2, f"{jobs.DELTA_NET_SHORT} {SHORT_JOB}"),
    "mamba": (2, f"{jobs.MAMBA_SHORT} {SHORT_JOB}"),
    "short_conv": (2, f"{jobs.SHORT_CONV_SHORT} {SHORT_JOB}"),
}
COMMON = "--train-iters 100 --lr 1e-4 --eval-iters 1"
MODES = {"eager": "--cuda-graphs off", "graphs": ""}
HEADER = ["job", "run as", "launches", "host waits", "host ms", "rest: launches", "peak GiB", "plan", "reserved"]


class LoneStore(dist.Store):
    """Stands in for the other ranks at start-up. NCCL asks them for an id of 128 bytes, which the simulator ignores."""

    def set(self, key: str, value: Any) -> None:
        pass

    def get(self, key: str) -> bytes:
        return bytes(128)

    def check(self, keys: list[str]) -> bool:
        return False


class Cost(NamedTuple):
    launches: float
    host_waits: float
    seconds: float


@contextmanager
def without_values() -> Iterator[None]:
    """Makes a job run although its kernels compute nothing.

    Every floating-point number that the host reads from the device is 0, so a replay agrees with an eager pass and no
    step overflows. The reads themselves still happen. The fused kernels are not checked.
    """

    def read(x: Tensor, method: Any, *args: Any, **options: Any) -> Any:
        found = method(x, *args, **options)
        return method(torch.zeros(x.shape, dtype=x.dtype)) if x.is_cuda and x.is_floating_point() else found

    with ExitStack() as patches:
        for name in ("cpu", "item", "tolist", "__float__"):
            patches.enter_context(mock.patch.object(Tensor, name, partialmethod(read, getattr(Tensor, name))))
        patches.enter_context(mock.patch("megatron.model.kernel_check.mismatch", return_value=None))
        yield


@contextmanager
def evenly_routed(config: Config) -> Iterator[None]:
    """Makes the host see the counts of a router that chooses at random: in eager passes, and in the graphs' limits."""
    moe, ranks = config.moe, config.parallel.expert_model_parallel_size
    count, k = moe.num_experts or 1, moe.moe_router_topk
    # A token goes to a rank unless all its choices lie elsewhere.
    share = 1 - math.comb(count - count // ranks, k) / max(math.comb(count, k), 1)
    dispatch, tokens = MoE._dispatch, 0

    def noting_tokens(layer: MoE, choices: Tensor, *args: Any) -> Any:
        nonlocal tokens
        tokens = len(choices)
        return dispatch(layer, choices, *args)

    def sizes(*_: Any) -> Sizes:
        rows = [round(share * tokens)] * ranks
        return Sizes(rows, rows, tokens * k)

    limits = [[share, k]] * len(spec_of(config).layers)
    with (
        mock.patch.object(MoE, "_dispatch", noting_tokens),
        mock.patch("megatron.parallel.experts.Sizes", sizes),
        mock.patch.object(DispatchLimits, "_needed", lambda _: limits),
    ):
        yield


def steady_count(engine: Engine) -> int:
    """Returns the fewest micro-batches that fill a pipeline and, where a graph holds several, a whole graph."""
    first = rounds_of(engine.builder.schedule, 0, ROUND)[0] if engine.graphs.replays else Round(())
    return max(2, engine.mesh.pp.size, len({task.microbatch for task in first.tasks}))


def cost_of_step(engine: Engine, micro_batches: int, rounds: int) -> Cost:
    """A first step warms up, and of the others the quickest counts."""
    from tests.simulated_gpu.device import counts

    batches, costs = random_batches(engine.config, micro_batches, device=engine.mesh.device), []
    for iteration in range(1 + rounds):
        gc.collect()  # a full collection during the step would cost as much as a micro-batch
        before, start = counts(), time.process_time()
        engine.step(batches, iteration, RATES)
        seconds = time.process_time() - start
        during: Counter[str] = counts() - before
        costs.append(Cost(during["launches"], during["host_waits"], seconds))
    return min(costs[1:], key=lambda cost: cost.seconds)


def free_in_graph_pools() -> int:
    """Returns the free bytes that only graphs can use. The allocator's figure for tensors leaves them out."""
    pools = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pools)


def measure(world: int, flags: list[str], rounds: int, pp_rank: int) -> list[str]:
    """Runs in a process of its own, and returns its row of the table without the job's name."""
    from tests.simulated_gpu.device import counts

    config, device = parse(flags, world), torch.device("cuda", 0)
    layout = Layout.of(config, world)
    if not 0 <= pp_rank < layout.pp:
        raise UserError(f"--pp-rank {pp_rank} is not a rank of a pipeline of {layout.pp}. Choose other --jobs.")
    prepare_cuda(config, os.environ, old_gpu=True)
    torch.cuda.set_device(device)
    store = LoneStore()  # PyTorch keeps no reference to it
    dist.init_process_group("nccl", store=store, rank=pp_rank * world // layout.pp, world_size=world)
    with without_values():
        engine = Engine(config, Mesh(config, device), draw=False)
        few = steady_count(engine)
        with evenly_routed(config):
            short, long = (cost_of_step(engine, count, rounds) for count in (few, 2 * few))
            peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            torch.cuda.reset_peak_memory_stats()  # from here on, what is free in the graphs' pool counts too
            batches = random_batches(config, 2 * few, device=device)
            engine.step(batches, 0, RATES)
            engine.evaluate(batches[:few])
    peak = max(peak, torch.cuda.max_memory_allocated() + free_in_graph_pools())
    reserved = max(reserved, torch.cuda.max_memory_reserved())
    steady = Cost(*((more - less) / few for more, less in zip(long, short)))
    sizes = peak, memory(RankPlan.all_of(config, layout)[pp_rank]).peak, reserved
    return [
        "graphs" if counts()["replays"] else "eager",
        f"{steady.launches:,.1f}",
        f"{steady.host_waits:,.0f}",
        f"{long.seconds / (2 * few) * 1e3:,.1f}",
        f"{short.launches - few * steady.launches:,.0f}",
        *(f"{size / 2**30:.2f}" for size in sizes),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="Default: all.")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="Default: both.")
    parser.add_argument("--rounds", type=int, default=1, choices=range(1, 101), metavar="N", help="Default: 1.")
    parser.add_argument("--pp-rank", type=int, default=0, metavar="N", help="The pipeline rank to play. Default: 0.")
    args, extra = parser.parse_known_args(argv)
    if os.environ.get("SIMGPU") != "shapes":
        raise UserError("This needs the simulated GPU. Put SIMGPU=shapes scripts/simulated_gpu.sh before the command.")
    rows = [HEADER]
    for name in args.jobs:
        world, flags = JOBS[name]
        for mode in args.modes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                words = [*f"{COMMON} {flags} {MODES[mode]}".split(), *extra]
                rows.append([name, *process.submit(measure, world, words, args.rounds, args.pp_rank).result()])
            print(*rows[-1], file=sys.stderr)
    print(f"PyTorch {torch.__version__}. Launches, host waits and host time are those of one micro-batch.\n")
    print(table(rows))


if __name__ == "__main__":
    run_command(main)
