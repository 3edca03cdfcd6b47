"""A user's block, loss and positions, on real ranks."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megatron.api import Block, Recipe, UserError
from megatron.engine.step import Engine
from megatron.tools.selfcheck import compare
from megatron.tools.selfcheck.compare import LATENT, LLAMA, RATES, Case, copies, random_batches
from tests.parallel.exact import CP, PP, SPLITS, TP, assemble, assert_match, run_scattered, scattered_positions

SEQ, HIDDEN = SPLITS["seq2"], f"{TP} 2 --activation-sharding hidden"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Obvious(Block):
    def forward(self, x, context):
        x = x + (yield from self.attention(self.attention_norm(x), context))
        return x + (yield from self.mlp(self.mlp_norm(x), context))


def run_obvious(case, mesh):
    with mock.patch.object(compare, "Engine", partial(Engine, recipe=Recipe(block=Obvious))):
        return compare.run_engine(case, mesh)


@pytest.mark.parametrize(
    "layout",
    [
        f"{HIDDEN} {SEQ}",
        f"{TP} 2 --sequence-parallel {LATENT} --num-experts 3 --mtp-num-layers 1",
        slow(
            f"{TP} 2 --sequence-parallel --num-experts 3 --expert-tensor-parallel-size 1 --expert-model-parallel-size 2"
        ),
        slow(f"{TP} 2 --recompute-activations"),
        slow(f"{HIDDEN} --recompute-granularity full"),
        slow(f"{CP} 2 --zero-stage 3"),
        slow(f"{PP} 2"),
    ],
)
def test_the_obvious_block_is_the_stock_model(pool, layout):
    case = Case(2, layout, steps=1)
    assert_match(case, pool.run(run_obvious, case))


@pytest.mark.parametrize("layout", [f"{LLAMA} {CP} 2 {SEQ}", slow(f"{LATENT} {TP} 2")])
def test_rope_rotates_by_a_datasets_positions(pool, layout):
    case = Case(2, layout)
    outcomes = pool.run(run_scattered, case)
    assert outcomes[0].numbers["loss"] != pytest.approx(compare.run_oracle(case).numbers["loss"], rel=1e-6)
    with scattered_positions():
        assert_match(case, outcomes)


class Noisy(Block):
    """It draws in its own forward, in evaluation too, and in a norm, which backward may run again."""

    def __init__(self, builder, layer):
        super().__init__(builder, layer)
        self.mlp_norm = nn.Sequential(self.mlp_norm, nn.Dropout(0.5))

    def forward(self, x, context):
        return x + F.dropout((yield from super().forward(x, context)) - x)


class NoisyLatent(Noisy):
    def __init__(self, builder, layer):
        super().__init__(builder, layer)
        self.attention.kv_norm = nn.Sequential(self.attention.kv_norm, nn.Dropout(0.5))


def noisy_loss(losses, normalisers, labels):
    return losses * torch.rand_like(losses)


def slope_and_evaluations(case, mesh, recipe):
    """The loss's slope along its gradient, by the gradient and by differences, and two evaluations."""
    engine, batches = Engine(case.config, mesh, recipe), random_batches(case.config, 1)

    def disturbed(function, *args):
        torch.seed()
        return float(function(batches, *args))

    evaluations = disturbed(engine.evaluate), disturbed(engine.evaluate)
    disturbed(engine.backward, 0)
    gradients, ends, step = copies(engine.gradients()), [], 1e-7
    for move in (step, -2 * step):
        for weight, gradient in zip(engine.state()["weight"], gradients, strict=True):
            weight.tensor.add_(gradient.tensor, alpha=move)
        engine.weights_changed()
        ends.append(disturbed(engine.backward, 0))
    return gradients, (ends[0] - ends[1]) / (2 * step), evaluations


