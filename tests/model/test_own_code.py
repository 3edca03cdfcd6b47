"""What a user's block does to the stock parts takes effect or is refused, and so is code that depends on the layout."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from megatron.api import Block, Recipe, UserError
from megatron.engine.step import Engine
from megatron.tools.selfcheck.compare import LATENT, LLAMA, Case, copies, random_batches
from tests.parallel.exact import PP, SPLITS, TP, Pool, assemble

SLICED = SPLITS["seq2"]


@pytest.fixture(scope="module")
def pool():
    with Pool() as pool:
        yield pool


def block(init=None, before=None, forward=None):
    """A stock block that `init` has changed, and whose input `before` changes."""

    class Mine(Block):
        def __init__(self, builder, layer):
            super().__init__(builder, layer)
            self.conv, self.gate = nn.Conv1d(24, 24, 3), nn.Parameter(torch.zeros(24))
            self.register_buffer("mean", torch.zeros(24))
            self.calls = 0
            if init:
                init(self)

        def forward(self, x, context):
            return (forward or Block.forward)(self, before(self, x) if before else x, context)

    return Recipe(Mine)


def zero(module, inputs, output):
    return output * 0


def counts(self, x):
    self.calls += 1
    return x * (1 + 1e-4 * self.calls)


def centres_in_evaluation(self, x):
    if not self.training:
        return x - self.mean
    self.mean.lerp_(x.detach().mean(0), 0.01)
    return x


def keeps_statistics(self, x):
    self.calls += 1
    self.mean.lerp_(x.detach().mean(0), 0.01)
    return x


def keeps_its_input(self, x, context):
    self.saved = x
    return (yield from self.mlp(x, context)) + self.saved[: len(x)].sum(1, keepdim=True)[: len(x)]


def drops_the_layer(self, x, context):
    return x if random.random() < 0.2 else (yield from Block.forward(self, x, context))


class Shifting(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


PRIVATE = np.random.default_rng(0)
REFUSED = {
    "an adapter": (block(lambda b: b.attention.qkv.__setitem__(0, nn.Linear(24, 96))), "", "replaces .*qkv.0"),
    "a row linear": (block(lambda b: setattr(b.mlp, "down", nn.Linear(22, 24))), "", "replaces layers.0.mlp.down"),
    "a bias": (block(lambda b: setattr(b.mlp.up, "bias", b.gate)), LLAMA, "replaces layers.0.mlp.up.bias"),
    "a forward hook": (block(lambda b: b.mlp.up.register_forward_hook(zero)), "", "hooks or patches .*mlp.up"),
    "a backward hook": (block(lambda b: b.mlp.register_full_backward_hook(zero)), "", "hooks or patches .*mlp,"),
    "a gradient hook": (block(lambda b: b.mlp.up.weight.register_hook(torch.neg)), "", "gradient of .*up.weight"),
    "a shared expert": (block(lambda b: setattr(b.mlp, "shared", b.conv)), "--num-experts 3", "replaces .*shared"),
    "a latent's matrix": (block(lambda b: b.attention.kv.register_forward_hook(zero)), LATENT, "hooks .*attention.kv"),
    "a cut norm": (
        block(lambda b: setattr(b.attention, "q_norm", nn.Identity())),
        f"{LLAMA} --qk-layernorm --qk-layernorm-scope projection",
        "replaces .*q_norm",
    ),
    "a parametrization": (
        block(lambda b: parametrize.register_parametrization(b.mlp.up, "weight", nn.Identity())),
        "",
        "layers.0.mlp.up",
    ),
    "Xavier's values": (block(lambda b: nn.init.xavier_uniform_(b.mlp.up.weight)), "", "applies uniform_ to"),
    "some rows": (block(lambda b: b.attention.qkv[0].weight.data[:32].zero_()), "", "applies slice to"),
    "new data": (block(lambda b: setattr(b.mlp.up.weight, "data", torch.ones(22, 24))), "", "sets the data of"),
    "a convolution behind a closed gate": (
        block(before=lambda b, x: x + b.gate * b.conv(F.pad(x.T, (2, 0))).T),
        "",
        "Mine.forward, in layers.0, mixes tokens",
    ),
    "a faint shift": (block(before=lambda b, x: x + 0.003 * x.roll(1, 0)), "", "mixes tokens"),
    "a mean under dropout": (block(before=lambda b, x: F.dropout(x - x.mean(0))), "", "mixes tokens"),
    "a mixing head norm": (block(lambda b: setattr(b.attention, "k_norm", Shifting())), "", "mixes tokens"),
    "a token's index": (block(before=lambda b, x: x + torch.arange(len(x))[:, None]), SLICED, "in slices"),
    "a kept tensor": (block(forward=keeps_its_input), f"{SLICED} --seq-length 12", "in slices"),
    "a count": (block(before=counts), SLICED, r"state that its forward changes \(calls\)"),
    "a running mean": (block(before=centres_in_evaluation), SLICED, r"changes \(mean\)"),
    "its own generator": (block(before=lambda b, x: x * PRIVATE.normal()), SLICED, "run again"),
    "a skipped layer": (block(forward=drops_the_layer), SLICED, "calls other sublayers"),
    "a loss that mixes": (Recipe(loss=lambda losses, *_: losses / losses.mean()), "", "loss mixes tokens"),
}
SHARED = nn.Linear(24, 24)
REFUSED_ON_TWO = {
    "a row's mean": (
        block(before=lambda b, x: x - x.mean(1, keepdim=True)),
        f"{TP} 2 --activation-sharding hidden",
        "only some columns",
    ),
    "a cut weight": (block(before=lambda b, x: x * b.mlp.up.weight.norm()), f"{TP} 2", "uses layers.0.mlp.up.weight"),
    "a shared module": (block(lambda b: setattr(b, "shared", SHARED)), f"{PP} 2", "on another pipeline rank"),
}


def refuse(case, mesh, name):
    recipe, _, words = (REFUSED | REFUSED_ON_TWO)[name]
    with pytest.raises(UserError, match=words):
        Engine(case.config, mesh, recipe)


@pytest.mark.parametrize("precision", ["", "--bf16"])
@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_at_start_up(pool, name, precision):
    pool.run(refuse, Case(1, REFUSED[name][1], precision=precision), name)


@pytest.mark.parametrize("name", REFUSED_ON_TWO)
def test_it_is_refused_where_ranks_would_differ(pool, name):
    pool.run(refuse, Case(2, REFUSED_ON_TWO[name][1], precision="--bf16"), name)


def initial_values(self):
    nn.init.zeros_(self.mlp.down.weight)
    nn.init.constant_(self.mlp.up.bias, 0.25)
    nn.init.normal_(self.attention.qkv[0].bias, std=3)
    self.attention.out.weight.data.mul_(-2)
    with torch.no_grad():
        self.mlp_norm.weight.copy_(torch.arange(24.0))
        self.gate.copy_(torch.tensor(np.random.rand(24)) + random.random())


def first_weights(case, mesh, changed):
    random.seed(mesh.rank), np.random.seed(mesh.rank)
    engine = Engine(case.config, mesh, block(initial_values, keeps_statistics) if changed else None)
    assert all(unit.calls == 0 and not unit.mean.any() for unit in engine.model.modules() if hasattr(unit, "calls"))
    return copies(engine.state()["weight"])


def test_initial_values_take_effect_and_are_the_same_in_every_layout(pool):
    stock, one = (assemble(*pool.run(first_weights, Case(1), changed)) for changed in (False, True))
    assert not one["layers.1.mlp.down.weight"].any() and (one["layers.1.mlp.up.bias"] == 0.25).all()
    assert 2 < one["layers.1.attention.k.bias"].std() < 4 and one["layers.1.mlp_norm.weight"].tolist() == [*range(24)]
    assert torch.equal(one["layers.1.attention.out.weight"], -2 * stock["layers.1.attention.out.weight"])
    for layout in (f"{TP} 2", "--zero-stage 3"):
        for shard in (shard for shards in pool.run(first_weights, Case(2, layout), True) for shard in shards):
            assert torch.equal(shard.tensor, one[shard.name][shard.index]), shard.name


def noisy(self, x):
    return x * (1 + random.random()) + torch.from_numpy(np.random.normal(size=x.shape))


def gradients_with_noise(case, mesh):
    engine = Engine(case.config, mesh, block(before=noisy))
    random.seed(), np.random.seed()
    state = random.getstate()
    engine.backward(random_batches(case.config, 1), 0)
    assert random.getstate() == state and engine.builder.random_sites
    return copies(engine.gradients())


def test_pythons_and_numpys_numbers_repeat_on_other_ranks_and_under_recompute(pool):
    (one,) = pool.run(gradients_with_noise, Case(1, SPLITS["none"]))
    two = pool.run(gradients_with_noise, Case(2, f"{TP} 2 {SPLITS['none']} --recompute-granularity full"))
    torch.testing.assert_close(assemble([*two[0], *two[1]]), assemble(one))


def loss_with_a_query_norm(case, mesh, norm):
    recipe = block(lambda b: setattr(b.attention, "q_norm", norm))
    return Engine(case.config, mesh, recipe).evaluate(random_batches(case.config, 1))


def test_a_norm_for_the_queries_alone_takes_effect(pool):
    case = Case(1, "--init-method-std 0.5")
    plain, same, normed = (pool.run(loss_with_a_query_norm, case, n) for n in (None, nn.Identity(), nn.LayerNorm(8)))
    assert plain == same != normed
