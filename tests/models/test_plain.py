"""`parallelize` on models whose linears are named, against the same models untouched."""

import copy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import domino
from domino.private import swap_saved_tensors_hooks
from tests.models.compare import assert_close, assert_gradient_predicts_the_loss, assert_trains_alike, both, grid

WIDTH, HEAD = 16, 4
NAMES = {"column": ["*.[qkv]", "*.mlp.0"], "row": ["*.out", "*.mlp.3"]}


class Block(nn.Module):
    def __init__(self, attends, dropout):
        super().__init__()
        self.attends, self.norm, self.head_norm = attends, nn.LayerNorm(WIDTH), nn.RMSNorm(HEAD)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        inner = nn.Linear(WIDTH, 24), nn.GELU(), nn.Dropout(dropout), nn.Linear(24, WIDTH), nn.Dropout(dropout)
        self.mlp = nn.Sequential(*inner)

    def forward(self, x):
        if self.attends:
            q, k, v = (f(self.norm(x)).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
            mixed = F.scaled_dot_product_attention(self.head_norm(q), k, v, is_causal=True)
            x = self.out(mixed.transpose(1, 2).flatten(2)).add_(x)
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self, attends=True, dropout=0.0, call=nn.Module.__call__):
        super().__init__()
        self.call, self.scale = call, nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("shift", torch.randn(WIDTH))
        self.blocks = nn.ModuleList(Block(attends, dropout) for _ in range(2))
        self.double()

    def forward(self, x, *, gain=1.0):
        x = x * self.scale + self.shift
        for block in self.blocks:
            x = self.call(block, x)
        return {"y": x * gain, "more": (x.sum(2), None)}


def data(number=0):
    return torch.randn(5, 7, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(number))


def loss_of(model, number=0):
    output = model(data(number), gain=data(9)[:1, :1])
    return output["y"].square().mean() + 0.1 * output["more"][0].sin().mean()


checkpointed = partial(checkpoint, use_reentrant=False)


def first_without_gradient(block, x):
    with torch.set_grad_enabled(False):
        frozen = block(x)
    return block(x) * frozen.tanh()


def train(dim, count, options):
    assert_trains_alike(*both(partial(Net, **options), dim, count, **NAMES), loss_of)


@pytest.mark.parametrize(
    ("dim", "count", "options"),
    [
        ("batch", 2, {}),
        ("seq", 3, {"attends": False}),
        ("batch", 3, {"call": checkpointed}),
        ("batch", 2, {"call": first_without_gradient}),
    ],
)
def test_a_model_trains_as_it_does_unsharded(on_ranks, dim, count, options):
    on_ranks(train, dim, count, options)


def under_fsdp():
    """Each block's hooks are inside its checkpoint, so backward calls them again."""
    mesh = grid()
    whole, model = both(partial(Net, call=checkpointed), group=mesh["tp"], seed=0, **NAMES)
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh["dp"])
    assert_trains_alike(whole, model, loss_of, steps=2, mesh=mesh)
    whole, model = both(Net, group=mesh["tp"], seed=0, **NAMES)
    for unit in (model.blocks[0].norm, model):
        fully_shard(unit, mesh=mesh["dp"])
    with pytest.raises(ValueError, match="LayerNorm is called twice"):
        loss_of(model)


@pytest.mark.slow
def test_a_model_trains_under_fsdp(on_ranks):
    on_ranks(under_fsdp, world=4)


def dropout():
    _, model = both(partial(Net, dropout=0.5, call=checkpointed), **NAMES)
    assert_gradient_predicts_the_loss(model, loss_of)
    masks = {2: [], 4: []}
    for index, seen in masks.items():
        for block in model.blocks:
            block.mlp[index].register_forward_hook(lambda _, __, y, seen=seen: seen.append((y == 0).tolist()))
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        model(data()[:4])
    return masks[2], masks[4], torch.initial_seed()


def test_dropout_differs_between_ranks_only_where_they_hold_different_units(on_ranks):
    (inner, outer, seed), (other_inner, other_outer, other_seed) = on_ranks(dropout)
    assert outer == other_outer and len(set(map(str, outer))) == 4
    assert len(set(map(str, inner + other_inner))) == 8
    assert (seed, other_seed) == (0, 1)


