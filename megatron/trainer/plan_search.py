"""The layouts that fit a GPU's memory. The model, the batch sizes and the precision stay as the user gave them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from megatron.config import Config, fit
from megatron.config.layout import Layout
from megatron.trainer.plan_memory import memory
from megatron.trainer.plan_rank import RankPlan
from megatron.trainer.plan_traffic import traffic

USABLE = 0.9  # of a GPU's memory; the rest is for CUDA's context, NCCL's buffers and the allocator's slack
UNSHAPED = dict.fromkeys(
    (
        "num_layers_per_virtual_pipeline_stage",
        "num_virtual_stages_per_pipeline_rank",
        "decoder_first_pipeline_num_layers",
        "decoder_last_pipeline_num_layers",
        "fsdp_size",
        "attention_weight_sharding",
        "recompute_method",
        "recompute_num_layers",
    )
)


@dataclass(frozen=True)
class Candidate:
    config: Config
    layout: Layout
    peak: float
    traffic: float
    idle: float  # the pipeline's bubble, as a share of the step

    @classmethod
    def of(cls, config: Config) -> "Candidate":
        layout = Layout.of(config, config.world_size)
        # A middle stage sends the most between stages, and the ends hold the most.
        ranks = [rank for rank in RankPlan.all_of(config, layout) if rank.pp_rank in (0, 1, layout.pp - 1)]
        sent = max(sum(traffic(rank).values()) for rank in ranks)
        return cls(config, layout, max(memory(rank).peak for rank in ranks), sent, idle_share(ranks[0]))


def idle_share(rank: RankPlan) -> float:
    bubble = (rank.layout.pp - 1) / rank.layout.chunks
    return bubble / (rank.microbatches + bubble)


def fitting(config: Config, gpu_bytes: float) -> tuple[list[Candidate], float]:
    """For each choice of sizes, the way to fit that sends least, least traffic first; and the lowest peak seen."""
    found, lowest = [], math.inf
    for sized in fit.layouts(config.replace(**UNSHAPED)):
        tp, cp, _, _ = fit.sizes(sized)
        if tp * cp > config.model.num_attention_heads:
            continue
        # Full recompute costs a third more arithmetic, which traffic does not show, so it is the last resort.
        for modes in ((None, "selective"), ("full",)):
            tried = list(_variants(sized, modes))
            lowest = min(lowest, *(each.peak for each in tried))
            if fits := [each for each in tried if each.peak <= USABLE * gpu_bytes]:
                found.append(min(fits, key=lambda each: each.traffic))
                break
    return sorted(found, key=lambda each: each.traffic), lowest


def _variants(config: Config, modes: tuple[str | None, ...]) -> Iterator[Candidate]:
    tp, _, pp, _ = fit.sizes(config)
    # ZeRO 1 sends no more than plain data parallelism, so stage 0 is never the better one.
    stages = (1, 2, 3) if config.world_size > tp * pp else (0,)
    for mode, stage, sharding in product(modes, stages, ("none", "sequence") if tp > 1 else ("none",)):
        yield Candidate.of(config.replace(recompute_granularity=mode, zero_stage=stage, activation_sharding=sharding))
