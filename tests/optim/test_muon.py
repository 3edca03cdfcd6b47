"""Muon on real ranks, against the oracle's, which works on singular values."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.memory import META, pretended, reads_of_meta
from domino import private
from megatron.config.layout import Layout
from megatron.config.notices import notices
from megatron.engine.meter import MemoryMeter
from megatron.engine.step import Engine
from megatron.planner.muon import muon_buffers, muon_traffic
from megatron.planner.rank import RankPlan
from megatron.spec import muon
from megatron.spec.model import spec_of
from megatron.tools.selfcheck.compare import LLAMA, RATES, Case, build_engine, copies, random_batches
from tests.config.jobs import job, refusal
from tests.parallel.events import Recorder
from tests.parallel.exact import CP, EP, PP, TP, assert_match, assert_replicas_identical, heads
from tests.parallel.replay import replay
from tests.parallel.test_any_combination import run_and_log
from tests.planner.test_plan import allocated

MUON, ETP = "--optimizer muon", "--expert-tensor-parallel-size"
MOE = "--swiglu --num-experts 3 --moe-shared-expert-intermediate-size 7 --moe-aux-loss-coeff 0.1"
LATENT = f"""{LLAMA} --multi-latent-attention --q-lora-rank 10 --kv-lora-rank 7 --qk-head-dim 6 --qk-pos-emb-head-dim 4
    --v-head-dim 5 --qk-layernorm"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_exact(pool, case, run=run_and_log):
    outcomes, logs, unfinished = zip(*pool.run(run, case))
    assert_match(case, outcomes)
    assert unfinished == (0,) * case.world
    replay(logs)


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (4, f"{TP} 4 {heads(6, 3)} --swiglu --muon-nesterov"),
        (4, f"{TP} 2 {EP} 2 {MOE} --zero-stage 1"),
        (4, f"{PP} 2 --swiglu"),
        slow(4, f"{CP} 2 {LLAMA} --zero-stage 2 --fsdp-size 2"),
        slow(4, f"{TP} 2 {heads(3, 1)} --zero-stage 3 --no-fused-qkv"),
        slow(4, f"{TP} 2 {PP} 2 {heads(6, 3)} --num-layers 3 {MOE} --moe-layer-freq [0,0,1]"),
        slow(4, f"{EP} 2 {MOE}"),
        slow(4, f"{EP} 2 {MOE} --zero-stage 3"),
        slow(4, f"{EP} 2 {CP} 2 {MOE} --zero-stage 3 --attention-weight-sharding none"),
        slow(4, f"{MOE} --zero-stage 2"),  # a rank has no row of the router
        slow(4, f"{PP} 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1 --zero-stage 1"),
        slow(3, f"{TP} 3 {heads(4, 2)} --sequence-parallel --muon-no-split-qkv"),
        slow(4, f"{TP} 2 {LATENT} --zero-stage 1 --muon-no-split-qkv"),
        slow(4, f"{TP} 2 {MOE} --attention-output-gate --moe-shared-expert-gate --muon-no-split-qkv --zero-stage 3"),
        slow(2, f"{TP} 2 --swiglu --attention-output-gate --softmax-type learnable"),
        slow(8, f"{TP} 2 --num-layers 1 --zero-stage 1 --fsdp-size 2 {LLAMA}"),  # more ranks than matrices
        slow(8, f"{TP} 2 {PP} 2 {EP} 2 {MOE} --zero-stage 1"),
    ],
)
def test_every_layout_follows_the_oracle_and_cannot_deadlock(pool, world, flags):
    assert_exact(pool, Case(world, f"{MUON} {flags}", steps=5))


@pytest.mark.parametrize(
    "flags",
    [
        "--muon-coefficient-type simple --muon-scale-mode shape_scaling --muon-nesterov --muon-momentum 0.95",
        "--muon-coefficient-type polar_express --muon-num-ns-steps 10 --muon-scale-mode unit_rms_norm",
        "--muon-no-split-qkv --muon-extra-scale-factor 0.2 --muon-num-ns-steps 7 --clip-grad 0.1",
        slow("--muon-coefficient-type cans --muon-num-ns-steps 7 --muon-momentum 0"),
        slow("--muon-coefficient-type aol --muon-num-ns-steps 6"),
        slow("--muon-coefficient-type deepseekv4 --muon-num-ns-steps 12 --optimizer dist_muon"),
    ],
)
def test_each_flag_follows_the_oracle(pool, flags):
    pool.assert_exact(Case(1, f"{MUON} --num-layers 1 --swiglu {heads(4, 2)} {flags}", steps=5, micro_batches=1))


def run_with_small_buffers(case, mesh):
    with mock.patch.object(muon, "ROUND_ELEMENTS", 300):
        return run_and_log(case, mesh)


