"""The plan against real steps: state to the byte, the peak and the traffic within a margin."""

import io
import re
import shlex
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from random import Random

import pytest
import torch
import torch.distributed as dist

from megatron.api import Block, Recipe, train
from megatron.batch import Batch
from megatron.config import parse
from megatron.config.layout import Layout
from megatron.engine.meter import MemoryMeter
from megatron.engine.step import Engine
from megatron.errors import UserError
from megatron.launch.place import locate
from megatron.optim.optimizer import Rates
from megatron.parallel.mesh import Mesh
from megatron.planner.memory import memory, schedule_of
from megatron.planner.rank import RankPlan
from megatron.planner.report import describe
from megatron.planner.traffic import traffic
from megatron.spec.model import flops_per_token
from megatron.trainer.dry_run import dry_run
from megatron.trainer.session import opened
from tests.config.jobs import job
from tests.ranks import Ranks

GPT = (
    "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64 "
    "--padded-vocab-size 512 --attention-dropout 0"
)
LLAMA = (
    f"{GPT} --normalization RMSNorm --swiglu --ffn-hidden-size 176 --position-embedding-type rope --hidden-dropout 0 "
    "--disable-bias-linear --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 2"
)
MOE = f"{LLAMA} --num-experts 4 --moe-aux-loss-coeff 0.01"
LATENT = """--multi-latent-attention --position-embedding-type rope --q-lora-rank 24 --kv-lora-rank 16 --qk-head-dim 16
    --qk-pos-emb-head-dim 8 --v-head-dim 16"""
ALL_HEADS = "--normalization RMSNorm --qk-layernorm --qk-layernorm-scope projection"
TP, CP = "--tensor-model-parallel-size 2", "--context-parallel-size 2"
PP, EP = "--pipeline-model-parallel-size 2", "--expert-model-parallel-size 2"
FOLDED = f"{TP} {EP} --expert-tensor-parallel-size 1 --moe-router-force-load-balancing"
CHUNKS, PAIRED = "--num-virtual-stages-per-pipeline-rank 2", "--pair-micro-batches on"
ZERO_BUBBLE = "--pipeline-schedule zero-bubble"
MODULES = "--recompute-granularity selective --recompute-modules"
LAYOUTS = {
    "tp": (2, f"{GPT} {TP}"),
    "sequence-parallel, zero 1, bf16": (4, f"{LLAMA} {TP} --sequence-parallel --zero-stage 1 --bf16"),
    "ulysses, zero 2": (2, f"{LLAMA} {CP} --zero-stage 2"),
    "norms on both sides, hidden": (2, f"{LLAMA} {TP} --activation-sharding hidden --norm-placement both"),
    "norms after": (2, f"{GPT} {TP} --norm-placement post"),
    "8 bits": (4, f"{LLAMA} {TP} --compress-activations int8 --compress-gradients int8"),
    "kept gathers": (2, f"{LLAMA} {TP} --sequence-parallel --keep-gathered-activations"),
    "zero 3, micro-batches": (2, f"{LLAMA} --zero-stage 3 --num-layers 2 --global-batch-size 16"),
    "latent, ulysses": (2, f"{LLAMA} {LATENT} --num-query-groups 4 --qk-layernorm {CP}"),
    "prediction, latent": (2, f"{LLAMA} {LATENT} --num-query-groups 4 --mtp-num-layers 2 {TP}"),
    "prediction, pipeline": (2, f"{LLAMA} --mtp-num-layers 1 {PP} --global-batch-size 8"),
    "gates, all heads normed": (2, f"{LLAMA} {TP} {ALL_HEADS} --attention-output-gate --softmax-type learnable"),
    "clamped": (2, f"{GPT} {TP} --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 7"),
    "2d": (4, f"{LLAMA} --spmd-2d-sharding 2"),
    "zero 3, full recompute": (2, f"{GPT} --zero-stage 3 --recompute-granularity full"),
    "pipeline, selective": (2, f"{GPT} {PP} --recompute-activations --global-batch-size 8"),
    "kept attention": (2, f"{LLAMA} {CP} --num-layers 8 --recompute-granularity full --keep-attention-output"),
    "recomputed MLP": (2, f"{LLAMA} {TP} --sequence-parallel {MODULES} mlp layernorm"),
    "recomputed experts": (2, f"{MOE} {EP} {LATENT} --num-query-groups 4 {MODULES} moe mla_up_proj layernorm"),
    "a stage with no layer": (2, f"{LLAMA} {PP} --pipeline-model-parallel-layout Etttt|L --global-batch-size 8"),
    "uneven chunks": (
        4,
        f"{GPT} {PP} --pipeline-model-parallel-layout E|ttt|t|L --zero-stage 3 --global-batch-size 16",
    ),
    "experts, zero 3": (4, f"{MOE} {EP} --zero-stage 3"),
    "folded experts": (
        4,
        f"{MOE} {FOLDED} --sequence-parallel --zero-stage 1 --moe-shared-expert-intermediate-size 64",
    ),
    "pairs": (2, f"{GPT} {TP} {PAIRED} --global-batch-size 8 --input-split-dim none"),
    "pairs, zero 3": (2, f"{LLAMA} {CP} {PAIRED} --zero-stage 3 --global-batch-size 8"),
    "pairs, interleaved": (4, f"{LLAMA} {TP} {PP} {CHUNKS} {PAIRED} --global-batch-size 12"),
    "zero-bubble": (2, f"{GPT} {PP} {ZERO_BUBBLE} --padded-vocab-size 128 --hidden-dropout 0 --global-batch-size 8"),
    "zero-bubble, four stages": (4, f"{LLAMA} {PP[:-1]}4 {ZERO_BUBBLE} --num-layers 8 --global-batch-size 12"),
    "prediction, zero 3": (2, f"{LLAMA} --mtp-num-layers 1 --zero-stage 3 --num-layers 2"),
    "folded experts, whole stream": (2, f"{MOE} {FOLDED}"),
}


