"""The comparison must fail when the trainer is broken. And faults that users of similar trainers have met."""

from unittest import mock

import pytest
import torch

import domino
from domino.attention import AttentionMask, attend
from megatron.engine.step import Engine
from megatron.model.rope import Rope
from megatron.parallel.shards import Shard
from megatron.tools.selfcheck.compare import (
    LLAMA,
    Case,
    Outcome,
    build_engine,
    copies,
    errors,
    load_weights,
    random_batches,
    random_weights,
    run_engine,
)
from megatron.tools.selfcheck.oracle import Oracle
from tests.parallel.exact import CP, EP, PP, SPLITS, TOLERANCE, TP, assemble, assert_match, heads


def positions_restart(case, mesh):
    at = Rope.at
    with mock.patch.object(Rope, "at", lambda rope, positions: at(rope, range(len(positions)))):
        return run_engine(case, mesh)


def earlier_keys_are_dropped(case, mesh):
    def own_keys_only(q, keys, values, mask, *options, **named):
        (alone,) = domino.split(*q.shape[:2], "none")
        return attend(q, keys[-1:], values[-1:], AttentionMask(alone, q.device), *options, **named)

    with mock.patch("megatron.model.attention.attend", own_keys_only):
        return run_engine(case, mesh)


@pytest.mark.parametrize("mutant", [positions_restart, earlier_keys_are_dropped])
def test_a_broken_sequence_split_is_caught(pool, mutant):
    whole, sliced = (Case(2, f"{TP} 2 {LLAMA} {SPLITS[split]}", micro_batches=1) for split in ("batch2", "seq2"))
    assert_match(whole, pool.run(mutant, whole))  # so it is the fault that fails below, and not the patch
    with pytest.raises(AssertionError, match="differs from one process"):
        assert_match(sliced, pool.run(mutant, sliced))


def changing_shapes(case, mesh):
    engine = build_engine(case, mesh)
    oracle = Oracle(case.config.model, case.config.moe, case.config.optimizer, random_weights(case.config))
    worst = 0
    for rows, length in ((3, 16), (3, 13), (1, 7), (3, 16)):
        batches = random_batches(case.config.replace(micro_batch_size=rows, seq_length=length), 1)
        loss, gradients = oracle.backward(batches)
        wholes = [Shard(name, each.shape, (0,) * each.dim(), each) for name, each in gradients.items()]
        expected = Outcome({"loss": loss, "evaluation": loss}, {"gradient": wholes})
        numbers = {"evaluation": engine.evaluate(batches), "loss": engine.backward(batches, 0).item()}
        worst = max(worst, *errors(Outcome(numbers, {"gradient": copies(engine.gradients())}), expected).values())
    return worst


@pytest.mark.parametrize(
    "flags", [f"{TP} 2 {SPLITS['batch2']}", f"{TP} 2 --sequence-parallel {SPLITS['seq2']}", f"{CP} 2", f"{PP} 2"]
)
def test_lengths_and_batch_sizes_may_change_from_one_call_to_the_next(pool, flags):
    assert max(pool.run(changing_shapes, Case(2, f"{flags} {LLAMA} --seq-length 16"))) < TOLERANCE


@pytest.mark.parametrize(("ranks", "counts"), [(4, [4]), (2, [3, 5])])
def test_ulysses_keeps_no_head_count_from_one_model_to_the_next(pool, ranks, counts):
    for count in counts:
        pool.assert_exact(Case(ranks, f"{CP} {ranks} {heads(count)}", micro_batches=1))


def initial_weights(case, mesh):
    return copies(Engine(case.config, mesh).state()["weight"])


def test_one_seed_gives_one_model_in_every_layout_fused_or_not(pool):
    model = f"{heads(6, 3)} --hidden-size 160 --ffn-hidden-size 530 --num-experts 3 --moe-layer-freq 2"

    def weights(world, flags):
        return assemble([s for shards in pool.run(initial_weights, Case(world, f"{model} {flags}")) for s in shards])

    alone = weights(1, "")
    for world, flags in [(2, f"{TP} 2 --no-fused-qkv"), (4, f"{PP} 2 {EP} 2"), (4, "--spmd-2d-sharding 2")]:
        torch.testing.assert_close(weights(world, flags), alone, rtol=0, atol=0)
    assert not torch.equal(weights(1, "--seed 1")["embedding.weight"], alone["embedding.weight"])
    assert not torch.equal(alone["layers.0.attention.k.weight"], alone["layers.0.attention.v.weight"])
    for name, values in alone.items():
        if name.endswith("router.bias"):  # Megatron draws it like a matrix
            assert values.abs().min() > 0 and values.abs().max() < 5 * 0.02, name
        elif values.dim() == 1:
            assert (values == name.endswith("norm.weight")).all(), name
        else:
            scaled = name.endswith(("out.weight", "down.weight"))  # by 1 / sqrt(2 x layers)
            assert values.std().item() == pytest.approx(0.01 if scaled else 0.02, rel=0.1), name


def logits_of(case, mesh, tokens):
    engine = Engine(case.config, mesh)
    load_weights(engine, random_weights(case.config))
    return engine.logits(tokens)


@pytest.mark.parametrize("flags", [f"{TP} 2 --sequence-parallel {SPLITS['seq2']}", f"{CP} 2", "--zero-stage 3"])
def test_logits(pool, flags):
    case = Case(2, f"{flags} {heads(6, 3)}")
    config = case.config
    (batch,) = random_batches(config.replace(seq_length=9), 1)
    expected = Oracle(config.model, config.moe, config.optimizer, random_weights(config)).logits(batch)
    for logits in pool.run(logits_of, case, batch.tokens):
        torch.testing.assert_close(logits, expected.detach(), rtol=0, atol=TOLERANCE)