@pytest.mark.parametrize("flags", [f"{TP} 2", slow("")])
def test_matrices_larger_than_a_round_spread_in_parts(pool, flags):
    assert_exact(pool, Case(4, f"{MUON} {flags}", steps=2, micro_batches=1), run_with_small_buffers)


def steps_beside_pytorchs(case, mesh):
    """How far each matrix is from where PyTorch's Muon takes it on the same gradients, over how far that moved it."""
    engine = build_engine(case, mesh)
    ours = {shard.name: shard.tensor for shard in engine.state()["weight"]}
    start = {shard.name: ours[shard.name].clone() for shard in engine.state()["momentum"]}
    theirs = {name: torch.nn.Parameter(value.clone()) for name, value in start.items()}
    optimizer = torch.optim.Muon(theirs.values(), RATES.lr, RATES.weight_decay, adjust_lr_fn="match_rms_adamw")
    for iteration in range(5):
        engine.step(random_batches(case.config, 2, iteration), iteration, RATES)
        for shard in (shard for shard in engine.gradients() if shard.name in theirs):
            theirs[shard.name].grad = shard.tensor
        optimizer.step()
    return {name: ((ours[name] - value).norm() / (value - start[name]).norm()).item() for name, value in theirs.items()}


def test_it_is_near_pytorchs_muon_which_rounds_before_it_normalises(pool):
    flags = "--muon-momentum 0.95 --muon-nesterov --muon-coefficient-type simple --muon-extra-scale-factor 0.2"
    (errors,) = pool.run(steps_beside_pytorchs, Case(1, f"{MUON} {flags} --clip-grad 0 --num-layers 1", precision=""))
    assert len(errors) == 7 and max(errors.values()) < 0.05


def record_update(case, mesh):
    engine = build_engine(case, mesh)
    engine.backward(random_batches(case.config, 1, dp_rank=mesh.dp.rank), 0)
    with FlopCounterMode(display=False) as counter, Products(mesh.link, None) as recorder:
        engine.optimizer.update(RATES, torch.tensor(1.0, dtype=torch.float64), torch.tensor(0.0))
        engine.optimizer.finish()
    assert not recorder.open
    return (
        counter.get_total_flops(),
        [(each.launch.kind, len(each.under)) for each in recorder.flights],
        recorder.batches,
    )


class Products(Recorder):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.bmm.default:
            self.batches[len(args[0])] += 1
        return super().__torch_dispatch__(func, types, args, kwargs)


DEEP = f"{MUON} {LLAMA} --num-layers 8"


@pytest.mark.parametrize(
    "flags", [f"{TP} 2", slow(f"{TP} 4"), slow(""), slow("--zero-stage 3"), slow(f"{PP} 2 {CP} 2")]
)
def test_each_of_four_ranks_does_a_quarter_and_its_traffic_overlaps(pool, flags):
    ((whole, none, batches),) = pool.run(record_update, Case(1, DEEP))
    assert none == [] and batches == {8: 3 * 5, 24: 5}  # out, gate and up, down; and q, k and v together
    flops, flights, _ = zip(*pool.run(record_update, Case(4, f"{DEEP} {flags}")))
    assert sum(flops) == whole
    assert flops == pytest.approx([whole / 4] * 4, rel=0.05)
    for own in flights:
        # Nothing precedes the first gather. The last return and the last two spreads follow the last iteration.
        gathers, spreads = ([under for kind, under in own if kind == each] for each in ("all_to_all", "all_reduce"))
        assert len(gathers) >= 2 * muon.ROUNDS or len(spreads) >= muon.ROUNDS
        assert all(gathers[1:-1]) and all(spreads[:-2]), own


def test_offloaded_momentum_is_fetched_under_an_earlier_round_s_iterations(pool):
    for _, flights, _ in pool.run(record_update, Case(2, f"{DEEP} {TP} 2 --optimizer-cpu-offload")):
        rounds = sum(kind == "all_to_all" for kind, _ in flights) // 2
        hidden = sum(kind == "to_device" and under > 0 for kind, under in flights)
        assert rounds >= muon.ROUNDS and hidden == rounds - 2  # no round iterates before the second gather


def skipped_step(case, mesh):
    engine, states = build_engine(case, mesh), []
    for iteration in range(2):
        batches = random_batches(case.config, 1, iteration, mesh.dp.rank)
        if iteration and mesh.dp.rank:
            batches = [replace(batch, loss_mask=batch.loss_mask * torch.nan) for batch in batches]
        assert engine.step(batches, iteration, RATES).skipped == bool(iteration)
        states.append({kind: copies(shards) for kind, shards in engine.state().items()})
    return states


@pytest.mark.parametrize("precision", ["--bf16", slow("--bf16 --grad-reduce-in-bf16 --muon-nesterov"), slow("")])
def test_replicas_keep_the_same_bits_and_a_skipped_step_changes_none(pool, precision):
    ranks = pool.run(skipped_step, Case(4, f"{MUON} {TP} 2 {heads(3, 1)} --num-layers 1", precision=precision))
    for kind in ("weight", "momentum", "exp_avg", "exp_avg_sq"):
        assert_replicas_identical([shard for before, _ in ranks for shard in before[kind]])
        for before, after in ranks:
            assert any(shard.tensor.any() for shard in before[kind])
            assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(before[kind], after[kind], strict=True))