@pytest.fixture(scope="module")
def on_ranks():
    worlds = {}

    def run(world, *call):
        if world not in worlds or worlds[world].closed:
            worlds[world] = Ranks(world)
        return worlds[world].run(*call)

    yield run
    for ranks in worlds.values():
        ranks.close()


def allocated(engine):
    """Weights, master weights, gradients and moments: the storages behind them, each counted once."""
    buckets, state = engine.store.buckets, engine.optimizer.state()
    kinds = [
        [bucket.weights for bucket in buckets],
        [bucket.master for bucket in buckets if bucket.master is not bucket.weights],
        [bucket.grad_shard for bucket in buckets] + [p.grad for p in engine.model.parameters() if p.grad is not None],
        [shard.tensor for shards in state.values() for shard in shards],
    ]
    return tuple(sum({id(t.untyped_storage()): t.untyped_storage().nbytes() for t in kind}.values()) for kind in kinds)


def measure(config):
    mesh, sent = Mesh(config, torch.device("cpu")), Counter()
    shape = config.run.micro_batch_size, config.model.seq_length
    tokens = torch.randint(config.model.vocab_size, shape, generator=torch.Generator().manual_seed(mesh.dp.rank))
    batch = Batch(tokens, tokens, torch.ones(shape), torch.arange(shape[1]).expand(shape))
    batches = [batch] * (config.run.global_batch_size // (shape[0] * mesh.dp.size))

    def count(event, launch):
        if event == "launch" and launch.kind != "receive":
            axis = {"tp": "TP", "cp": "CP", "ep": "EP", "ep_counts": "EP", "embedding": "PP"}.get(launch.group, "DP")
            leaving = (1 - 1 / len(launch.ranks)) * (2 if launch.kind == "all_reduce" else 1)
            sent["PP" if launch.kind == "send" else axis] += launch.bytes * (1 if launch.kind == "send" else leaving)

    with MemoryMeter() as meter:
        engine = Engine(config, mesh)
        meter.reset_peak()
        mesh.link.observers.append(count)
        engine.step(batches, 1, Rates(1e-3))
    mesh.close()
    return allocated(engine), meter.peak, sent


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_plan_matches_a_measured_step(on_ranks, name):
    world, flags = LAYOUTS[name]
    config = job(f"--global-batch-size {2 * world} {flags}", world)
    states, peaks, sent = zip(*on_ranks(world, measure, config))
    plan = describe(config, world)
    assert tuple(int(text.replace(",", "")) for text in re.findall(r"([\d,]+) bytes", plan)) in states

    ranks = RankPlan.all_of(config, layout := Layout.of(config, world), gpu=False)
    assert max(memory(rank, gpu=False).peak for rank in ranks) == pytest.approx(max(peaks), rel=0.15)
    if ZERO_BUBBLE in flags:  # the first stage runs as under one-forward-one-backward
        assert max(peaks) == peaks[0] and all(schedule_of(config, layout, False).postponed[1:])
    planned = [traffic(rank) for rank in ranks]
    for axis in planned[0]:
        most, slack = max(each[axis] for each in planned), 0.02 * sum(planned[0].values())
        assert most == pytest.approx(max(each[axis] for each in sent), rel=0.1, abs=slack), axis


@pytest.mark.parametrize(
    ("flags", "saver"),
    [
        (f"{LLAMA} --num-layers 8 --seq-length 16 --bf16 --fp8-format hybrid", "--fp8-param-gather"),
        (f"{MOE} {EP} {PAIRED} --input-split-dim none", "--ep-overlap-early-attn-memory-release"),
    ],
    ids=["fp8 weights", "late forward"],
)
def test_a_flag_saves_at_least_the_memory_that_the_plan_says(on_ranks, flags, saver):
    measured, planned = [], []
    for more in ("", saver):
        config = job(f"--global-batch-size 8 {flags} {more}", 2)
        measured.append(max(peak for _, peak, _ in on_ranks(2, measure, config)))
        planned.append(memory(RankPlan.all_of(config, Layout.of(config, 2), gpu=False)[0], gpu=False).peak)
    assert 0 < planned[0] - planned[1] <= measured[0] - measured[1]
    assert planned == pytest.approx(measured, rel=0.15)


def held_by_each_pipeline_rank(config):
    """Builds the ranks of a job of any size, one at a time, with no memory and no peers."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    layout, held = Layout.of(config, config.world_size), {}
    for rank in range(layout.world_size):
        place = layout.coordinates(rank)
        if place["cp"] == place["dp"] == 0:
            dist.destroy_process_group()
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.world_size)
            held[place["tp"], place["pp"]] = allocated(Engine(config, Mesh(config, torch.device("meta"))))
    return held


SWITCHES = (
    "--swiglu",
    "--bf16",
    "--disable-bias-linear",
    "--add-qkv-bias",
    "--qk-layernorm",
    "--no-fused-qkv",
    "--untie-embeddings-and-output-weights",
    "--normalization RMSNorm",
    "--position-embedding-type none",
    "--optimizer sgd",
    "--grad-reduce-in-bf16",
    "--moe-layer-freq 2",
    "--softmax-type learnable",
    "--moe-router-bias",
    "--moe-shared-expert-intermediate-size 5 --moe-shared-expert-gate",
    "--position-embedding-type rope --mtp-num-layers 2",
    "--moe-shared-expert-intermediate-size 13",
    "--attention-weight-sharding both",
    "--attention-weight-sharding none",
)


@pytest.mark.parametrize("seed", range(20))
def test_state_is_exact_for_any_model_and_layout(on_ranks, seed):
    random = Random(seed)
    tp, cp, pp, ep, rest = (random.choice(sizes) for sizes in ((1, 2, 3), (1, 2), (1, 2), (1, 2), (1, 2, 3)))
    flags = [switch for switch in SWITCHES if random.random() < 0.3]
    stage = 3 if any("attention-weight" in switch for switch in flags) else random.randrange(4)
    flags += [
        "--num-layers 3 --hidden-size 20 --kv-channels 6 --ffn-hidden-size 29 --padded-vocab-size 131",
        f"--num-attention-heads 10 --num-key-value-heads {random.choice((1, 2, 5, 10))} --zero-stage {stage}",
        f"--tensor-model-parallel-size {tp} --context-parallel-size {cp} --pipeline-model-parallel-size {pp}",
        f"--fsdp-size {random.choice((1, cp, rest, cp * rest))}",
        f"--expert-model-parallel-size {ep} --num-experts {random.choice((3,) if ep > 1 else (1, 3))}",
    ]
    latent = f"{LATENT} --num-key-value-heads 10" if "--add-qkv-bias" not in flags else ""
    flags.append(random.choice(("", latent, ALL_HEADS, "--attention-output-gate")))
    config = job(" ".join(flags), tp * cp * pp * ep * rest)
    (held,) = on_ranks(1, held_by_each_pipeline_rank, config)
    planned = RankPlan.all_of(config, Layout.of(config, config.world_size))
    for rank in planned:
        state = rank.state
        assert (state.weights, state.master, state.gradients, state.moments) == held[
            rank.workload.tp_rank, rank.pp_rank
        ]


LLAMA_8B = (
    f"{LLAMA} --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --num-query-groups 8 "
    "--seq-length 8192 --max-position-embeddings 8192 --padded-vocab-size 128256 --bf16 --micro-batch-size 1 "
    "--global-batch-size 64 --dry-run --world-size 8"
)


def test_the_plan_shows_each_ranks_heads_layers_and_experts_and_each_classes_shards():
    flags = "--num-layers 5 --num-attention-heads 6 --num-key-value-heads 3 --kv-channels 8 --num-experts 3"
    plan = describe(job(f"{flags} {TP} {PP} {EP} --zero-stage 3 --padded-vocab-size 128", 24), 24)
    assert "24 ranks = TP 2 x CP 1 x DP 6 x PP 2" in plan
    for line in ("heads by TP rank: 0-2 | 3-5", "value heads by TP rank: 0-1 | 1-2", "PP rank: 0-2 | 3-4", "0-1 | 2"):
        assert line in plan
    assert re.findall(r"(attention|expert|dense) +(\d) \(", plan) == [
        ("attention", "2"),
        ("expert", "3"),
        ("dense", "6"),
    ]


def test_zero_1_holds_what_megatron_documents():
    config = job(f"{LLAMA_8B} --zero-stage 1")
    (rank,) = RankPlan.all_of(config, Layout.of(config, 8))
    assert sum(rank.state) / 8_030_261_248 == pytest.approx(6 + 12 / 8, rel=1e-4)


def test_when_nothing_fits_the_smallest_need_is_named():
    with pytest.raises(UserError, match=r"the smallest needs 1\d\.\d\d GiB"):
        dry_run(job(f"{LLAMA_8B} --gpu-memory 4"))


@pytest.mark.parametrize(("flags", "rows"), [("", "50,304"), ("--vocab-size 1000", "1,024")])
def test_missing_files_do_not_stop_a_dry_run_and_what_is_assumed_is_said(capsys, tmp_path, flags, rows):
    words = f"{GPT.replace('--padded-vocab-size 512', flags)} --micro-batch-size 1 --lr 1 --train-iters 1 --dry-run"
    words += " ".join(f" --{name} {tmp_path / 'absent'}" for name in ("data-path", "vocab-file", "merge-file", "load"))
    dry_run(parse(shlex.split(words)))
    plan = capsys.readouterr().out
    assert f"vocabulary {rows}" in plan
    assert [line.split()[2] for line in plan.splitlines() if line.startswith("Assumed")] == [
        "flags",
        "tokenizer,",
        "data",
        "GPUs",
    ]


class Gated(Block):
    def __init__(self, builder, layer):
        super().__init__(builder, layer)
        self.gate = torch.nn.Linear(64, 3 + layer)


def planned_and_held(flags):
    """The plans of a dry run and of a real start, and what this rank then holds."""
    argv, recipe, text = flags.split(), Recipe(block=Gated), io.StringIO()
    with redirect_stdout(text), redirect_stderr(text):
        train([*argv, "--dry-run"], recipe=recipe)
        with opened(parse(argv, 2).replace(**recipe.names), locate(), recipe) as (started, _):
            return text.getvalue(), allocated(started.engine)


def test_the_plan_counts_a_blocks_own_parameters(on_ranks):
    flags = f"{GPT} {PP} --micro-batch-size 1 --lr 1 --train-iters 1 --mock-data"
    flags += " --tokenizer-type NullTokenizer --vocab-size 9"
    (text, first), (_, second) = on_ranks(2, planned_and_held, flags)
    stock = re.search(r"([\d,]+) parameters", describe(parse(flags.split(), 2), 2))[1]
    assert re.findall(r"([\d,]+) parameters", text) == [f"{int(stock.replace(',', '')) + 65 * (3 + 4 + 5 + 6):,}"] * 2
    sizes = tuple(int(each.replace(",", "")) for each in re.findall(r"([\d,]+) bytes", text))
    assert sizes in (first * 2, second * 2)


def test_a_dry_run_counts_no_replaced_part_and_survives_a_block_that_reads_values(capsys):
    def planned(block):
        flags = f"{GPT} --micro-batch-size 1 --lr 1 --train-iters 1 --tokenizer-type NullTokenizer --vocab-size 9"
        train([*flags.split(), "--dry-run"], recipe=Recipe(block=block))
        text = capsys.readouterr().out
        return int(re.search(r"Model +([\d,]+) parameters", text)[1].replace(",", "")), text

    empty, _ = planned(lambda builder, layer: torch.nn.Identity())
    assert planned(lambda builder, layer: torch.nn.Linear(2, 3))[0] == empty + 4 * 9
    count, text = planned(lambda builder, layer: torch.ones(()).item())
    assert count == planned(Block)[0] > empty and "Assumed: your block has the stock parameters" in text


def test_flops_count_only_the_keys_in_the_window():
    mistral = job(f"{LLAMA_8B} --padded-vocab-size 32000 --seq-length 32768 --max-position-embeddings 32768").model
    moe = job().moe
    flops = [
        flops_per_token(replace(mistral, window_size=window), moe, causal=True)
        for window in (None, (4095, 0), (40000, 0))
    ]
    assert flops[0] / flops[1] == pytest.approx(1.41, abs=0.005) and flops[2] == flops[0]


def test_flops_of_latent_attention_and_prediction_are_those_of_the_matmuls():
    config = job(f"{LLAMA} {LATENT} --num-query-groups 4 --mtp-num-layers 2")
    attention = 64 * (24 + 16 + 8) + 4 * (24 * 24 + 16 * 32 + 16 * 64) + 4 * 64 * (24 + 16)
    expected = 6 * (attention + 3 * 64 * 176) + 2 * 128 * 64 + 3 * 512 * 64
    assert flops_per_token(config.model, config.moe, causal=False) == 6 * expected
