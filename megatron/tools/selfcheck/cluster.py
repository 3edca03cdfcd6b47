"""Measures the speeds from which the planner predicts a step's time (megatron/planner/cluster.py).

Each comes from one kind of work alone. A matmul alone has the caches and the power to itself, so a step of a small
model then corrects that rate. Nothing comes from the job that is to be planned. The slowest rank counts.
"""

import platform
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from domino.attention import AttentionMask, attend
from domino.slices import split
from domino.tuner import slowest
from megatron.atomic import write_output
from megatron.batch import Batch
from megatron.engine.step import Engine
from megatron.engine.trials import device_name
from megatron.errors import UserError
from megatron.fused.reference import swiglu
from megatron.optim.optimizer import Rates
from megatron.parallel.host_group import from_all_ranks
from megatron.parallel.mesh import Mesh
from megatron.planner.cluster import COPY_SHARE, MEMORY_SHARE, Cluster
from megatron.planner.gpus import peak_tflops
from megatron.planner.passes import MATMULS
from megatron.planner.step import step_time
from megatron.planner.work import operators_of
from megatron.spec.work import GATED
from megatron.tools.selfcheck.compare import LLAMA, Case, random_batches
from megatron.tools.selfcheck.hardware import TYPES, Partition, bandwidth, kinds_of_group, matmul_speed, seconds
from megatron.tools.selfcheck.report import Report
from megatron.tools.selfcheck.results import ROUNDED, training_precision

MOST_CORRECTION = 1.5


def write_cluster(report: Report, device: torch.device, path: str) -> None:
    with report.running("the cluster's speeds"):
        cluster, failure = with_links(measure_device(device), device), None
        try:
            if dist.get_rank() == 0:
                write_output(Path(path), cluster.text.encode())
        except OSError as error:
            failure = error.strerror or str(error)
        if failure := from_all_ranks(failure)[0]:
            raise UserError(f"Cannot write --cluster-file {path}: {failure}. Name another file.")
    report.say(f"\nWrote {path}. To plan for these ranks, give pretrain_gpt.py --dry-run --cluster-file {path}")


def measure_device(device: torch.device) -> Cluster:
    """Measures every speed but those of the links. Every rank must call it."""
    on_gpu, dtype = device.type == "cuda", TYPES[training_precision(device)]
    memory = _memory_speed(device, dtype) / 1e9
    alone = Cluster(
        name=device_name(device),
        on_gpu=on_gpu,
        peak_tflops=peak_tflops(device_name(device)),
        memory_gib=torch.cuda.get_device_properties(device).total_memory / 2**30 if on_gpu else None,
        matmul_tflops=-slowest(-matmul_speed(device), device) / 1e12,
        attention_tflops=_attention_speed(device, dtype) / 1e12,
        memory_bandwidth=memory,
        copy_bandwidth=memory * COPY_SHARE / MEMORY_SHARE,
        operator_us=_operator_seconds(device) * 1e6,
    )
    return replace(alone, matmul_tflops=alone.matmul_tflops / _matmul_slowdown(alone, device))


def with_links(cluster: Cluster, device: torch.device) -> Cluster:
    """Adds the links' measured speeds. A link that these ranks do not cross stays unknown. Every rank must call it."""
    hosts = from_all_ranks(platform.node())
    kinds, per_node = kinds_of_group(hosts), min(Counter(hosts).values())
    links = {"intra_node_bandwidth": "one node", "inter_node_bandwidth": "one rank of each node"}
    speeds: dict[str, Any] = {}
    for name, kind in links.items():
        if kinds[kind]:
            speeds[name] = min(filter(None, from_all_ranks(bandwidth(kinds[kind], device)[0]))) / 1e9
    cluster = replace(cluster, gpus_per_node=per_node, **speeds)
    if not speeds:
        return cluster
    pairs = kinds["pair across nodes"] or kinds["pair in a node"]
    return _of_pairs(cluster, pairs, device)


