"""Times the trainer on one GPU: whole jobs, and rank 0 of larger ones on an emulated link."""

import gc
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import job
from benchmarks.gpu_parts import jobs, report, require
from domino.fp8 import E4M3, AddProduct, Quantised, add_product, quantise
from domino.tuner import Quartiles, take_turns, timed
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.config.parallel import Compression
from megatron.engine.auto_split import race
from megatron.engine.trials import Setting, Trials, candidates, device_name, with_pairs
from megatron.planner.gpus import peak_tflops
from megatron.planner.memory import memory
from megatron.planner.rank import RankPlan
from megatron.spec.graphs import high_priority_groups, obstacle, uses_graphs
from megatron.spec.model import flops_per_token

ON_GPU = torch.cuda.device_count() > 0
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
REHEARSAL = not ON_GPU or os.environ.get("TRITON_INTERPRET") == "1"  # the simulated GPU sets that
ROUNDS = 3
REPEATS = 10  # of a single kernel, in each round
PAIRED_MICRO_BATCHES = 8  # of a step. Its first forward and its last backward have no partner.
USABLE = 0.8  # of the GPU's memory, by the plan
KINDS = {
    "attention": "sdpa|flash|fmha|cudnn",
    "matmuls": "nvjet|gemm|cutlass|xmma|^_multiply|^_add_products",
    "optimizer": "multi_tensor|adam",
    "fused": "^_(forward|backward|activate|split|join|merge|summarise|scan|cast|convert|route|sort|move)",
}
UNSPLIT = Setting()


