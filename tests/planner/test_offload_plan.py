"""What the plan says of activations on the host: which move, their memory on both sides, and their time."""

from dataclasses import replace

import pytest

from benchmarks.gpu_parts.jobs import LLAMA_8B
from megatron.config import parse
from megatron.config.layout import Layout
from megatron.config.notices import notices
from megatron.errors import UserError
from megatron.planner.cluster import Cluster
from megatron.planner.host import host_memory
from megatron.planner.memory import memory
from megatron.planner.offload import offloaded, offloaded_by_chunk
from megatron.planner.rank import RankPlan
from megatron.planner.step import COPIES, step_time

NAMED = "--fine-grained-activation-offloading --offload-modules"
PIPELINE = "--pipeline-model-parallel-size 4"
STREAM = 8192 * 4096 * 2  # bytes


def job(flags, world=1):
    return parse(f"{LLAMA_8B} --train-iters 1 --lr 1e-4 --global-batch-size 32 {flags}".split(), world)


def ranks(flags, world=1):
    config = job(flags, world)
    return RankPlan.all_of(config, Layout.of(config, world))


def moved(rank):
    return sum(offloaded_by_chunk(rank, rank.workload))


def test_the_fraction_takes_the_earliest_modules_and_the_last_layer_stays():
    (rank,) = ranks(f"--num-layers 3 {NAMED} mlp_norm attn_proj --activation-offload-fraction 0.75")
    both = {"attn_proj": STREAM, "mlp_norm": STREAM}
    assert offloaded(rank, rank.workload) == [[{}, both, {"attn_proj": STREAM}, {}, {}]]


def test_the_host_holds_each_open_micro_batch_and_the_gpu_two_layers():
    rank, plain = ranks(f"{PIPELINE} {NAMED} attn_proj", 4)[0], ranks(PIPELINE, 4)[0]
    assert host_memory(rank).activations == 4 * 8 * STREAM
    assert memory(plain).peak - memory(rank).peak == pytest.approx((4 * 8 - 2) * STREAM)


def test_later_pipeline_ranks_keep_more():
    flags = f"{PIPELINE} {NAMED} attn_proj --delta-offload-bytes-across-pp-ranks {3 * STREAM}"
    assert [moved(rank) / STREAM for rank in ranks(flags, 4)] == [8, 8 - 1, 8 - 3, 0]  # of 4, 3, 2 and 1 open passes


def test_copies_are_free_until_they_outlast_a_layer_or_share_pcie():
    def waited(flags, cluster):
        return step_time(job(f"--tensor-model-parallel-size 2 {flags}", 2), cluster).parts[COPIES]

    few, nvlink = f"{NAMED} attn_norm mlp_norm", Cluster.of_gpus("H100")
    assert waited(few, nvlink) == 0 < waited(few, replace(nvlink, intra_node_bandwidth=20))
    slow, everything = replace(nvlink, host_bandwidth=0.1), "--cpu-offloading-num-layers 32"
    size = moved(ranks(f"--tensor-model-parallel-size 2 {everything}", 2)[0])
    assert waited(everything, slow) == pytest.approx(32 * 2 * size / 0.1e9, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--offload-modules core_attn", "--offload-modules (no --fine-grained-activation-offloading)"),
        (f"{NAMED} expert_fc1", "--offload-modules (no experts)"),
        ("--checkpoint-in-cpu", "--checkpoint-in-cpu (no full recompute)"),
    ],
)
def test_a_flag_with_nothing_to_move_is_listed(flags, said):
    assert said in notices(job(flags))[0]


def test_the_modules_must_be_named():
    with pytest.raises(UserError, match="--offload-modules core_attn"):
        job("--fine-grained-activation-offloading")
