"""Master weights kept as remainders: the same bits but for one tie, in the bytes that the plan gives."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from megatron.diagnostics.replicas import hashes
from megatron.engine.step import Engine
from megatron.fused import adam, reference
from megatron.fused.reference import AdamSettings, Span
from megatron.parallel.remainders import REMAINDER, join, split
from megatron.tools.selfcheck.compare import LLAMA, RATES, Case, random_batches
from tests.optim.test_offload import HALF, NARROW, alone, held_and_planned
from tests.parallel.exact import EP, PP, TP
from tests.parallel.test_lora import LORA

SPLIT = "--use-precision-aware-optimizer"


def halves(masters):
    both = torch.empty_like(masters, dtype=torch.bfloat16), torch.empty_like(masters, dtype=REMAINDER)
    split(masters, *both)
    return both


def without_the_tie(masters):
    """Moves each tie that rounds towards zero one place that way, in place."""
    bits = masters.view(torch.int32)
    bits[bits & 0x1FFFF == 0x8000] -= 1
    return masters


def two_weights_of_masters(value):
    """Returns all 131,072 numbers from an even bf16 weight to the next."""
    return (torch.tensor(value).view(torch.int32) + torch.arange(2**17, dtype=torch.int32)).view(torch.float32)


@pytest.mark.parametrize("value", [0.0, -0.0, 1.0, -1.984375, 2.0**127 * 1.984375])
def test_one_master_in_131072_loses_its_last_bit_and_no_weight_changes(value):
    masters = two_weights_of_masters(value)
    weights, remainders = halves(masters)
    found = join(weights, remainders)
    assert (found != masters).sum() == 1 and torch.equal(found, without_the_tie(masters.clone()))
    assert torch.equal(weights, masters.bfloat16()) and torch.equal(weights, found.bfloat16())


def test_what_is_not_finite_stays_so():
    nans = torch.tensor([0x7F800001, 0x7FC00000, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    masters = torch.cat([nans, torch.tensor([torch.inf, -torch.inf])]).repeat(11)
    torch.testing.assert_close(join(*halves(masters)), masters, equal_nan=True)


@pytest.mark.parametrize(
    "kernel", [adam.adamw, partial(reference.adamw, reference.adam_kernel)], ids=["fused", "plain"]
)
@pytest.mark.parametrize("skip", [0.0, 1.0])
def test_a_kernel_updates_remainders_as_it_does_whole_masters(kernel, skip):
    masters, grad = torch.randn(2, 2051, generator=torch.Generator().manual_seed(0))
    # With these settings the first masters step from just below a tie onto it, at an even and at an odd weight.
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])
    masters[:2], grad[:2] = ties - 2**-9, -1
    weights, remainders = halves(masters)
    masters = join(weights, remainders)
    for master, copy in ((masters, None), (remainders, weights)):
        span = Span(master, grad.clone(), tuple(torch.zeros(2, 2051)), copy)
        with mock.patch.object(reference, "STAGED", 512):
            kernel([span], AdamSettings(1, 2**-9, 0.0, 0.0, 0.0, 1e-20), torch.tensor(1.0), torch.tensor(skip))
    assert skip or torch.equal(masters[:2], ties)
    assert torch.equal(join(weights, remainders), without_the_tie(masters))
    assert torch.equal(weights, masters.bfloat16())


def trained(case, mesh):
    """Starts from the drawn weights."""
    engine, losses = Engine(case.config, mesh), []
    for iteration in range(1, 4):
        losses.append(engine.step(random_batches(case.config, 2, iteration, mesh.dp.rank), iteration, RATES).loss)
    state = {(kind, s.name, s.start): s.read().clone() for kind, shards in engine.state().items() for s in shards}
    return losses, state


def trained_without_the_tie(case, mesh):
    """Whole masters drop the tie too, so that every bit can be compared."""
    step = Engine.step

    def drop_ties(engine):
        for shard in engine.state()["weight"]:
            if shard.trained and shard.tensor.dtype == torch.float32:
                without_the_tie(shard.tensor)

    def stepping(engine, *arguments):
        drop_ties(engine)
        result = step(engine, *arguments)
        drop_ties(engine)
        return result

    with mock.patch.object(Engine, "step", stepping):
        return trained(case, mesh)


@pytest.mark.parametrize(
    "flags",
    [
        f"{NARROW} --main-grads-dtype bf16",
        f"--zero-stage 1 {LLAMA} --ffn-hidden-size 33",
        f"--zero-stage 2 --optimizer muon {EP} 2 --num-experts 3",
        "--zero-stage 1 --optimizer sgd",
        f"--zero-stage 1 {LORA}",
        f"{TP} 2 --optimizer muon",
        f"{PP} 2",
    ],
)
def test_a_run_keeps_every_bit_but_for_that_tie(pool, flags):
    found = pool.run(trained, Case(2, f"{flags} {SPLIT}", precision="--bf16"))
    expected = pool.run(trained_without_the_tie, Case(2, flags, precision="--bf16"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("flags", ["", "--optimizer muon"])
def test_a_skipped_step_changes_nothing(flags):
    engine = alone(f"{SPLIT} {flags}")
    engine.step(random_batches(engine.config, 1), 1, RATES)
    before = hashes(engine.state())
    engine.optimizer.update(RATES, torch.tensor(1.0), torch.tensor(1.0))
    assert hashes(engine.state()) == before


def test_the_replica_check_sees_both_halves():
    shard = alone("--main-params-dtype fp16").state()["weight"][0]
    shards = shard, replace(shard, remainder=shard.remainder ^ 1), replace(shard, tensor=-shard.tensor)
    assert len({crc for each in shards for crc in hashes({"weight": [each]})[0].values()}) == 3


@pytest.mark.parametrize("flags", ["", "--zero-stage 1", f"--zero-stage 1 {HALF}"])
def test_the_plan_has_the_bytes_that_are_held(pool, flags):
    found, whole = (pool.run(held_and_planned, Case(2, f"{flags} {each}", precision="--bf16")) for each in (SPLIT, ""))
    for (held, planned), (more, _) in zip(found, whole):
        assert held == planned and held[1] < more[1]
