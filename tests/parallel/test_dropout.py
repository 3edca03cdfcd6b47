"""The oracle has no dropout, so these tests check the trainer against its own loss."""

import dataclasses

import pytest
import torch

from megatron.tools.selfcheck.compare import (
    DOCUMENTS,
    LLAMA,
    Case,
    build_engine,
    copies,
    load_weights,
    random_batches,
    random_weights,
    run_engine,
)
from tests.parallel.exact import (
    BOTH_SPLITS,
    CP,
    EP,
    PP,
    SPLITS,
    TP,
    assemble,
    assert_replicas_identical,
    crossed,
    heads,
)

DROPOUT = "--attention-dropout 0.1 --hidden-dropout 0.1"
STEP = 1e-6


def gradients_and_slopes(case, mesh):
    """The gradients, and the loss's central differences along two random directions."""
    config, engine = case.config, build_engine(case, mesh)
    batches = random_batches(config, case.micro_batches, dp_rank=mesh.dp.rank)
    engine.backward(batches, 0)
    gradients, weights = copies(engine.gradients()), random_weights(config)

    def loss(direction, distance):
        load_weights(engine, {name: value + distance * direction[name] for name, value in weights.items()})
        return engine.backward(batches, 0).item()

    directions = [random_weights(config, seed) for seed in (1, 2)]
    return gradients, [(way, (loss(way, STEP) - loss(way, -STEP)) / (2 * STEP)) for way in directions]


LAYOUTS = [f"{TP} 2", f"{TP} 2 --sequence-parallel {LLAMA} {heads(6, 3)}", f"{CP} 2 {heads(3, 1)} --window-size 5,0"]


@pytest.mark.parametrize(("flags", "split"), list(crossed(LAYOUTS, ["seq3", "batch2", "none"])))
def test_gradients_match_finite_differences(pool, flags, split):
    results = pool.run(gradients_and_slopes, Case(2, f"{flags} {DROPOUT} {SPLITS[split]}"))
    gradients = assemble([shard for shards, _ in results for shard in shards])
    for direction, slope in results[0][1]:
        assert sum((g * direction[name]).sum().item() for name, g in gradients.items()) == pytest.approx(
            slope, abs=1e-7
        )


def losses(case, mesh):
    config, engine = case.config, build_engine(case, mesh)
    batch = random_batches(config, 1)
    passes = {"first": (batch, 0), "again": (batch, 0), "later": (batch, 1), "twice": (batch * 2, 0)}
    return {name: engine.backward(*args).item() for name, args in passes.items()} | {"off": engine.evaluate(batch)}


@pytest.mark.parametrize("site", ["--attention-dropout 0.1", "--hidden-dropout 0.1"])
def test_masks_follow_the_iteration_the_micro_batch_and_the_data_parallel_rank(pool, site):
    (plain,) = pool.run(losses, Case(1))
    (one,) = pool.run(losses, Case(1, site))
    two = pool.run(losses, Case(2, site))[0]  # both ranks get the same batch
    assert one["first"] == one["again"]
    assert one["off"] == pytest.approx(plain["first"], abs=1e-12)
    for other in (one["later"], one["twice"], one["off"], two["first"]):
        assert abs(one["first"] - other) > 1e-6


FULL = "--recompute-granularity full --recompute-method"
RECOMPUTE = ["--recompute-granularity selective", f"{FULL} uniform --recompute-num-layers 2"]


RECOMPUTED = [f"{TP} 2", f"{TP} 2 --sequence-parallel", f"{CP} 2 {DOCUMENTS}", f"{EP} 2 --num-experts 3", f"{PP} 2"]


@pytest.mark.parametrize(("flags", "split"), list(crossed(RECOMPUTED, BOTH_SPLITS)))
def test_recompute_draws_the_same_masks(pool, flags, split):
    plain = Case(2, f"{flags} --num-layers 4 {DROPOUT} {BOTH_SPLITS[split]}")
    expected = assemble([s for outcome in pool.run(run_engine, plain) for s in outcome.shards["gradient"]])
    for mode in [*RECOMPUTE, f"{FULL} block --recompute-num-layers 1"]:
        outcomes = pool.run(run_engine, dataclasses.replace(plain, flags=f"{plain.flags} {mode}"))
        actual = assemble([shard for outcome in outcomes for shard in outcome.shards["gradient"]])
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-13)


def test_replicas_stay_identical(pool):
    outcomes = pool.run(run_engine, Case(4, f"{TP} 2 {heads(3, 1)} --qk-layernorm {DROPOUT}", steps=5))
    assert_replicas_identical([shard for outcome in outcomes for shard in outcome.shards["weight"]])
    assert len({tuple(outcome.numbers.values()) for outcome in outcomes}) == 1
