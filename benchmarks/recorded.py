"""Sets the planner's predictions beside recorded runs. It needs no GPU and takes a second.

    python benchmarks/recorded.py

Ours are the H100 timings of docs/prediction.md. The planner's constants were fitted to those of `fitted` alone.
"""

import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.gpu_parts.jobs import GPT_7B, LLAMA_1B, LLAMA_8B, LLAMA_8B_SHORT, LLAMA_70B_SHORT, QWEN_MOE_SHORT, TP
from megatron.config import Config, parse
from megatron.planner.cluster import Cluster
from megatron.planner.step import OPTIMIZER, step_time
from megatron.spec.model import flops_per_token
from megatron.text import table

H100 = Cluster.of_gpus("H100")
EAGER, GRAPH = "--cuda-graphs off --fused-kernels off", "--fused-kernels off"
FUSED, BOTH = "--cuda-graphs off", ""
CODE = {EAGER: "eager", GRAPH: "graph", FUSED: "fused", BOTH: "fused graph"}


class Run(NamedTuple):
    name: str
    measured: float  # seconds
    predicted: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def _job(flags: str, ranks: int) -> Config:
    return parse(f"--train-iters 1 --lr 0 --hidden-dropout 0 --attention-dropout 0 {flags}".split(), ranks)


def _rank(name: str, flags: str, tp: int, code: str, times: dict[float | None, tuple[int, int]]) -> Iterator[Run]:
    """One micro-batch's passes on a TP rank: milliseconds unsplit and in two slices, by the emulated link's GB/s."""
    muted = replace(H100, intra_node_bandwidth=1e9, copy_bandwidth=1e9, latency_us=0, collective_us=0)
    config = _job(f"{flags} {TP} {tp} {code}", tp)
    for link, pair in times.items():
        cluster = replace(H100, intra_node_bandwidth=link) if link else muted
        for slices, milliseconds in enumerate(pair, 1):
            time = step_time(config.replace(input_split_count=slices), cluster)
            label = f"{name}, {CODE[code]}, {f'{link} GB/s' if link else 'no link'}, {slices} slice(s)"
            yield Run(label, milliseconds / 1000, time.seconds - time.parts[OPTIMIZER])


def _alone(name: str, flags: str, micro_batches: int, mfu: float) -> Run:
    """A step on one GPU."""
    config = _job(f"{flags} --global-batch-size {2 * micro_batches}", 1)
    flops = 2 * micro_batches * config.model.seq_length * flops_per_token(config.model, config.moe, causal=False)
    return Run(name, flops / mfu / 989e12, step_time(config, H100).seconds)


def fitted() -> Iterator[Run]:
    job = "Llama-3-8B TP 8", LLAMA_8B, 8
    yield from _rank(*job, EAGER, {None: (129, 148), 360: (162, 174), 150: (212, 176), 45: (450, 352)})
    yield from _rank(*job, GRAPH, {None: (128, 136), 360: (161, 151), 150: (211, 160)})
    yield from _rank(*job, FUSED, {None: (109, 168)})
    yield from _rank(*job, BOTH, {None: (109, 117), 360: (141, 131), 150: (190, 145)})
    yield _alone("Llama 1.3B, eager", f"{LLAMA_1B} {EAGER}", 8, 0.474)
    yield _alone("Llama 1.3B, fused", f"{LLAMA_1B} {FUSED}", 8, 0.597)
    yield _alone("Qwen3-30B-A3B, 4 layers, eager", f"{QWEN_MOE_SHORT} {EAGER}", 4, 0.236)


def held_out() -> Iterator[Run]:
    job = "Llama-3-70B, 8 layers, TP 8", LLAMA_70B_SHORT, 8
    yield from _rank(*job, EAGER, {None: (90, 96), 360: (104, 100), 150: (127, 103), 45: (250, 183)})
    yield from _rank(*job, BOTH, {None: (81, 85), 360: (95, 92), 150: (117, 96)})
    times: dict[float | None, tuple[int, int]] = {None: (104, 109), 360: (107, 113), 45: (136, 113)}
    yield from _rank("Llama-3-8B, 8 layers, TP 2", LLAMA_8B_SHORT, 2, EAGER, times)
    yield from _rank("GPT-3 6.7B TP 8", GPT_7B, 8, EAGER, {None: (101, 115), 360: (129, 143)})
    sharded = f"{LLAMA_8B} --sequence-parallel"
    yield from _rank("Llama-3-8B TP 8, sequence-parallel", sharded, 8, EAGER, {None: (126, 253), 360: (161, 318)})
    yield _alone("Llama 1.3B, --compile", f"{LLAMA_1B} {FUSED} --compile", 8, 0.557)


