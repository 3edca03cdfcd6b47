"""What a dry run says of time: where a step's goes, and which layouts are the fastest."""

import json
from collections.abc import Iterator
from pathlib import Path

from megatron.atomic import write_output
from megatron.config import Config, fit
from megatron.config.fit import USABLE
from megatron.config.flag import option
from megatron.config.layout import Layout
from megatron.config.parallel import Compression, ParallelConfig
from megatron.errors import UserError
from megatron.planner.cluster import Cluster
from megatron.planner.report import GIB, aligned, size_text
from megatron.planner.savings import NOTHING, optimizer_on_host
from megatron.planner.search import ATTENTION_SHARDS, CHUNKS, QUICK, THOROUGH, UNSET, Candidate, Search, per_micro_batch
from megatron.planner.step import IDLE
from megatron.spec.model import ModelSpec, flops_per_token
from megatron.spec.schedule import Overlap, can_pair
from megatron.spec.timetable import Timetable

LINK_AXES = ("TP", "CP", "EP", "DP", "PP")
WORTH_ROUNDING = 1.05  # times the speed
# The least and the most that the runs with experts of benchmarks/recorded.py took, as multiples of their prediction.
WITH_EXPERTS = {"half precision": (0.8, 1.5), "FP8": (0.8, 2.8)}
ALWAYS = (*fit.AXES, "micro_batch_size", "zero_stage", "input_split_dim")
CHOSEN = (
    *("input_split_count", "pair_micro_batches", "pipeline_schedule", "cuda_graphs"),
    *("activation_sharding", "keep_gathered_activations", *NOTHING, *optimizer_on_host(0), *UNSET),
)
RESTATED = ("activation_sharding", "recompute_granularity")  # since a shorthand that set them may be dropped
# The fields that a shorthand fixes, whatever flags follow it.
SHORTHANDS = {
    "spmd_2d_sharding": ("tensor_model_parallel_size", "zero_stage", "activation_sharding"),
    "use_torch_fsdp2": ("zero_stage",),
    "use_megatron_fsdp": ("zero_stage",),
    "recompute_activations": ("recompute_granularity",),
    "moe_layer_recompute": ("recompute_granularity", "recompute_modules"),
    "checkpoint_activations": ("recompute_granularity", "recompute_num_layers"),
    "overlap_moe_expert_parallel_comm": ("pair_micro_batches",),
    "mlp_chunks_for_training": ("input_split_dim", "input_split_count", "pair_micro_batches"),
    "no_pipeline_parallel": ("pipeline_model_parallel_size",),
}


def time_lines(job: Candidate) -> Iterator[str]:
    config, cluster, time = job.config, job.cluster, job.time
    links = [f"{cluster.intra_node_bandwidth:g} GB/s in a node"] if _shares_node(config, cluster) else []
    links += [f"{cluster.inter_node_bandwidth:g} between nodes"] if config.world_size > cluster.gpus_per_node else []
    yield f"predicted for {cluster.name}, {cluster.gpus_per_node} a node" + "".join(f", {each}" for each in links) + ":"
    rows = [
        [f"waiting for {name}" if name in (*LINK_AXES, IDLE) else name, _duration(seconds), f"{time.share(name):.1%}"]
        for name, seconds in sorted(time.parts.items(), key=lambda part: -part[1])
        if time.share(name) >= 0.0005
    ]
    yield from aligned([*rows, ["a step", _duration(time.seconds), ""]], "<>>")
    timetable = Timetable(config.run, config.model.seq_length, job.layout.dp)
    run = timetable.consumed_after(timetable.iterations) / timetable.full_batch * time.seconds
    mfu = f", MFU {_mfu(job)}" if cluster.peak_tflops else ""
    yield f"{_split(job)}; {_tokens_a_second(job):,.0f} tokens/s{mfu}; the run takes {_duration(run)}"
    if config.moe.num_experts and cluster.on_gpu:
        precision = "FP8" if config.compute.fp8_format else "half precision"
        least, most = WITH_EXPERTS[precision]
        yield (
            f"expect {_duration(least * time.seconds)} to {_duration(most * time.seconds)} a step, and more with an "
            f"uneven router: published runs with experts in {precision} took {least} to {most} times their prediction"
        )
    yield from _in_eight_bits(job)


def _shares_node(config: Config, cluster: Cluster) -> bool:
    return min(config.world_size, cluster.gpus_per_node) > 1


def _in_eight_bits(job: Candidate) -> Iterator[str]:
    """The fewest flags that bring what there is to gain."""
    asked, sent, best = job.config.compute.compression, Layout.compressible(job.config), job
    for more in (Compression(True, False), Compression(False, True), Compression(True, True)):
        if all(possible and not already for wanted, possible, already in zip(more, sent, asked) if wanted):
            other = job.changed(**Compression(*map(max, asked, more)).fields)
            if other.seconds * WORTH_ROUNDING < best.seconds:
                best, flags = other, more.flags
    if best is not job:
        gain = f"{_duration(best.seconds)}, {job.seconds / best.seconds:.2f} times as fast"
        yield f"with {flags}, which rounds what is sent, a step takes {gain}"