def _of_pairs(cluster: Cluster, pairs: Partition, device: torch.device) -> Cluster:
    """What a collective costs besides its bytes on the link, and what one direction alone carries."""
    own, _ = dist.new_subgroups_by_enumeration(pairs)
    first = next((pair[0] for pair in pairs if dist.get_rank() in pair), None)
    small, large = (torch.zeros(size, device=device) for size in (1, 2**26 if cluster.on_gpu else 2**20))

    def cost(work: Callable[[], object]) -> tuple[float, float]:
        """Seconds on the clock, and of the processor: for a GPU the launching thread's, and else also gloo's."""
        used: list[float] = []
        clock = time.perf_counter if cluster.on_gpu else time.process_time

        def counted() -> None:
            start = clock()
            if first is not None:
                work()
            used.append(clock() - start)

        taken = seconds(counted, device)
        return slowest(taken, device), slowest(statistics.median(used), device)

    latency, launch = cost(lambda: dist.all_reduce(small, group=own))
    both_ways, copying = cost(lambda: dist.all_reduce(large, group=own))
    one_way, _ = cost(lambda: dist.broadcast(large, first, group=own))
    if first is not None:
        dist.destroy_process_group(own)
    if not cluster.on_gpu:  # the cores that compute also move the bytes
        cluster = replace(cluster, copy_bandwidth=large.nbytes / max(copying, 1e-6) / 1e9)
    return replace(cluster, latency_us=latency * 1e6, collective_us=launch * 1e6, send_speedup=both_ways / one_way)


def _memory_speed(device: torch.device, dtype: torch.dtype) -> float:
    """Bytes a second, of a kernel whose passes the planner has counted."""
    tokens = 2**15 if device.type == "cuda" else 2**9
    x = torch.randn(tokens, 4096, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn(tokens, 2048, device=device, dtype=dtype)
    taken = seconds(lambda: torch.autograd.grad(swiglu(x), x, grad), device)
    return GATED.passes * grad.nbytes / slowest(taken, device)


def _attention_speed(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second, of the scores that the causal mask leaves."""
    length, heads, width = (8192, 8, 128) if device.type == "cuda" else (512, 8, 64)
    inputs = [torch.randn(1, length, heads, width, device=device, dtype=dtype, requires_grad=True) for _ in "qkv"]
    (q, k, v), mask = inputs, AttentionMask(split(1, length, "none")[0], device)
    taken = seconds(lambda: torch.autograd.grad(attend(q, [k], [v], mask), inputs, q.detach()), device)
    return 6 * heads * width * length**2 / slowest(taken, device)


def _operator_seconds(device: torch.device) -> float:
    """Times one operator, from the passes of a model so narrow that the host is all that they wait for."""
    engine, batches = _own_model("--num-layers 8", device)
    return slowest(seconds(lambda: engine.backward(batches, 1), device), device) / operators_of(engine.config)


def _matmul_slowdown(alone: Cluster, device: torch.device) -> float:
    """The factor on the matmuls' time at which a step, of a size usual for the device, is predicted as measured."""
    hidden, head, length = (2048, 128, 4096) if device.type == "cuda" else (384, 64, 384)
    sizes = f"""--hidden-size {hidden} --ffn-hidden-size {3 * hidden} --num-attention-heads {hidden // head}
        --kv-channels {head} --seq-length {length} --max-position-embeddings {length} --micro-batch-size 2
        --num-layers 4 --padded-vocab-size 4096"""
    engine, batches = _own_model(sizes, device)
    measured = slowest(seconds(lambda: engine.step(batches, 1, Rates(0.0)), device), device)
    predicted = step_time(engine.config, alone)
    return min(max(1 + (measured - predicted.seconds) / predicted.parts[MATMULS], 1 / MOST_CORRECTION), MOST_CORRECTION)


def _own_model(sizes: str, device: torch.device) -> tuple[Engine, list[Batch]]:
    """An eager Llama on this rank alone, and a micro-batch."""
    flags = f"{LLAMA} {sizes} --cuda-graphs off --fused-kernels off"
    config = Case(1, flags, precision=ROUNDED[training_precision(device)]).config
    return Engine(config, Mesh(config, device, alone=True)), random_batches(config, 1, device=device)
