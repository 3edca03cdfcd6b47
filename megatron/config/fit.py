"""Whether a layout fits the model, the batch and the number of ranks; and if not, the nearest layouts that do."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, product
from typing import Any

from megatron.config import stages
from megatron.config.flag import LARGEST_FLOAT, option
from megatron.config.idle import features
from megatron.config.job import Config
from megatron.config.layout import expert_tensor_size

MOST_EXPERTS = 2**17  # in all layers
LARGEST_HALF = 65504
USABLE = 0.9  # of a GPU's memory; the rest is for CUDA's context, NCCL's buffers and the allocator's slack
AXES = (
    "tensor_model_parallel_size",
    "context_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
)
ETP = "expert_tensor_parallel_size"


def sizes(config: Config) -> tuple[int, ...]:
    """Returns the sizes of TP, CP, PP and EP."""
    return tuple(getattr(config.parallel, axis) for axis in AXES)


def data_parallel_size(config: Config) -> int:
    return config.world_size // math.prod(sizes(config)[:3])


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def size_problems(config: Config) -> Iterator[str]:
    """The problems that other sizes of the axes could cure."""
    yield from _world_problems(config)
    yield from _tensor_problems(config)
    yield from stages.size_problems(config)
    ep, experts = config.parallel.expert_model_parallel_size, config.moe.num_experts
    if ep > 1 and experts is None:
        yield f"--expert-model-parallel-size {ep} has no experts to share out; give --num-experts, or drop it."
    elif ep > (experts or 1):
        yield f"--expert-model-parallel-size {ep} is above --num-experts {experts}: every rank needs an expert."


def other_problems(config: Config) -> Iterator[str]:
    """The problems between sections that no sizes cure."""
    parallel, pattern = config.parallel, config.moe.moe_layer_freq
    yield from stages.layout_problems(config)
    if parallel.input_split_dim == "batch" and config.run.micro_batch_size == 1 and parallel.input_split_count > 1:
        yield "--input-split-dim batch cannot slice --micro-batch-size 1; use --input-split-dim seq."
    for flag, words in config.unused.flags:
        needs = flag.rule.needs if flag.rule.handling == "refused" else ""
        if needs and features(config)[needs][0] and not flag.changes_nothing(words):
            yield flag.refusal
    optimizer, cut = config.optimizer, max(parallel.tensor_model_parallel_size, expert_tensor_size(config))
    if optimizer.method == "muon" and optimizer.muon_tp_mode == "blockwise" and cut > 1:
        yield (
            "--muon-tp-mode blockwise is not supported: its update depends on the TP size. --muon-tp-mode duplicated "
            "gives that of TP 1, on whole matrices."
        )
    if config.run.full_validation and config.data.mock_data:
        yield "--full-validation reads its data to the end, and --mock-data has none; give --valid-data-path."
    if parallel.pipeline_schedule == "zero-bubble" and parallel.pipeline_model_parallel_size > 1:
        if parallel.zero_stage > 1:
            yield (
                "--pipeline-schedule zero-bubble adds to a layer's gradients after its backward, and ZeRO "
                f"{parallel.zero_stage} has sent them off by then; use --zero-stage 1, or --pipeline-schedule 1f1b."
            )
        if stages.Stages.of(config).chunks > 1:
            yield (
                "--pipeline-schedule zero-bubble takes one stage on each rank, and this pipeline is interleaved; drop "
                "the virtual stages, or use --pipeline-schedule 1f1b."
            )
    if parallel.attention_weight_sharding == "ep" and config.moe.num_experts is None:
        yield "--attention-weight-sharding ep needs experts (--num-experts); without them use fsdp."
    if parallel.weight_split_count > config.model.hidden_size:
        yield f"--weight-split-count {parallel.weight_split_count} is above --hidden-size: a chunk needs a column."
    if config.model.xielu and config.moe.num_experts:
        yield "--xielu is for dense MLPs; drop --num-experts, or choose another activation."
    if config.model.num_layers * (config.moe.num_experts or 0) > MOST_EXPERTS:
        yield f"--num-layers x --num-experts must be at most {MOST_EXPERTS:,}; lower one of them."
    if config.model.hybrid_layer_pattern and ("E" in config.model.symbols) != bool(config.moe.num_experts):
        yield "--hybrid-layer-pattern must have an E if --num-experts is given, and only then; change one."
    if config.moe.num_experts and isinstance(pattern, tuple) and len(pattern) != config.model.num_layers:
        yield f"--moe-layer-freq lists {len(pattern)} layers, but --num-layers is {config.model.num_layers}."


def range_problems(config: Config) -> Iterator[str]:
    """Numbers that do not fit the type in which they are used."""
    fp16, optimizer = config.compute.fp16, config.optimizer
    if fp16 and (config.model.clip_qkv or 0) > LARGEST_HALF:
        yield f"--clip-qkv {config.model.clip_qkv:g} is above {LARGEST_HALF:,}, the largest number of --fp16; drop it."
    for name in optimizer.narrow_master_flags if fp16 else ():
        yield (
            f"A 16-bit {name} needs --bf16: under --fp16 such master weights would lose small updates. "
            "Use --bf16, or drop the flag, which takes 2 more bytes a parameter."
        )
    scale = (optimizer.loss_scale or optimizer.initial_loss_scale) if fp16 else 1
    if config.moe.num_experts and (weight := config.moe.moe_z_loss_coeff or 0) * scale > LARGEST_FLOAT:
        times = f" times the loss scale, {scale:g}," if fp16 else ""
        yield f"--moe-z-loss-coeff {weight:g}{times} does not fit in fp32; lower it. 1e-3 is usual."


def layouts(config: Config, breadth: int) -> Iterator[Config]:
    """The choices of the four sizes, and of ETP, that fit the job's ranks, the nearest to the job's own first.

    Each axis tries its `breadth` nearest sizes, which bounds the work however many divisors the world has.
    """
    world, asked, model = config.world_size, sizes(config), config.model
    most = (
        model.num_attention_heads,
        max(model.num_attention_heads, asked[1]),
        model.num_layers,
        config.moe.num_experts,
    )
    tried = [
        sorted((size for size in divisors(world) if size <= (limit or 1)), key=lambda size: max(size / old, old / size))
        for old, limit in zip(asked, most)
    ]
    given, etp = config.parallel.expert_tensor_parallel_size, expert_tensor_size(config)
    choices = [
        dict(zip((*AXES, ETP), (tp, cp, pp, ep, each)))
        for tp, cp, pp, ep in product(*(axis[:breadth] for axis in tried))
        if world % (tp * cp * pp) == 0
        for each in ([given, *(new for new in {1, tp} if new != (given or tp))] if config.moe.num_experts else [given])
        if world % (ep * pp) == 0
    ]
    holders = etp * asked[2] * asked[3]  # of one copy of the experts

    def distance(choice: dict[str, Any]) -> tuple[float, ...]:
        """The fewest changes. Then, so that it fits in memory, no more experts on a GPU, and those whole."""
        tp, _, pp, ep, each = choice.values()
        crowding = max(holders / ((each or tp) * pp * ep), 1) if config.moe.num_experts else 1
        ratios = [abs(math.log(choice[axis] / old)) for axis, old in zip(AXES, asked)]
        return len(_changes(config, choice)), crowding, sum(ratios), each or tp

    candidates = (config.replace(**choice) for choice in sorted(choices, key=distance))
    return (candidate for candidate in candidates if not any(size_problems(candidate)))


Peak = Callable[[Config], float]  # a job's GiB on a GPU


def _nearest(config: Config, peak: Peak | None) -> list[str]:
    """Returns up to three layouts near this one.

    With `peak`, they are those within --gpu-memory; or else two, and the smallest of the dozen nearest.
    """
    others = list(islice(layouts(config, breadth=8), 12 if peak else 3))
    found = [
        " ".join(f"{option(axis)} {size}" for axis, size in _changes(config, vars(other.parallel)).items())
        for other in others
    ]
    if not (peak and others):
        return found
    peaks = dict(zip(found, map(peak, others)))
    within = [flags for flags in found if peaks[flags] <= USABLE * (config.run.gpu_memory or 0)]
    chosen = within[:3] or dict.fromkeys([*found[:2], min(found, key=peaks.__getitem__)])
    return [f"{flags} (about {peaks[flags]:,.1f} GiB a GPU)" for flags in chosen]


def advice(config: Config, peak: Peak | None = None) -> str:
    """The nearest layouts that fit these ranks, and the nearest numbers of ranks that fit this layout."""
    nearest = _nearest(config, peak)
    tp, cp, pp, ep = sizes(config)
    unit = pp * math.lcm(tp * cp, expert_tensor_size(config) * ep)
    around = range(max(config.world_size // unit - 64, 1), config.world_size // unit + 65)
    worlds = sorted((count * unit for count in around), key=lambda world: abs(world - config.world_size))
    fitting = islice((world for world in worlds if not any(size_problems(config.replace(world_size=world)))), 2)
    sentences = [f"Nearest layouts that fit {_ranks(config.world_size)}: {'; or '.join(nearest)}."] if nearest else []
    if counts := " or ".join(map(str, sorted(fitting))):
        how = " (give --world-size)" if config.run.dry_run else ""
        sentences.append(f"The layout as given fits {counts} ranks{how}.")
    return " ".join(sentences)


def _changes(config: Config, choice: Mapping[str, Any]) -> dict[str, int]:
    return {axis: choice[axis] for axis in (*AXES, ETP) if choice[axis] != getattr(config.parallel, axis)}


def _ranks(count: int) -> str:
    return f"{count} rank{'s' if count > 1 else ''}"


def _world_problems(config: Config) -> Iterator[str]:
    tp, cp, pp, ep = sizes(config)
    if config.world_size % (tp * cp * pp):
        factors = " x ".join(f"{option(axis)} {size}" for axis, size in zip(AXES, (tp, cp, pp)) if size > 1)
        yield f"The job has {_ranks(config.world_size)}, which is not a multiple of {factors}."
        return
    stage, etp, fsdp = config.world_size // pp, expert_tensor_size(config), config.parallel.fsdp_size
    if stage % (etp * ep):
        default = " (TP's, by default)" if config.parallel.expert_tensor_parallel_size is None else ""
        cut = f" x {option(ETP)} {etp}{default}" if etp > 1 else ""
        ranks_text = f"{_ranks(stage)} of a stage" if pp > 1 else _ranks(stage)
        yield f"--expert-model-parallel-size {ep}{cut} must divide the {ranks_text}."
    elif fsdp and config.parallel.zero_stage:
        holders = stage // (etp * ep)
        if fsdp not in (fits := [each for each in divisors(holders) if each * etp * ep % tp == 0]):
            rule = "DP x CP / EP" if etp == tp else "TP x CP x DP / (ETP x EP)"
            whole = ", and keep TP groups whole" if etp * ep % tp else ""
            listed = ", ".join(map(str, fits))
            yield f"--fsdp-size {fsdp} must divide {rule}, which is {holders}{whole}: use one of {listed}."
    yield from config.run.batch_problems(data_parallel_size(config))


def _tensor_problems(config: Config) -> Iterator[str]:
    model, moe, tp = config.model, config.moe, config.parallel.tensor_model_parallel_size
    etp = expert_tensor_size(config)
    cuts_experts = moe.num_experts and etp == tp
    widths = {
        **{name: heads for name, (heads, _) in model.grouped_heads().items()},
        "--hidden-size": model.hidden_size,
        "--ffn-hidden-size": model.mlp_width,
        "the padded vocabulary of": model.padded_vocab_size,
        "--moe-ffn-hidden-size": cuts_experts and moe.moe_ffn_hidden_size,
        "--moe-shared-expert-intermediate-size": cuts_experts and moe.moe_shared_expert_intermediate_size,
    }
    if moe.num_experts and not cuts_experts and etp > (width := moe.moe_ffn_hidden_size or model.mlp_width):
        yield f"{option(ETP)} {etp} is above an expert's width of {width}: every rank needs a part."
    if narrow := [f"{name} {width}" for name, width in widths.items() if width and width < tp]:
        yield f"--tensor-model-parallel-size {tp} is above {' and '.join(narrow)}: every rank needs a part."
