"""A parallel model under FSDP2 and under DDP, against one process that takes all replicas' batches."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import domino
from tests.models.compare import assert_same_gradients, assert_trains_alike, both, full, grid, shard_layers
from tests.models.tiny import EVEN, build, checkpointed, padded_loss, tokens, with_lora
from tests.parallel.events import Recorder

slow = pytest.mark.slow


def under_fsdp(builder, dim, by_group=False):
    mesh = grid()
    whole, model = both(builder, dim, group=mesh["tp"].get_group() if by_group else mesh["tp"], seed=0)
    assert_trains_alike(whole, shard_layers(model, mesh), padded_loss, steps=2, mesh=mesh)


@pytest.mark.parametrize(
    ("world", "builder", "dim", "by_group"),
    [
        (2, checkpointed, "seq", False),
        pytest.param(4, build, "batch", True, marks=slow),
        pytest.param(4, checkpointed, "seq", False, marks=slow),
        pytest.param(4, partial(build, **EVEN), "seq", False, marks=slow),
        pytest.param(4, partial(build, "olmo2"), "batch", False, marks=slow),
    ],
)
def test_fsdp_on_each_layer(on_ranks, world, builder, dim, by_group):
    on_ranks(under_fsdp, builder, dim, by_group, world=world)


def under_other_units(kind):
    mesh = grid()
    whole, model = both(build, "seq", 3, group=mesh["tp"], seed=0)
    base, axis = model.model, mesh["dp"]
    if kind == "hybrid":
        mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("dp", "shard", "tp"))
        whole, model = both(build, group=mesh["tp"], seed=0)
        base, axis = model.model, mesh["dp", "shard"]
    units = {
        "root": [model],
        "hybrid": [*base.layers, model],
        "small": [base.embed_tokens, base.layers[0].mlp.down_proj, base.layers[0].mlp, *base.layers, base, model],
        "grouped": [list(base.layers), [base.norm, model.lm_head], model],
    }
    for unit in units[kind]:
        fully_shard(unit, mesh=axis)
    assert_trains_alike(whole, model, padded_loss, steps=2, mesh=mesh)


@slow
@pytest.mark.parametrize("kind", ["root", "small", "grouped", "hybrid"])
def test_fsdp_on_other_modules(on_ranks, kind):
    on_ranks(under_other_units, kind, world=4)


def mixed_precision():
    mesh = grid()
    whole, model = both(lambda: checkpointed().float(), group=mesh["tp"], seed=0)
    shard_layers(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    kinds = set()
    padded_loss(model).backward()
    with model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: kinds.add(output.dtype)):
        padded_loss(model).backward()
    (2 * padded_loss(whole)).backward()
    assert kinds == {torch.bfloat16}
    assert_same_gradients(model, whole, tolerance=0.1)  # bf16 keeps 8 bits


@slow
def test_fsdp_computes_in_half_precision(on_ranks):
    on_ranks(mixed_precision, world=4)


def count_gathers():
    mesh, gathers = grid(), []
    _, model = both(partial(build, **EVEN), group=(group := domino.Group(mesh["tp"].get_group())), seed=0)
    layer = shard_layers(model, mesh).model.layers[0]
    padded_loss(model).backward()
    (state,) = layer._get_fsdp_state()._fsdp_param_groups
    for name in ("_to_unsharded", "post_backward"):
        setattr(state, name, partial(lambda name, call: (gathers.append(name), call()), name, getattr(state, name)))
    with Recorder(group.link, experts=None) as recorder:
        padded_loss(model).backward()
    assert gathers == ["_to_unsharded", "_to_unsharded", "post_backward"]
    sums = [each for each in recorder.flights if each.launch.kind == "all_reduce" and each.launch.bytes % 720 == 0]
    assert len(sums) == 20 and sum(bool(each.under) for each in sums) == 18


@slow
def test_fsdp_gathers_a_layer_once_a_pass_and_the_sums_stay_hidden(on_ranks):
    on_ranks(count_gathers, world=4)


def with_decay(model, number):
    """The loss also reads parameters outside the model, before and after its call, and differently on each replica."""
    inner = getattr(model, "module", model)
    before = full(inner.model.norm.weight.square().sum())
    return padded_loss(model, number) + 0.01 * number * (before + full(inner.lm_head.weight.square().sum()))


def under_ddp(by_mesh, loss_of, options):
    mesh = grid()
    whole, model = both(checkpointed, "seq", group=mesh["tp"] if by_mesh else mesh["tp"].get_group(), seed=0)
    across = {"device_mesh": mesh["dp"]} if by_mesh else {"process_group": mesh["dp"].get_group()}
    assert_trains_alike(whole, DistributedDataParallel(model, **across, **options), loss_of, steps=2, mesh=mesh)


@pytest.mark.parametrize(
    ("world", "by_mesh", "loss_of", "options"),
    [
        (2, True, padded_loss, {}),
        pytest.param(4, False, padded_loss, {"gradient_as_bucket_view": True}, marks=slow),
        pytest.param(4, True, with_decay, {"find_unused_parameters": True}, marks=slow),
    ],
)
def test_ddp(on_ranks, world, by_mesh, loss_of, options):
    on_ranks(under_ddp, by_mesh, loss_of, options, world=world)


def refuse():
    mesh = grid()

    def parallel(builder=build):
        return domino.parallelize(builder(), mesh["tp"])

    def twice():
        model = shard_layers(parallel(), mesh)
        model.model.layers[1] = model.model.layers[0]
        model(tokens())

    def head_alone():
        fully_shard((model := parallel()).lm_head, mesh=mesh["dp"])
        model.model(tokens())

    calls = {
        "the head was given to fully_shard": head_alone,
        "would average different parts": lambda: DistributedDataParallel(parallel()),
        r'as in mesh\["tp"\]': lambda: domino.parallelize(build(), mesh),
        "call fully_shard afterwards": lambda: domino.parallelize(shard_layers(build(), mesh), mesh["tp"]),
        "added after fully_shard": lambda: with_lora(shard_layers(parallel(), mesh)),
        "has not gathered model.": lambda: fully_shard(parallel(), mesh=mesh["dp"]).model(tokens()),
        "layers.1.self_attn.q_proj was added or replaced": twice,
    }
    for words, call in calls.items():
        with pytest.raises(ValueError, match=words):
            call()
    assert DistributedDataParallel(torch.nn.Linear(2, 2)).process_group is dist.group.WORLD


def test_a_wrong_order_or_group_is_refused(on_ranks):
    on_ranks(refuse)