def fastest(config: Config, cluster: Cluster, gib: float, spec: ModelSpec | None) -> tuple[list[Candidate], list[str]]:
    """Returns the fastest layouts that fit, and the lines that show them. If --gpu-memory asked, none is an error."""
    search = Search(config, cluster, gib * GIB, spec)
    if found := search.fastest(THOROUGH if config.run.gpu_memory else QUICK):
        return found, list(_layout_lines(config, gib, search.host_bytes, found))
    room = f"--gpu-memory {gib:g} GiB" if config.run.gpu_memory else f"{gib:g} GiB"
    more_host = f" or --host-memory ({search.host_bytes / GIB:.4g} GiB for each GPU)" if cluster.on_gpu else ""
    problem = (
        f"No layout on {config.world_size} ranks fits {USABLE:.0%} of {room}; the smallest needs "
        f"{size_text(search.lowest)}. Raise --world-size{more_host}, or lower --seq-length."
    )
    if config.run.gpu_memory:
        raise UserError(problem)
    return [], [problem]


def _layout_lines(config: Config, gib: float, host_bytes: float, found: list[Candidate]) -> Iterator[str]:
    further = "" if config.run.gpu_memory else f" (--gpu-memory {gib:.4g} searches further)"
    yield f"Layouts that fit {USABLE:.0%} of {gib:.4g} GiB, fastest first{further}:"
    columns, changes = [_columns(each) for each in found], [changes_result(config, each) for each in found]
    for row, change in zip(columns, changes):
        if change:
            row["micro-batch"] = f"*{row['micro-batch']}"
    names = [name for name in columns[0] if any(each[name] for each in columns)]
    yield from aligned([names, *([each[name] for name in names] for each in columns)], ">" * len(names))
    if any(each.on_host for each in found):
        yield f"The host is taken to have {host_bytes / GIB:.4g} GiB for each GPU; --host-memory sets that."
    if change := next(filter(None, changes), None):
        yield f"* This changes what is learned: {change}."
    yield f"The first is: {flags_of(config, found[0])}"
    if dropped := in_the_way(config, found[0]):
        yield f"Drop {', '.join(dropped)} to use it."
    if changes[0] and (same := next((each for each, change in zip(found, changes) if not change), None)):
        drop = f", without {', '.join(dropped)}" if (dropped := in_the_way(config, same)) else ""
        yield f"The first that learns the same{drop}: {flags_of(config, same)}"
    yield from (line[0].upper() + line[1:] + "." for line in _in_eight_bits(found[0]))


def changes_result(config: Config, chosen: Candidate) -> str | None:
    """Returns why this layout would learn something else than the job as given, or None."""
    if chosen.config.run.micro_batch_size == config.run.micro_batch_size:
        return None
    return per_micro_batch(config)


def _columns(each: Candidate) -> dict[str, str]:
    """One that is empty for all layouts is left out."""
    layout, config, flags = each.layout, each.config, each.config.parallel
    return {
        "TP": str(layout.tp),
        "CP": str(layout.cp),
        "DP": str(layout.dp),
        "PP": f"{layout.pp}x{layout.chunks}" if layout.chunks > 1 else str(layout.pp),
        "EP": str(layout.ep) if config.moe.num_experts else "",
        "ETP": str(layout.etp) if config.moe.num_experts else "",
        "ZeRO": f"{layout.zero_stage} in {flags.fsdp_size}" if flags.fsdp_size else str(layout.zero_stage),
        "sharding": flags.activation_sharding + (", kept" if flags.keep_gathered_activations else ""),
        "recompute": _recomputed(flags),
        "offload": _offloaded(config),
        "micro-batch": str(config.run.micro_batch_size),
        "split": str(flags.input_split_dim),
        "pairs": "on" if flags.pair_micro_batches == "on" else "",
        "schedule": "" if flags.pipeline_schedule == "1f1b" else flags.pipeline_schedule,
        "graphs": "off" if config.compute.cuda_graphs == "off" else "",
        "peak": size_text(each.peak),
        "host": size_text(each.on_host) if each.on_host else "",
        "step": _duration(each.seconds),
        "MFU": _mfu(each),
        "waits": f"{each.time.share(*LINK_AXES):.0%}",
        "idle": f"{each.time.share(IDLE):.0%}",
    }


def _recomputed(flags: ParallelConfig) -> str:
    if flags.recompute_granularity != "full":
        return " ".join(flags.recompute_modules) or flags.recompute_granularity or "none"
    layers = f"{flags.recompute_num_layers} layers" if flags.recompute_method else "full"
    return f"{layers} but attention" if flags.keep_attention_output else layers


