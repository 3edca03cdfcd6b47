"""A job's plan, from its flags alone: what start-up and `--dry-run` print."""

import math
from collections.abc import Iterable, Iterator, Sequence

from domino.slices import share
from megatron.config import Config
from megatron.config.fit import USABLE
from megatron.config.layout import WEIGHT_CLASSES, Layout, kv_heads_of
from megatron.planner.host import host_memory
from megatron.planner.memory import memory, schedule_of
from megatron.planner.rank import RankPlan
from megatron.planner.rounds import idle_share
from megatron.planner.state import State
from megatron.planner.traffic import traffic, weight_traffic
from megatron.spec.model import ModelSpec
from megatron.spec.schedule import Overlap
from megatron.spec.timetable import Timetable

GIB = 2**30


def describe(config: Config, world_size: int, spec: ModelSpec | None = None, gpu_gib: float | None = None) -> str:
    """The model's vocabulary must be known. `spec` is for a model that the flags do not describe in full.

    Given a GPU's memory, the plan says whether the job fits.
    """
    layout = Layout.of(config, world_size)
    ranks = RankPlan.all_of(config, layout, spec=spec)
    sections = {
        "Model": _model(config, ranks[0].spec),
        "Mesh": _mesh(ranks[0]),
        "Batch": _batch(ranks[0]),
        "Memory": _memory(ranks, gpu_gib),
        "Host": _host(ranks),
        "Traffic": _traffic(ranks),
        "Weights": _weights(ranks),
    }
    return "\n".join(section(name, lines) for name, lines in sections.items())


def section(name: str, lines: Iterable[str]) -> str:
    return "\n".join(f"{'' if at else name:9}{line}" for at, line in enumerate(lines))


def _model(config: Config, spec: ModelSpec) -> Iterator[str]:
    model, moe, depths = config.model, config.moe, config.model.mtp_num_layers or 0
    weights = [weight for weight in spec.weights.values() if weight.role != "buffer"]
    total, in_experts = (sum(math.prod(w.shape) for w in weights if w.expert or every) for every in (True, False))
    unvisited = in_experts - in_experts * moe.moe_router_topk // (moe.num_experts or 1)
    yield f"{total:,} parameters" + (f", of which a token meets {total - unvisited:,}" if moe.num_experts else "")
    yield (
        f"{model.num_layers} layers, hidden {model.hidden_size}, {model.num_attention_heads} heads "
        f"({model.kv_heads} key-value), MLP {model.mlp_width}, vocabulary {model.vocab_size:,}"
        + (f", {moe.num_experts} experts (top {moe.moe_router_topk})" if moe.num_experts else "")
    )
    if ahead := sum(math.prod(w.shape) for w in weights if 0 <= w.layer.depth - model.num_layers < depths):
        noun = "layers" if depths > 1 else "layer"
        yield f"multi-token prediction adds {depths} {noun}, with {ahead:,} of those parameters"
    if (lora := config.lora).lora_rank:
        trained = sum(math.prod(w.shape) for w in weights if not w.frozen)
        yield f"LoRA of rank {lora.lora_rank} and scale {lora.scale:g} trains {trained:,} of those parameters"


def _mesh(rank: RankPlan) -> Iterator[str]:
    layout, model = rank.layout, rank.config.model
    kept = rank.workload.sharding != "none" and not rank.workload.gathers_again
    flags = rank.config.parallel
    detail = " ".join(filter(flags.recomputes, map(str.lower, flags.recompute_modules)))
    if flags.recompute_granularity == "full" and flags.keep_attention_output:
        detail = "attention's output is kept"
    ranks = "ranks" if layout.world_size > 1 else "rank"
    etp = f" x ETP {layout.etp}" if layout.folded else ""
    yield (
        f"{layout.world_size} {ranks} = TP {layout.tp} x CP {layout.cp} x DP {layout.dp} "
        f"x PP {layout.pp}; EP {layout.ep}{etp}; "
        f"ZeRO {layout.zero_stage}; "
        f"activation sharding {rank.workload.sharding}{', gathers kept' if kept else ''}; "
        f"recompute {flags.recompute_granularity or 'none'}{f' ({detail})' if detail else ''}"
    )
    heads = [share(model.num_attention_heads, layout.tp, tp) for tp in range(layout.tp)]
    if layout.tp > 1:
        yield "heads by TP rank: " + _ranges(heads)
        if model.kv_heads < model.num_attention_heads:
            per_kv = model.num_attention_heads // model.kv_heads
            yield "key-value heads by TP rank: " + _ranges([kv_heads_of(own, per_kv) for own in heads])
    if layout.cp > 1:
        for count in sorted({len(own) for own in heads}, reverse=True):
            parts = [share(count, layout.cp, cp) for cp in range(layout.cp)]
            yield f"of a TP rank's {count} heads, by CP rank: " + _ranges(parts)
    if layout.pp > 1:
        stages = layout.stage_layers()
        held = ["+".join(_ranges([stage]) for stage in stages[pp :: layout.pp]) for pp in range(layout.pp)]
        yield "layers by PP rank: " + " | ".join(held)
    if layout.ep > 1:
        experts = rank.config.moe.num_experts or 0
        yield "experts by EP rank: " + _ranges([share(experts, layout.ep, ep) for ep in range(layout.ep)])