def autocast_inside():
    kinds = []

    def call(block, x):
        kinds.append(torch.is_autocast_enabled("cpu"))
        with torch.autocast("cpu", torch.bfloat16):
            x = block(x)
            kinds.append(torch.is_autocast_enabled("cpu"))
        return x

    _, model = both(partial(Net, call=call), **NAMES)
    loss_of(model)
    kinds.clear()
    loss_of(model)
    assert kinds == [False, False, True, False, True, False, True, True]
    assert not torch.is_autocast_enabled("cpu")


def test_a_slices_autocast_does_not_reach_the_others(on_ranks):
    on_ranks(autocast_inside)


def fail_once():
    whole, model = both(partial(Net, call=checkpointed), **NAMES)
    loss_of(model)

    def fail(module, args):
        if len(args[0]) == 2:
            raise KeyError("the second slice")

    with model.blocks[1].mlp.register_forward_pre_hook(fail), pytest.raises(KeyError, match="the second slice"):
        loss_of(model)
    assert swap_saved_tensors_hooks([]) == [] and model.scale is model.get_parameter("scale")
    assert isinstance(model.scale, nn.Parameter)
    assert_trains_alike(whole, model, loss_of, steps=1)


def test_an_exception_in_one_slice_reaches_the_caller_and_leaves_nothing_behind(on_ranks):
    on_ranks(fail_once)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24, dtype=torch.float64), nn.Linear(12, WIDTH, dtype=torch.float64)

    def forward(self, x):
        return self.down(F.glu(self.up(x)))


class Mean(Gated):
    def forward(self, x):
        return self.down(self.up(x)[..., ::2]).mean()