@pytest.mark.parametrize(
    ("layout", "recipe"),
    [
        (f"{TP} 2 --recompute-activations", Recipe(Noisy)),
        (f"{TP} 2 --sequence-parallel", Recipe(loss=noisy_loss)),
        slow(HIDDEN, Recipe(Noisy, noisy_loss)),
        slow(
            f"{TP} 2 --sequence-parallel {LATENT} --qk-layernorm --recompute-activations "
            "--recompute-modules mla_up_proj mlp layernorm",
            Recipe(NoisyLatent),
        ),
        slow(f"{TP} 2 --recompute-granularity full", Recipe(Noisy)),
    ],
)
def test_random_numbers_repeat_so_that_the_gradient_is_the_losss(pool, layout, recipe):
    ranks = pool.run(slope_and_evaluations, Case(2, layout), recipe)
    gradients = assemble([shard for shards, _, _ in ranks for shard in shards])
    _, slope, (first, second) = ranks[0]
    assert slope == pytest.approx(sum(each.square().sum().item() for each in gradients.values()), rel=1e-5)
    assert first == second


class HalfFrozen(Block):
    def __init__(self, builder, layer):
        super().__init__(builder, layer)
        self.attention.requires_grad_(layer == 1)
        self.mlp_norm.requires_grad_(False)


def moved(case, mesh):
    engine = Engine(case.config, mesh, Recipe(HalfFrozen))
    for shard in engine.state().get("exp_avg", []):  # as after a resume from a run that trained them
        shard.tensor.fill_(0.1)
    before = copies(engine.state()["weight"])
    engine.step(random_batches(case.config, 1), 1, RATES)
    return {old.name: not torch.equal(old.tensor, new.tensor) for old, new in zip(before, engine.state()["weight"])}


@pytest.mark.parametrize("layout", ["--zero-stage 3", slow(f"{TP} 2 --optimizer muon"), slow("--optimizer sgd")])
def test_frozen_weights_alone_stand_still(pool, layout):
    for found in pool.run(moved, Case(2, f"{LLAMA} {layout}")):
        frozen = {name for name in found if name.startswith("layers.0.attention.") or "mlp_norm" in name}
        assert frozen and {name for name in found if not found[name]} == frozen


class Twice(Block):
    def forward(self, x, context):
        return (yield from super().forward((yield from super().forward(x, context)), context))


class Plain(nn.Module):
    def __init__(self, builder, layer):
        super().__init__()
        self.layer, self.linear = layer, nn.Linear(builder.model.hidden_size, builder.model.hidden_size)

    def forward(self, x, context):
        return x + self.linear(x).tanh() if self.layer else x


class Guided(Block):
    def forward(self, x, context):
        with torch.no_grad():
            guide = yield from self.mlp(x, context)
        return (yield from super().forward(x, context)) + guide


def gradients_of(case, mesh, block):
    engine = Engine(case.config, mesh, Recipe(block))
    engine.backward(random_batches(case.config, 2), 0)
    return copies(engine.gradients())


@pytest.mark.parametrize(
    ("block", "layout"),
    [
        (Twice, f"{TP} 2 --sequence-parallel {SEQ}"),
        (Plain, "--zero-stage 3"),
        (Guided, f"{TP} 2 {SEQ}"),
        slow(Guided, f"{TP} 2 --sequence-parallel {SEQ} --recompute-granularity full"),
    ],
)
def test_a_block_may_run_its_layer_twice_never_yield_or_yield_under_no_grad(pool, block, layout):
    found = pool.run(gradients_of, Case(2, layout), block)
    expected = pool.run(gradients_of, Case(2, SPLITS["none"]), block)
    torch.testing.assert_close(*(assemble([*first, *second]) for first, second in (found, expected)))


def refuse_a_loss_with_parameters(case, mesh):
    with pytest.raises(UserError, match="loss has parameters"):
        Engine(case.config, mesh, Recipe(loss=nn.PReLU()))


def test_tensor_parallelism_refuses_a_loss_with_parameters(pool):
    pool.run(refuse_a_loss_with_parameters, Case(2, f"{TP} 2"))