def _offloaded(config: Config) -> str:
    share, layers = config.optimizer.offloaded_share, config.offload.cpu_offloading_num_layers
    parts = {f"{share:.0%} of state": share, f"{layers} layers": layers, "inputs": config.offload.checkpoint_in_cpu}
    return ", ".join(name for name, used in parts.items() if used)


def flags_of(config: Config, chosen: Candidate) -> str:
    """What makes `config`'s command this layout's, when it is added at the end."""
    old, new = config.flags, chosen.config.flags
    names = [*ALWAYS, fit.ETP] if config.moe.num_experts else [*ALWAYS]
    names += [name for name in CHOSEN if new[name] != old[name] or name in RESTATED]
    if "global_batch_size" not in config.given:  # or it would follow the layout
        names.append("global_batch_size")
    if "megatron_fsdp_main_grads_dtype" in config.given:  # it has no effect once --use-megatron-fsdp is dropped
        names.append("main_grads_dtype")
    if old["pair_micro_batches"] == "auto" and new["pair_micro_batches"] == "off":  # beside a given split, auto is off
        names.remove("pair_micro_batches")
    if chosen.layout.tp == 1:
        names.remove("activation_sharding")
    new |= {CHUNKS: new[CHUNKS] or 1, fit.ETP: chosen.layout.etp}
    if chosen.layout.zero_stage == 3:  # a shorthand for that stage may set this too
        new[ATTENTION_SHARDS] = chosen.layout.attention_sharding
    new["recompute_modules"] = " ".join(new["recompute_modules"])
    return " ".join(option(name) if new[name] is True else f"{option(name)} {new[name]}" for name in names if new[name])


def in_the_way(config: Config, chosen: Candidate) -> list[str]:
    """The given flags that no later flag takes back."""
    old, new = config.flags, chosen.config.flags
    names = [name for name, fixed in SHORTHANDS.items() if any(old[each] != new[each] for each in fixed)]
    shortened = config.given & {"recompute_activations", "checkpoint_activations", "moe_layer_recompute"}
    extent = "recompute_granularity", "recompute_method", "recompute_num_layers"
    lost = [name for name in CHOSEN if old[name] and not new[name] and name != CHUNKS]
    every_layer = old["recompute_method"] != "block" and old["recompute_num_layers"] in (None, 1)
    if old["recompute_granularity"] == new["recompute_granularity"] and every_layer:
        lost = [name for name in lost if name not in extent]
    names += [name for name in lost if not (shortened and name in extent)]
    return [option(name) for name in names if name in config.given]


def write_plan(path: str, config: Config, job: Candidate, found: list[Candidate]) -> None:
    def figures(each: Candidate) -> dict[str, object]:
        parts = {name.removeprefix("the "): seconds for name, seconds in each.time.parts.items() if seconds}
        return {
            "step_time_s": each.seconds,
            "peak_bytes": round(each.peak),
            "host_bytes": round(each.on_host),
            "parts_s": parts,
        }

    def change(each: Candidate) -> dict[str, object]:
        return {
            "flags": flags_of(config, each),
            "drop": in_the_way(config, each),
            "changes_result": changes_result(config, each),
        }

    layouts = [change(each) | figures(each) for each in found]
    try:
        if (cluster := config.run.cluster_file) and Path(path).exists() and Path(path).samefile(cluster):
            raise UserError(f"--plan-file {path} would overwrite --cluster-file {cluster}. Name another file.")
        write_output(Path(path), (json.dumps(figures(job) | {"layouts": layouts}, indent=1) + "\n").encode())
    except OSError as error:
        raise UserError(f"Cannot write --plan-file {path}: {error.strerror or error}. Name another file.") from None


def _tokens_a_second(job: Candidate) -> float:
    return job.config.run.full_batch(job.layout.dp) * job.config.model.seq_length / job.seconds


def _mfu(job: Candidate) -> str:
    config, peak = job.config, job.cluster.peak_tflops
    flops = _tokens_a_second(job) * flops_per_token(config.model, config.moe, causal=False, lora=config.lora)
    return f"{flops / config.world_size / peak / 1e12:.1%}" if peak else ""


def _split(job: Candidate) -> str:
    dim, count = Overlap(job.config, job.layout).split
    split = f"in {count} slices along {dim}" if count > 1 else "unsplit"
    pairs = job.config.parallel.pair_micro_batches == "on" and can_pair(job.config, job.microbatches)
    return f"{split}, paired" if pairs else split


def _duration(seconds: float) -> str:
    units = {"days": 86400, "hours": 3600, "minutes": 300, "s": 1}
    unit = next((unit for unit, least in units.items() if seconds >= least), "ms")
    value = seconds / (units | {"minutes": 60, "ms": 1e-3})[unit]
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
