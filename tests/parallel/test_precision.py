"""Half precision: how much rounding a layout adds, and fp16's loss scale."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

from megatron.tools.selfcheck.compare import (
    LLAMA,
    RATES,
    Case,
    build_engine,
    copies,
    errors,
    random_batches,
    run_engine,
    run_oracle,
)
from tests.parallel.exact import PP, SPLITS, TP, assemble

DEEP = Case(
    1,
    f"{LLAMA} --num-layers 16 --hidden-size 32 --ffn-hidden-size 64 --micro-batch-size 2 --seq-length 15",
    micro_batches=8,
    precision="--bf16",
)


def distances(outcomes, exact):
    gradients = assemble([shard for outcome in outcomes for shard in outcome.shards["gradient"]])
    return {whole.name: (gradients[whole.name] - whole.tensor).norm().item() for whole in exact.shards["gradient"]}


@pytest.fixture(scope="module")
def one_process(pool):
    exact = run_oracle(DEEP)
    outcomes = pool.run(run_engine, DEEP)
    assert 1e-4 < max(errors(outcomes[0], exact).values()) < 0.2  # really bf16, and a yardstick worth having
    return exact, distances(outcomes, exact)


@pytest.mark.parametrize("split", ["none", "batch2", "seq2"])
@pytest.mark.slow
def test_bf16_error_at_tp_4_is_at_most_twice_one_process(pool, one_process, split):
    exact, alone = one_process
    case = dataclasses.replace(DEEP, world=4, flags=f"{DEEP.flags} {TP} 4 {SPLITS[split]}")
    ratios = {name: error / alone[name] for name, error in distances(pool.run(run_engine, case), exact).items()}
    print(f"largest ratio {max(ratios.values()):.2f}")
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 2} == {}


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        ("", 2e-5),
        ("--bf16 --grad-reduce-in-bf16", 0.1),
        ("--bf16 --fp32-residual-connection", 0.1),
        ("--fp16 --loss-scale 1024", 0.02),
    ],
)
def test_gradients_are_right_to_the_precision_used(pool, precision, tolerance):
    case = Case(4, f"{TP} 2 --zero-stage 2", precision=precision)
    expected = run_oracle(case)
    for outcome in pool.run(run_engine, case):
        assert max(errors(outcome, expected).values()) < tolerance


def scaled_steps(case, mesh, overflows):
    """Steps in which, where `overflows` says so, the last rank alone holds an infinite loss weight."""
    config, engine = case.config, build_engine(case, mesh)
    history = []
    for iteration, overflow in enumerate(overflows):
        batches = random_batches(config, 2, iteration, mesh.dp.rank)
        if overflow and dist.get_rank() == dist.get_world_size() - 1:
            batches[0].loss_mask[0, 0] = torch.inf
        before = [shard for shards in engine.state().values() for shard in copies(shards)]
        result = engine.step(batches, iteration, RATES)
        after = [shard for shards in engine.state().values() for shard in copies(shards)]
        untouched = all(torch.equal(old.tensor, new.tensor) for old, new in zip(before, after, strict=True))
        history.append((result.skipped, untouched, result.loss_scale))
    return history, engine.counters()["steps"]


@pytest.mark.parametrize("layout", [f"{TP} 2", "--zero-stage 3", f"{PP} 2"])
def test_an_overflow_on_one_rank_skips_the_step_on_all_and_moves_the_scale(pool, layout):
    flags = f"{layout} --initial-loss-scale 64 --min-loss-scale 16 --loss-scale-window 2 --hysteresis 2"
    overflows = [False, True, False, True, True, True, False, False, True, True]
    scales = [64, 64, 64, 32, 16, 16, 16, 32, 32, 16]  # after each step
    for history, steps in pool.run(scaled_steps, Case(2, flags, precision="--fp16"), overflows):
        assert history == list(zip(overflows, overflows, scales))
        assert steps == overflows.count(False)


def test_the_default_scale_falls_until_fp16_gradients_fit(pool):
    case = Case(2, f"{TP} 2 --initial-loss-scale {2**24}", precision="--fp16")
    history, steps = pool.run(scaled_steps, case, [False] * 14)[0]
    assert history[0][0] and not history[-1][0]
    assert steps == sum(not skipped for skipped, _, _ in history)