class Smoothed(nn.Module):
    """It mixes positions by less than half precision rounds in a deep model."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x, half=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            x = x + 0.002 * x.cumsum(1)
            return x + self.down(self.up(x).relu())


def tied():
    model = Net()
    model.scale = model.blocks[0].q.bias
    return model


def kept_in_a_closure():
    model = Net()
    scale = model.scale
    model.call = lambda block, x: block(x) * scale
    return model


def reentrant_norm(block, x):
    return checkpoint(block.norm, block(x), use_reentrant=True)


def zero_start():
    """Until its first step, the outputs show nothing of attention."""
    model = Net()
    for block in model.blocks:
        nn.init.zeros_(block.out.weight)
    return model


def keeps_a_loss():
    model = Net()

    def call(block, x):
        block.penalty = (x := block(x)).square().mean()
        block.penalties, block.by_name = [x.abs().mean()], {"z": x.mean()}
        return x

    model.call = call
    return model


def train_beside_a_kept_activation():
    whole, model = both(keeps_a_loss, **NAMES)
    assert_trains_alike(whole, model, loss_of, steps=1)
    block = model.blocks[1]
    kept = {
        "penalty": lambda: block.penalty,
        "penalties": lambda: block.penalties[0],
        "by_name": lambda: block.by_name["z"],
    }
    for name, read in kept.items():
        with pytest.raises(ValueError, match=rf"the loss reads blocks\.1\.{name}"):
            (loss_of(model) + read()).backward()


def test_a_module_may_keep_an_activation_but_the_loss_may_not_read_it(on_ranks):
    on_ranks(train_beside_a_kept_activation)


class Conditioned(Net):
    def forward(self, x, *, gain):
        return super().forward(x, gain=self.blocks[0].mlp(gain))


def train_with_a_list():
    kept = []

    def call(block, x):
        kept.append((x := block(x)).square().sum())
        return x

    def loss(model, number):
        kept.clear()
        return loss_of(model, number) + 0.01 * sum(kept)

    whole, model = both(partial(Net, call=call), **NAMES)
    loss_of(model)
    assert_trains_alike(whole, model, loss, steps=1)


def test_the_loss_may_read_activations_that_every_slice_adds_to_a_list(on_ranks):
    on_ranks(train_with_a_list)


def train_conditioned():
    assert_trains_alike(*both(Conditioned, **NAMES), loss_of, steps=1)


def test_every_slice_may_run_a_layer_on_an_input_that_they_share(on_ranks):
    on_ranks(train_conditioned)


def refuse():
    def attempt(build, dim="batch", inputs=None, **names):
        model = domino.parallelize(build(), dist.group.WORLD, dim, **NAMES | names)
        model(data().to(next(model.parameters()).dtype), **inputs or {})

    def grow():
        _, model = both(Net, **NAMES)
        model.blocks.append(Block(True, 0.0))
        model(data())

    def early_optimizer():
        optimizer = torch.optim.SGD((model := Net()).parameters())
        loss_of(domino.parallelize(model, dist.group.WORLD, **NAMES)).backward()
        optimizer.step()

    attempts = {
        "must not mix positions": lambda: attempt(Net, "seq"),
        "not mix positions": lambda: attempt(zero_start, "seq"),
        "mix positions": torch.autocast("cpu", torch.bfloat16)(lambda: attempt(lambda: zero_start().float(), "seq")),
        "it must not mix positions": lambda: attempt(lambda: Smoothed().bfloat16(), "seq", column="up", row="down"),
        "; it must not mix positions": lambda: attempt(Smoothed, "seq", {"half": True}, column="up", row="down"),
        "scale has been replaced by a DTensor": early_optimizer,
        "cannot be sliced": lambda: both(Net, **NAMES)[1](SimpleNamespace(x=data())),
        "cannot be copied": lambda: copy.deepcopy(both(Net, **NAMES)[1]),
        "not a generator of its parameters": lambda: domino.clip_grad_norm_(both(Net, **NAMES)[1].parameters(), 1.0),
        "must not mix rows": lambda: attempt(partial(Net, call=lambda block, x: block(x - x.mean(0)))),
        "fused QKV or gate": lambda: attempt(Gated, column="up", row="down"),
        "blocks.0.out got 16 inputs": lambda: attempt(Net, column=["*.mlp.0"]),
        "'.*typo' matches no name": lambda: attempt(Net, row=["*.typo"]),
        "blocks.0.norm is a LayerNorm": lambda: attempt(Net, row=["*.norm"]),
        "both a column and a row": lambda: attempt(Net, row=["*.q"]),
        "both column= and row=": lambda: attempt(Net, row=[]),
        "scale is tied to blocks.0.q": lambda: attempt(tied),
        "read scale as an attribute": lambda: attempt(kept_in_a_closure),
        "0 is a batch norm": lambda: attempt(lambda: nn.Sequential(nn.BatchNorm1d(7), Net())),
        "0 is a Conv1d": lambda: attempt(lambda: nn.Sequential(nn.Conv1d(7, 7, 3), Net()), "seq"),
        "0 has sparse gradients": lambda: attempt(lambda: nn.Sequential(nn.Embedding(7, 7, sparse=True), Net())),
        "hides gradients": lambda: attempt(partial(Net, call=reentrant_norm)),
        "cannot take turns": lambda: attempt(partial(Net, call=partial(checkpoint, use_reentrant=True))),
        r"lengths there are \[5, 16\]": lambda: attempt(Net, inputs={"gain": torch.ones(WIDTH)}),
        "take the mean outside": lambda: attempt(Mean, column="up", row="down"),
        "models differ": lambda: attempt(lambda: Net().requires_grad_(dist.get_rank() == 0)),
        "meta device": lambda: attempt(lambda: Net().to("meta")),
        "added or replaced": grow,
        "along 'rows'": lambda: attempt(Net, "rows"),
        "init_process_group": lambda: domino.parallelize(Net(), None),
        "not a model that parallelize has cut": lambda: domino.full_state_dict(Net()),
    }
    for words, call in attempts.items():
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_what_would_be_wrong_is_refused_by_name(on_ranks):
    on_ranks(refuse)


def refuse_to_compile():
    whole, model = both(Net, **NAMES)
    with pytest.raises(ValueError, match=r"torch\.compile cannot follow"):
        loss_of(torch.compile(model, backend="eager"))
    assert_trains_alike(whole, model, loss_of, steps=1)


@pytest.mark.slow
def test_compiling_is_refused(on_ranks):
    on_ranks(refuse_to_compile)


def compress():
    whole, model = both(Net, group=domino.Group(dist.group.WORLD, codec="int8"), **NAMES)
    torch.testing.assert_close(domino.full_state_dict(model), whole.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        assert_close(loss_of(model), loss_of(whole), tolerance=1e-12)
    loss = loss_of(model)
    assert 1e-9 < abs(loss / loss_of(whole) - 1) < 1e-2
    loss.backward()
    return loss.item(), model.scale.grad.to_local().tolist(), domino.clip_grad_norm_(model).item()


def test_a_codec_touches_only_training_and_keeps_the_ranks_alike(on_ranks):
    first, second = on_ranks(compress)
    assert first == second


@pytest.mark.slow
def test_transformers_is_not_imported():
    code = "import sys, domino; domino.parallelize; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