def rewritten() -> Iterator[Run]:
    """The planner describes today's FP8. The code that was timed scanned and cast each operand twice."""
    yield _alone("Llama 1.3B, FP8, eager", f"{LLAMA_1B} {EAGER} --fp8-format hybrid", 4, 0.249)
    yield _alone("Llama 1.3B, FP8, --compile", f"{LLAMA_1B} {FUSED} --compile --fp8-format hybrid", 8, 0.511)


def megatron() -> Iterator[Run]:
    """Table 5 of Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models" (2022).

    The times, models and layouts are as Calculon (calculon-ai/calculon) quotes them. The vocabulary is our assumption.
    Those runs did not slice. With sequence parallelism they recomputed attention's scores, as fused attention does.
    """
    models = {  # heads, hidden, layers, PP, chunks, global batch, seconds in each of the ways
        "175B": (96, 12288, 96, 8, 3, 64, (18.13, 13.75)),
        "530B": (128, 20480, 105, 35, 3, 280, (49.05, 37.83)),
        "1T": (160, 25600, 128, 64, 1, 512, (94.42, 71.49)),
    }
    ways = {"full recompute": "--recompute-granularity full", "sequence-parallel": "--sequence-parallel"}
    for name, (heads, hidden, layers, pp, chunks, batch, times) in models.items():
        flags = f"""--fp16 --num-attention-heads {heads} --hidden-size {hidden} --num-layers {layers} --seq-length 2048
            --max-position-embeddings 2048 --padded-vocab-size 51200 --micro-batch-size 1 --global-batch-size {batch}
            {TP} 8 --pipeline-model-parallel-size {pp} --num-virtual-stages-per-pipeline-rank {chunks}
            --input-split-dim none --hidden-dropout 0.1"""
        for (way, more), seconds in zip(ways.items(), times):
            predicted = step_time(_job(f"{flags} {more}", 8 * pp), Cluster.of_gpus("A100")).seconds
            yield Run(f"GPT {name}, {8 * pp} A100s, TP 8 x PP {pp}, {way}", seconds, predicted)


def torchtitan() -> Iterator[Run]:
    """Tables 3 to 5 of the Llama 3.1 benchmarks of December 2024 in pytorch/torchtitan.

    Its H100s were held to 500 W and had slower memory, and it puts their peak between the H100 NVL's and the usual one.
    They are planned as H100 NVLs with that memory. The 8B runs' selective checkpointing is not the same as ours.
    The 405B runs' micro-batch and number of chunks are not published, and are our assumptions.
    """
    gpu = replace(Cluster.of_gpus("H100 NVL"), intra_node_bandwidth=360, inter_node_bandwidth=45)
    gpu = replace(gpu, memory_bandwidth=H100.memory_bandwidth * 2400 / 3350)
    small, fp8 = f"{LLAMA_8B} --zero-stage 3 --micro-batch-size 2 --recompute-activations", "--fp8-format hybrid"
    large = f"{LLAMA_8B} {TP} 8 --sequence-parallel --recompute-granularity full {fp8}"
    llama_70b = f"""{large} --num-layers 80 --hidden-size 8192 --num-attention-heads 64 --ffn-hidden-size 28672
        --zero-stage 3 --micro-batch-size 16"""
    # Under a pipeline it keeps the weights whole, and sums the gradients once a step.
    llama_405b = f"""{large} --num-layers 126 --hidden-size 16384 --num-attention-heads 128 --ffn-hidden-size 53248
        --zero-stage 1 --pipeline-model-parallel-size 8 --micro-batch-size 4 --global-batch-size 256"""
    runs = {  # flags, GPUs, tokens a second and GPU
        "Llama 3.1 8B, FSDP": (f"{small} {EAGER}", 128, 5605),
        "Llama 3.1 8B, FSDP, compiled": (small, 128, 6514),
        "Llama 3.1 8B, FSDP, compiled, FP8": (f"{small} {fp8}", 128, 8380),
        "Llama 3.1 70B, FSDP x TP 8, FP8": (f"{llama_70b} --input-split-dim none", 256, 829),
        "Llama 3.1 70B, the same with async TP": (llama_70b, 256, 876),
        "Llama 3.1 405B, FSDP x TP 8 x PP 8, FP8": (llama_405b, 512, 100),
        "Llama 3.1 405B, interleaved": (f"{llama_405b} --num-virtual-stages-per-pipeline-rank 2", 512, 128),
    }
    for name, (flags, ranks, rate) in runs.items():
        config = _job(flags, ranks)
        seconds = config.run.full_batch(1) * config.model.seq_length / ranks / rate
        yield Run(f"{name}, {ranks} H100s", seconds, step_time(config, gpu).seconds)