def configure(flags: str, extra: Sequence[str], ranks: int = 1) -> tuple[Config, str]:
    """The job, with fewer layers if it would not fit, and the words for any such change."""
    words = [*flags.split(), "--eval-iters", "0", *(jobs.SHRUNK.split() if REHEARSAL else []), *extra]
    config = asked = job.configure(words, ranks)
    stages = config.parallel.pipeline_model_parallel_size
    if REHEARSAL:
        config = config.replace(num_layers=stages)
        return config.replace(moe_ffn_hidden_size=16) if config.moe.num_experts else config, " (shrunk)"
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        config = config.replace(bf16=False, fp16=True, loss_scale=1024)
    while planned_peak(config) > USABLE * torch.cuda.mem_get_info(DEVICE)[1] and config.model.num_layers > stages:
        config = config.replace(num_layers=config.model.num_layers // (2 * stages) * stages)
    if config.model.num_layers == asked.model.num_layers:
        return config, ""
    return config, f" ({config.model.num_layers} layers fit)"


def planned_peak(config: Config) -> float:
    return max(memory(rank).peak for rank in RankPlan.all_of(config, Layout.of(config, config.world_size)))


@contextmanager
def built(config: Config, micro_batches: int, name: str) -> Iterator[Trials]:
    """Rank 0 of the job. To fall back to PyTorch's kernels or to eager passes is a failure here."""

    def normal(shard: Any, seed: int) -> torch.Tensor:  # the trainer draws on the CPU, which takes longer than timing
        return torch.randn(shard.tensor.shape, device=DEVICE)

    gc.collect()
    torch.cuda.empty_cache()
    job.start_alone(config.world_size)
    try:
        with mock.patch("megatron.parallel.initial._normal", normal):
            trials = job.build(config, DEVICE, micro_batches)
        yield trials
        notices = *trials.engine.builder.kernels.notices, trials.mesh.codec_notice
        warnings = [line for line in notices if line.startswith("warning")]
        if uses_graphs(config) and trials.engine.graphs.failure:
            warnings.append(f"no CUDA graphs, since {trials.engine.graphs.failure}")
        if ON_GPU and not uses_graphs(config):
            report(name, f"eager, since {obstacle(config) or 'CUDA graphs are turned off'}")
        for line in warnings:
            require(name, line, right=False)
        trials.mesh.release_graphs()
    finally:
        dist.destroy_process_group()


def medians(works: Mapping[Any, Callable[[], float]]) -> dict[Any, float]:
    _, *rounds = take_turns(works, 1 + ROUNDS)
    return {name: Quartiles.of(seconds[name] for seconds in rounds).median for name in works}


def utilisation(config: Config, tokens: int, seconds: float) -> tuple[str, float | None]:
    """MFU, with attention counted in full, against the dense bf16 peak if that is known."""
    tflops = tokens / seconds * flops_per_token(config.model, config.moe, causal=False) / 1e12
    peak = peak_tflops(device_name(DEVICE))
    return (f"{tflops / peak:.1%} MFU", tflops / peak) if peak else (f"{tflops:.3g} TFLOP/s", None)


def judged(changed: str, met: bool) -> bool | None:
    """The goals are for these jobs, unchanged, on an H100."""
    return met if "H100" in device_name(DEVICE) and not changed else None


def device_time(name: str, work: Callable[[], object]) -> None:
    if REHEARSAL:
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    kernels = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    kinds: Counter[str] = Counter()
    for index, event in enumerate(event for event in kernels if event.device_time_total):
        kind = next((kind for kind, pattern in KINDS.items() if re.search(pattern, event.key, re.I)), "other")
        kinds[kind] += event.device_time_total
        if index < 16:
            print(f"{event.device_time_total / 1e3:8.2f} ms {event.count:5d} x {event.key[:110]}")
    report(f"{name}: device ms", ", ".join(f"{kind} {time / 1e3:.1f}" for kind, time in kinds.most_common()))


def whole_steps(name: str, config: Config, micro_batches: int) -> float:
    """Seconds of a step. Reports the memory, and the kernels of one eager micro-batch with the update."""
    with built(config, micro_batches, name) as trials:
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        seconds = medians({name: partial(trials.step, UNSPLIT)})[name]
        if ON_GPU:
            sizes = planned_peak(config), torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            report(
                f"{name}: peak GiB",
                "plan {:.1f}, allocated {:.1f}, reserved {:.1f}".format(*(s / 2**30 for s in sizes)),
            )
        trials.batches = trials.batches[:1]
        with trials.engine.graphs.paused():
            device_time(name, partial(trials.step, UNSPLIT))
    return seconds


def one_gpu(name: str, flags: str, micro_batches: int, goal: float | None, extra: Sequence[str]) -> None:
    config, changed = configure(flags, extra)
    seconds = whole_steps(name, config, micro_batches)
    text, mfu = utilisation(config, micro_batches * config.run.micro_batch_size * config.model.seq_length, seconds)
    verdict = judged(changed, mfu >= goal) if goal and mfu else None
    report(name + changed, f"{text}, {seconds * 1e3:.0f} ms a step", f"{goal:.0%}" if goal else "", verdict)


def fp8(extra: Sequence[str]) -> None:
    name = "Llama-3-8B, 8 layers"
    if ON_GPU and torch.cuda.get_device_capability(DEVICE) < (8, 9):
        return report(f"{name}, FP8", "this GPU has no FP8")
    config, changed = configure(f"{jobs.LLAMA_8B_SHORT} --fp8-format hybrid", extra)
    speed = whole_steps(f"{name}, bf16", config.replace(fp8_format=None), 8) / whole_steps(f"{name}, FP8", config, 8)
    report(f"{name}{changed}: FP8 against bf16", f"{speed:.2f} times the speed", "1.25", judged(changed, speed >= 1.25))
    if ON_GPU:
        fp8_weight_grads(config)


def fp8_weight_grads(config: Config) -> None:
    """Times both ways to add the MLP's weight gradient, on either side of the count of tokens that chooses one."""
    from megatron.fused import grouped

    widths = config.model.hidden_size, config.model.mlp_width
    into = torch.zeros(widths, device=DEVICE)
    job.start_alone(1)  # a timing is shared among the ranks

    def seconds(add: AddProduct, *operands: Quantised) -> float:
        def repeat() -> None:
            for _ in range(REPEATS):
                add(into, *operands)

        return timed(repeat, DEVICE) / REPEATS

    for tokens in (config.model.seq_length // 2, config.model.seq_length, 2 * config.model.seq_length):
        matrices = (torch.randn(tokens, width, device=DEVICE) for width in widths)
        operands = [quantise(x, Quantised.empty(x, E4M3)) for x in matrices]
        with mock.patch.object(grouped, "MOST_FP8_TOKENS", tokens):
            ways = {"ours": grouped.add_fp8_product, "cuBLAS and a sum": add_product}
            times = medians({name: partial(seconds, add, *operands) for name, add in ways.items()})
        found = ", ".join(f"{name} {time * 1e3:.2f}" for name, time in times.items())
        report(f"An FP8 weight gradient, {tokens:,} tokens: ms", found)
    dist.destroy_process_group()


def muon(extra: Sequence[str]) -> None:
    name = "Llama 1.3B"
    config, changed = configure(f"{jobs.LLAMA_1B} --optimizer muon", extra)
    ours, adam = (whole_steps(f"{name}, {each}", config.replace(optimizer=each), 1) for each in ("muon", "adam"))
    report(f"{name}{changed}: Muon against AdamW", f"{(ours - adam) * 1e3:+.0f} ms a step, all on one GPU")


def optimizer_offload(extra: Sequence[str]) -> None:
    name = "Llama 1.3B, 32 micro-batches"
    config, changed = configure(f"{jobs.LLAMA_1B} --optimizer-cpu-offload", extra)
    offload_cost(name, changed, "the optimizer's", config, config.replace(optimizer_cpu_offload=False))


def activation_offload(extra: Sequence[str]) -> None:
    name, flags = "Llama-3-8B, 8 layers, 32 micro-batches", "--offload-modules core_attn attn_proj"
    config, changed = configure(f"{jobs.LLAMA_8B_SHORT} --fine-grained-activation-offloading {flags}", extra)
    if REHEARSAL:  # the last layer and small tensors would stay
        config = config.replace(num_layers=2, min_offloaded_tensor_size=0)
    offload_cost(name, changed, "attention's", config, config.replace(fine_grained_activation_offloading=False))


def offload_cost(name: str, changed: str, whose: str, config: Config, without: Config) -> None:
    """Times steps of 32 micro-batches with an offload and without it."""
    offloaded = whole_steps(f"{name}, offloaded", config, 32)
    resident = whole_steps(f"{name}, on the GPU", without, 32)
    cost = offloaded / resident - 1
    found = f"{cost:+.1%}, {(offloaded - resident) * 1e3:+.0f} ms a step"
    report(f"{name}{changed}: {whose} offload", found, "10%", judged(changed, cost <= 0.1))


def one_rank(
    name: str,
    flags: str,
    ranks: int,
    links: Mapping[int | None, int | None],
    extra: Sequence[str],
    *,
    more: bool = False,
    packed: bool = False,
) -> None:
    """`links` has each GB/s, or None for no link, with its goal. `more` adds what `auto` picks, and the eager path.

    With `packed`, each row holds several documents, which do not attend to each other.
    """
    config, changed = configure(f"{jobs.TP} {ranks} {flags}", extra, ranks)
    config = config.replace(reset_attention_mask=True) if packed else config
    count = 2 * config.parallel.pipeline_model_parallel_size  # of micro-batches, so that a pipeline fills
    with built(config, count, name) as trials:
        settings = [Setting(each.dim, each.count, muted=True) for each in candidates(config, [2])]

        def milliseconds() -> dict[Setting, float]:
            trials.prepare(*settings)
            seconds = medians({each: partial(trials.passes, each) for each in settings})
            return {each: time * 1e3 / count for each, time in seconds.items()}

        for gbs, goal in links.items():
            with linked(trials, gbs):
                times, where = milliseconds(), f"{name}{changed}, {f'{gbs} GB/s' if gbs else 'no link'}"
                best = min(times.values())
                report(f"{where}: ms", listed(times), str(goal or ""), judged(changed, best <= goal) if goal else None)
                if more and gbs == 360:
                    winner, _ = race(trials, settings)
                    behind = times[winner] / best - 1
                    report(
                        f"{where}: auto", f"{winner.dim}, {behind:.1%} behind", "2%", judged(changed, behind <= 0.02)
                    )
        if more:
            with trials.engine.graphs.paused():
                host = trials.host_seconds(settings[1]) * 1e3
                report(f"{name}, no link, eager: ms", f"{listed(milliseconds())}; host {host:.0f}")
                trials.batches = trials.batches[:1]
                device_time(f"{name}, {settings[1].dim}", partial(trials.passes, settings[1]))


def eight_bits(name: str, flags: str, ranks: int, gbs: int, goal: float, extra: Sequence[str]) -> None:
    """The default split with 8-bit activations, against the same without."""
    config, changed = configure(f"{flags} {jobs.TP} {ranks} --compress-activations int8", extra, ranks)
    with built(config, 2, name) as trials, linked(trials, gbs):
        coded = Setting(*trials.engine.split, muted=True)
        exact = replace(coded, compression=Compression())
        trials.prepare(exact, coded)
        times = medians({each: partial(trials.passes, each) for each in (exact, coded)})
        gain, where = times[exact] / times[coded], f"{name}{changed}, {gbs} GB/s, 8-bit sums"
        found = f"{times[coded] * 500:.1f} ms against {times[exact] * 500:.1f}: {gain:.2f} times the speed"
        report(where, found, str(goal), judged(changed, gain >= goal))
        with trials.engine.graphs.paused():
            trials.batches = trials.batches[:1]
            device_time(where, partial(trials.passes, coded))


def pairs(
    name: str, flags: str, ranks: int, gbs: int, extra: Sequence[str], *, most_ms: float = 0, least_gain: float = 0
) -> None:
    """Times whole steps with micro-batches in pairs, against the best split without them. One figure has a goal."""
    config, changed = configure(flags, extra, ranks)
    with built(config, PAIRED_MICRO_BATCHES, name) as trials, linked(trials, gbs):
        splits = [replace(each, muted=True, paired=False) for each in candidates(config, [2])]
        settings = [*splits, *with_pairs(splits)]
        trials.prepare(*settings)
        seconds = medians({each: partial(trials.step, each) for each in settings})
    times = {each: time * 1e3 / PAIRED_MICRO_BATCHES for each, time in seconds.items()}
    paired, unpaired = (min(time for each, time in times.items() if each.paired == on) for on in (True, False))
    where, gain = f"{name}{changed}, {gbs} GB/s", unpaired / paired
    verdict = judged(changed, paired <= most_ms) if most_ms else None
    report(f"{where}: ms a micro-batch of a whole step", listed(times), str(most_ms or ""), verdict)
    verdict = judged(changed, gain >= least_gain) if least_gain else None
    report(f"{where}: pairs against none", f"{gain:.2f} times the speed", str(least_gain or ""), verdict)


def listed(times: Mapping[Setting, float]) -> str:
    def words(setting: Setting) -> str:
        split = "unsplit" if setting.dim == "none" else setting.dim
        return f"{split} in pairs" if setting.paired else split

    return ", ".join(f"{words(each)} {time:.1f}" for each, time in times.items())


@contextmanager
def linked(trials: Trials, gbs: int | None) -> Iterator[None]:
    wire: Any = nullcontext()
    if gbs and ON_GPU:
        from benchmarks.gpu_parts.wire import emulated

        wire = emulated(trials.mesh.link, gbs, "tp" in high_priority_groups(trials.engine.config))
    trials.engine.graphs.release()
    with wire:
        yield