def test_a_step_reads_the_device_once():
    case = Case(1, f"{MUON} --num-layers 1 --muon-nesterov", precision="--bf16")
    with pretended(case) as mesh:
        engine, batches = Engine(case.config, mesh), random_batches(case.config, 1, device=META)
        with reads_of_meta() as reads, mock.patch.object(private, "fused_sgd_") as kernel:  # it has none for meta
            engine.step(batches, 0, RATES)
    assert len(reads) == 1 and kernel.called
    assert all(each.is_meta for call in kernel.call_args_list for each in (*call.args[0], *call.args[1]))


def test_a_large_job_deals_each_matrix_once_in_bounded_rounds():
    flags = f"{LLAMA} --num-layers 24 --hidden-size 2048 --ffn-hidden-size 768 --kv-channels 128 --num-experts 64"
    found = muon.matrices(spec_of(Case(1, flags).config).weights.values(), split_qkv=True)
    assert len(found) == 24 * (4 + 1 + 2 * 64)
    loads, names = Counter(), []
    for work in muon.deal(found, team=8, replicas=4):
        for place, batches in work.items():
            assert sum(matrix.size for batch in batches for matrix in batch) <= muon.ROUND_ELEMENTS / 4
            loads[place] += sum(matrix.flops for batch in batches for matrix in batch)
            names += [name for batch in batches for matrix in batch for name in matrix.first_rows]
    assert sorted(names) == sorted(name for matrix in found for name in matrix.first_rows)
    assert len(loads) == 32 and max(loads.values()) < 1.01 * min(loads.values())


def measure_update(case, mesh):
    engine, sent = Engine(case.config, mesh), []

    def count(event, launch):
        if event == "launch" and launch.ranks:  # a copy has none
            sent.append(launch.bytes * (1 - 1 / len(launch.ranks)) * (1 + (launch.kind == "all_reduce")))

    mesh.link.observers.append(count)
    with MemoryMeter() as meter:
        engine.optimizer.update(RATES, torch.tensor(1.0), torch.tensor(0.0))
    return allocated(engine), meter.peak, sum(sent)


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (4, f"{TP} 2 --zero-stage 1"),
        slow(1, ""),
        slow(4, ""),
        slow(4, f"{TP} 2 --muon-fp32-matmul-prec highest"),
        slow(4, f"{MOE} --num-experts 4 {EP} 2 --zero-stage 3"),
        (4, f"{MOE} --num-experts 4 {EP} 4 {TP} 2 {ETP} 1 --zero-stage 1"),
        slow(4, f"{MOE} --num-experts 4 {EP} 2 {TP} 2 {ETP} 1 --moe-shared-expert-intermediate-size 140"),
        slow(4, f"{MOE} --num-experts 4 {EP} 2 {ETP} 2 --zero-stage 2"),
    ],
)
def test_the_plan_has_the_state_to_the_byte_and_estimates_the_update(pool, world, flags):
    case = Case(world, f"{DEEP} --hidden-size 32 --ffn-hidden-size 70 {flags}", precision="--bf16")
    states, peaks, sent = zip(*pool.run(measure_update, case))
    (rank,) = RankPlan.all_of(case.config, Layout.of(case.config, world))
    assert rank.state == (*states[0], 0)
    assert (
        rank.state.moments < 0.65 * RankPlan.all_of(case.config.replace(optimizer="adam"), rank.layout)[0].state.moments
    )
    assert muon_buffers(rank) == pytest.approx(max(peaks), rel=0.25)
    assert muon_traffic(rank) == pytest.approx(max(sent), rel=0.1)


@pytest.mark.parametrize("flag", ["--muon-tp-mode blockwise", "--muon-scalar-optimizer lion"])
def test_what_muon_lacks_is_refused_only_with_muon(flag):
    assert f"{flag} is not supported" in refusal(f"{MUON} {flag} --tensor-model-parallel-size 2", 2)
    assert f"{flag.split()[0]} (not Muon)" in notices(job(flag))[0]


def test_dist_muon_shards_its_state():
    stages = [job(f"--optimizer dist_muon {more}", 2).parallel.zero_stage for more in ("", "--use-torch-fsdp2")]
    assert stages == [1, 3] and "use --optimizer muon" in refusal("--optimizer dist_muon --zero-stage 0")


def test_flags_that_only_tune_megatrons_speed_are_listed():
    (line,) = notices(job(f"{MUON} --muon-tp-mode distributed --muon-use-syrk --muon-nesterov"))
    assert "--muon-tp-mode (one rank" in line and "--muon-use-syrk" in line and "nesterov" not in line