def _batch(rank: RankPlan) -> Iterator[str]:
    config, layout = rank.config, rank.layout
    timetable = Timetable(config.run, config.model.seq_length, layout.dp)
    yield (
        f"{timetable.full_batch} samples of {config.model.seq_length:,} tokens = DP {layout.dp} x {rank.microbatches} "
        f"micro-batches x {config.run.micro_batch_size}; {timetable.iterations:,} iterations"
    )
    dim, count = Overlap(config, layout).split
    split = f"{count} slices along {dim}" if count > 1 else "no slices"
    if config.parallel.input_split_dim == "auto":
        split += ", until auto has timed the others"
    if Overlap(config, layout).timed_on_gpus:
        split += ", until auto has timed the others on GPUs"
    schedule = schedule_of(config, layout)
    if layout.pp > 1:
        split += f"; the pipeline's bubble is {idle_share(schedule, rank.microbatches):.0%} of a step"
    yield split
    if schedule.paired and rank.microbatches > 1:
        if all(map(schedule.pairs_on, range(layout.pp))):
            yield "each forward pass runs under another micro-batch's backward"
        else:
            yield (
                "only the last stage pairs its micro-batches, since the stages before each one that does would hold "
                "one more; interleave (--num-virtual-stages-per-pipeline-rank 2) to pair on all"
            )
    if schedule.postponed:
        counts = " | ".join(f"{late} of {units}" for late, units in zip(schedule.postponed, schedule.units))
        yield f"zero-bubble postpones the weight gradients of so many layers and heads, by PP rank: {counts}"


def _memory(ranks: list[RankPlan], gpu_gib: float | None) -> Iterator[str]:
    rank = max(ranks, key=lambda each: memory(each).peak)
    used, on_cpu = memory(rank), max(memory(each, gpu=False).peak for each in ranks)
    state, prefetches = used.state, any(bucket.stage == 3 for _, bucket in rank.buckets())
    exact = {
        "weights": state.weights,
        "master weights": state.master,
        "gradients": state.gradients,
        "optimizer moments": state.moments,
    }
    if state.staging:
        exact["offload buffers"] = state.staging
    rows = [[name, size_text(size), f"{size:,} bytes"] for name, size in exact.items()]
    if rank.layout.zero_stage == 3:
        rows[0][2] += "; ZeRO 3 gathers them from " + ("these shards" if state.staging else "the master weights")
    rows += [
        ["activations", size_text(used.activations), "estimated"],
        [
            "ZeRO buffers",
            size_text(used.buffers),
            "estimated; with the prefetched weights" if prefetches else "estimated",
        ],
    ]
    if used.beside_graphs:
        rows += [["beside graphs", size_text(used.beside_graphs), "estimated; CUDA graphs keep a pass's memory"]]
    rows += [["peak", size_text(used.peak), f"estimated; {size_text(on_cpu)} on CPUs"]]
    yield "on the fullest GPU" + (f", at PP rank {rank.pp_rank}" if rank.layout.pp > 1 else "") + ":"
    yield from aligned(rows, "<><")
    if gpu_gib:
        yield _verdict(ranks[0], used.peak / GIB, gpu_gib)


def _host(ranks: list[RankPlan]) -> Iterator[str]:
    held = max(map(host_memory, ranks), key=sum)
    parts = {
        "master weights and moments": held.optimizer,
        "activations": held.activations,
        "--async-save's copy": held.checkpoint,
    }
    if listed := ", ".join(f"{name} {size_text(size)}" for name, size in parts.items() if size):
        yield f"up to {size_text(sum(held))} of the host's memory for each GPU: {listed}"
    else:
        yield "nothing is offloaded to the host's memory"


def _verdict(rank: RankPlan, peak: float, gpu_gib: float) -> str:
    if peak <= USABLE * gpu_gib:
        return f"the job fits a GPU's {gpu_gib:.4g} GiB"
    if peak <= gpu_gib:
        verdict = (
            f"the job may not fit a GPU's {gpu_gib:.4g} GiB, since CUDA, NCCL and the allocator need about a tenth"
        )
    else:
        verdict = f"the job does not fit a GPU's {gpu_gib:.4g} GiB"
    eager = RankPlan.all_of(rank.config.replace(cuda_graphs="off"), rank.layout, spec=rank.spec)
    if (smaller := max(memory(each).peak for each in eager)) <= USABLE * gpu_gib * GIB:
        return f"{verdict}; with --cuda-graphs off it fits, in {size_text(smaller)}"
    return verdict


def _traffic(ranks: list[RankPlan]) -> Iterator[str]:
    sent = [traffic(rank) for rank in ranks]
    most = {axis: max(each[axis] for each in sent) for axis in sent[0]}
    axes = ", ".join(f"{axis} {size_text(size)}" for axis, size in most.items() if size)
    yield f"the most that a GPU sends in a step: {axes}" if axes else "none"
    if axes and (flags := ranks[0].config.compute.compression.flags):
        yield f"in 8 bits and their scales, by {flags}"


def _weights(ranks: list[RankPlan]) -> Iterator[str]:
    layout = ranks[0].layout
    rows = [["class", "ZeRO shards", "state a GPU", "DP traffic"]]
    for kind in WEIGHT_CLASSES:
        if held := max(sum(State.of(rank.buckets(kind), rank.workload)) for rank in ranks):
            axes = [axis for axis in layout.shard_axes(kind) if layout.size((axis,)) > 1]
            shards = str(layout.size(tuple(axes))) + (f" ({' x '.join(axes).replace('dense_', '')})" if axes else "")
            rows.append([kind, shards, size_text(held), size_text(max(weight_traffic(rank, kind) for rank in ranks))])
    yield from aligned(rows, "<<>>")


def _ranges(parts: Sequence[range]) -> str:
    def shown(part: range) -> str:
        return f"{part[0]}-{part[-1]}" if len(part) > 1 else f"{part[0]}"

    return " | ".join(shown(part) if part else "none" for part in parts)


def size_text(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{2 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def aligned(rows: list[list[str]], alignments: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths)).rstrip()
