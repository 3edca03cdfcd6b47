"""Stored activations on the host: exact in every layout, hidden behind compute, and really gone from the device."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

from megatron.api import Block, Recipe
from megatron.engine.meter import MemoryMeter
from megatron.engine.step import Engine
from megatron.planner.offload import offloaded_by_chunk
from megatron.planner.rank import RankPlan
from megatron.tools.selfcheck import compare
from megatron.tools.selfcheck.compare import FAMILIES, LLAMA, Case, build_engine, random_batches, run_engine
from tests.parallel.events import record_step
from tests.parallel.exact import BOTH_SPLITS, CP, EP, ETP, PP, SPLITS, TP, assert_match, crossed
from tests.parallel.test_lora import LORA, assert_like_merged, run_adapted

ANY_SIZE = "--num-layers 4 --min-offloaded-tensor-size 0"
LAYERS = f"{ANY_SIZE} --cpu-offloading-num-layers 4"
NAMED = f"{ANY_SIZE} --fine-grained-activation-offloading --offload-modules"
ALL_NAMED = f"{NAMED} attn_norm qkv_linear core_attn attn_proj mlp_norm expert_fc1 moe_act"
FULL, PAIRED, SEQ = "--recompute-granularity full", "--pair-micro-batches on", SPLITS["seq2"]
EXPERTS = "--num-experts 5 --moe-aux-loss-coeff 0.1"
MODULES = "--recompute-granularity selective --recompute-modules"
INTERLEAVED = f"{PP} 2 --num-layers-per-virtual-pipeline-stage 1"
JOBS = [
    f"{LAYERS} {TP} 2 {LLAMA} --sequence-parallel {PAIRED}",
    f"{ALL_NAMED} {CP} 2 --zero-stage 3 --recompute-activations",
    f"{ALL_NAMED} {EP} 2 {EXPERTS} {FAMILIES['DeepSeek-V3']} --moe-shared-expert-intermediate-size 11",
    f"{LAYERS} {INTERLEAVED} {PAIRED}",
    f"{LAYERS} {PP} 2 --pipeline-schedule zero-bubble {FAMILIES['Qwen3.5']}",
    f"{ANY_SIZE} --checkpoint-in-cpu {FULL} {TP} 2 --activation-sharding hidden {PAIRED}",
    f"{LAYERS} {FULL} --recompute-method block --zero-stage 2 {FAMILIES['Granite 4']} --layer-mixers M*M*",
    f"{ALL_NAMED} {TP} 2 {EXPERTS} {MODULES} layernorm moe_act core_attn",
    f"{ANY_SIZE} --checkpoint-in-cpu {FULL} --keep-attention-output {CP} 2",
    f"{NAMED} fused_group_mlp {TP} 2 --sequence-parallel {EP} 2 {ETP} 1 {EXPERTS} --recompute-activations",
]


def copying(case, mesh, run=run_engine):
    """Returns what `run` does, and the bytes that were copied in each direction."""
    copied = Counter()
    mesh.link.observers.append(lambda event, launch: event == "launch" and copied.update({launch.kind: launch.bytes}))
    outcome = run(case, mesh)
    assert not mesh.link.unfinished
    return outcome, (copied["to_host"], copied["to_device"])


def outcomes_with_copies(pool, case, run=run_engine):
    outcomes, copied = zip(*pool.run(copying, case, run))
    assert all(there == back > 0 for there, back in copied)
    return outcomes


@pytest.mark.parametrize(("flags", "split"), list(crossed(JOBS, ["seq", "batch", "none"])))
def test_offload_matches_one_process(pool, flags, split):
    case = Case(2, f"{flags} {(SPLITS | BOTH_SPLITS)[split]}", steps=1, micro_batches=3)
    assert_match(case, outcomes_with_copies(pool, case))


def test_adapters_match_one_process(pool):
    case = Case(2, f"{LAYERS} {LORA} {TP} 2 {SEQ}", steps=1)
    assert_like_merged(case, outcomes_with_copies(pool, case, run_adapted))


def test_fp8_and_dropout_keep_their_bits_and_move_the_quantised_inputs(pool):
    job = f"{TP} 2 {SEQ} --bf16 --fp8-format hybrid --hidden-dropout 0.2 --attention-dropout 0.2"
    cases = [Case(2, f"{job} {more}", 1, precision="") for more in (f"{NAMED} qkv_linear", "--num-layers 4")]
    for moved, kept in zip(outcomes_with_copies(pool, cases[0]), pool.run(run_engine, cases[1])):
        assert moved.numbers == kept.numbers
        assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(moved.shards["weight"], kept.shards["weight"]))


class Checkpointed(Block):
    """It has saved-tensor hooks of its own, and calls the sublayers itself."""

    def forward(self, x, context):
        normed = torch.utils.checkpoint.checkpoint(self.attention_norm, x, use_reentrant=False)
        x = x + (yield from self.attention(normed, context))
        return x + (yield from self.mlp(self.mlp_norm(x), context))


def run_own_block(case, mesh):
    with mock.patch.object(compare, "Engine", partial(Engine, recipe=Recipe(block=Checkpointed))):
        return run_engine(case, mesh)


def test_a_users_block_matches_one_process(pool):
    case = Case(2, f"{LAYERS} {TP} 2 {SEQ} {PAIRED}", steps=1)
    assert_match(case, outcomes_with_copies(pool, case, run_own_block))


@pytest.mark.parametrize(
    "flags", [f"{LAYERS} {TP} 2 {SEQ}", f"{ALL_NAMED} {EP} 2 {EXPERTS} {PAIRED}", f"{LAYERS} {FULL}"]
)
def test_a_matmul_is_issued_under_every_copy(pool, flags):
    for flights in pool.run(record_step, Case(2, flags)):
        copies = [each for each in flights if each.launch.group == "host"]
        assert {each.launch.kind for each in copies} == {"to_host", "to_device"}
        assert [each.launch for each in copies if not each.under] == []


WIDE = "--hidden-size 64 --ffn-hidden-size 96 --kv-channels 16 --seq-length 64 --max-position-embeddings 64"


def moved_planned_and_peak(case, mesh):
    engine, batches = build_engine(case, mesh), random_batches(case.config, 1)
    engine.backward(batches, 0)  # on a CPU the meter would count the host's buffers as they grow
    with MemoryMeter() as meter:
        _, (moved, _) = copying(case, mesh, lambda *_: engine.backward(batches, 0))
    rank = RankPlan.all_of(case.config, mesh.layout, [mesh.pp.rank], gpu=False)[0]
    return moved, sum(offloaded_by_chunk(rank, rank.workload)), meter.peak


@pytest.mark.parametrize(
    "flags",
    [
        *(f"{NAMED} {module}" for module in ("attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm")),
        *(f"{NAMED} {module} {EXPERTS}" for module in ("expert_fc1", "moe_act", "fused_group_mlp")),
        f"{NAMED} attn_norm mlp_norm --recompute-activations",
        f"{NAMED} core_attn {SEQ}",  # keys that two slices save move once
        f"{NAMED} qkv_linear mlp_norm --activation-offload-fraction 0.5",
        f"{ALL_NAMED} {EXPERTS} {MODULES} moe_act layernorm",
        f"{LAYERS} {MODULES} mlp",
        f"{ANY_SIZE} --checkpoint-in-cpu {FULL} --keep-attention-output",
        f"{LAYERS} {LLAMA}",  # RoPE's tables are saved too, and stay
        f"{ANY_SIZE} --checkpoint-in-cpu {FULL} --recompute-num-layers 2 --num-layers 6",
    ],
)
def test_the_planned_bytes_move(pool, flags):
    ((moved, planned, _),) = pool.run(moved_planned_and_peak, Case(1, f"{WIDE} {flags}"))
    assert moved == pytest.approx(planned, rel=0.05) and moved > 0


def test_more_layers_take_no_more_of_the_device(pool):
    def growth(flags):
        cases = (Case(1, f"{WIDE} {SEQ} {flags} --num-layers {layers}") for layers in (4, 6))
        few, more = (pool.run(moved_planned_and_peak, case)[0][2] for case in cases)
        return more - few

    assert growth(f"{ANY_SIZE} --cpu-offloading-num-layers 6") < 0.02 * growth("")


def test_small_tensors_stay(pool):
    sizes = (3 * 64 * 64, 3 * 64 * 64 + 1)
    cases = (Case(1, f"{WIDE} {NAMED} qkv_linear {SEQ} --min-offloaded-tensor-size {size}") for size in sizes)
    assert [pool.run(moved_planned_and_peak, case)[0][:2] for case in cases] == [(3 * 8 * sizes[0],) * 2, (0, 0)]