def with_experts() -> Iterator[Run]:
    """NVIDIA's runs of Qwen3's mixtures on H100s, from the documentation of NVIDIA-NeMo/Megatron-Bridge.

    Their routers are forced to be even. They did not slice, and ran their experts eagerly. Those with HybridEP send a
    token to another node once, where we send it to each rank, and the others send it once for each expert.
    """
    small = f"""{QWEN_MOE_SHORT} --num-layers 48 --padded-vocab-size 151936 --micro-batch-size 1 --zero-stage 1
        --input-split-dim none --cuda-graphs off --global-batch-size 1024 --expert-model-parallel-size 16"""
    fp8, paired = "--fp8-format hybrid", "--pair-micro-batches on"
    pipeline = "--pipeline-model-parallel-size {} --num-virtual-stages-per-pipeline-rank {}"
    piped = f"{small} {fp8} {pipeline.format(2, 24)} --expert-model-parallel-size 8 --micro-batch-size 2"
    large = f"""{small} {fp8} --num-layers 94 --hidden-size 4096 --num-attention-heads 64 --moe-ffn-hidden-size 1536
        {TP} 2 --sequence-parallel --expert-tensor-parallel-size 1 --expert-model-parallel-size 32
        {pipeline.format(8, 4)} --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"""

    def seconds(samples: int, ranks: int, tokens_a_second: int) -> float:
        return samples * 4096 / ranks / tokens_a_second

    runs = {  # flags, GPUs, seconds
        "30B-A3B, EP 16, all-to-all, May 2026": (small, 16, 41.3),
        "30B-A3B, the same, paired": (f"{small} {paired}", 16, 31.3),
        "30B-A3B, EP 16, HybridEP, July 2026": (small, 16, 24.7),
        "30B-A3B, HybridEP, paired": (f"{small} {paired}", 16, 21.0),
        "30B-A3B, EP 16, FP8, release 26.06": (f"{small} {fp8}", 16, seconds(1024, 16, 8826)),
        "30B-A3B, PP 2 x EP 8, FP8, release 25.11": (f"{piped} --global-batch-size 512", 16, seconds(512, 16, 5275)),
        "235B-A22B, TP 2 x PP 8 x EP 32, FP8, release 26.04": (
            f"{large} --global-batch-size 8192",
            256,
            seconds(8192, 256, 1686),
        ),
    }
    for name, (flags, ranks, measured) in runs.items():
        yield Run(f"Qwen3-{name}, {ranks} H100s", measured, step_time(_job(flags, ranks), H100).seconds)


def main() -> None:
    for group in (fitted, held_out, rewritten, megatron, torchtitan, with_experts):
        runs = list(group())
        rows = [[run.name, f"{run.measured:.3f}", f"{run.predicted:.3f}", f"{run.error:+.1%}"] for run in runs]
        print(table([[group.__name__.replace("_", " "), "measured, s", "predicted, s", "error"], *rows]))
        errors = sorted(abs(run.error) for run in runs)
        print(f"{len(runs)} runs: median error {statistics.median(errors):.1%}, largest {errors[-1]:.1%}\n")


if __name__ == "__main__":
    main()
