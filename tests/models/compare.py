"""Trains a parallel model beside its untouched copy, which each rank runs alone."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import domino

TOLERANCE = 1e-5


def both(build, *args, group=None, seed=None, **kwargs):
    """The first rank's model, and the parallel one. Without a `seed`, every rank starts from another."""
    torch.manual_seed(0)
    whole = build()
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    return whole, domino.parallelize(build(), group or dist.group.WORLD, *args, **kwargs)


def assert_close(ours, theirs, name="", tolerance=TOLERANCE, floor=0.0):
    assert ours.shape == theirs.shape, name
    error = (ours - theirs).abs().max() / theirs.abs().max().clamp(min=floor)
    assert error <= tolerance, f"{name} is off by {error:.1e}"


def full(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_same_gradients(model, whole, tolerance=TOLERANCE):
    gradients = {name: full(p.grad) for name, p in model.named_parameters()}
    # A key's bias has a true gradient of zero where there is no RoPE.
    floor = 1e-3 * max(p.grad.abs().max().item() for p in whole.parameters() if p.grad is not None)
    for name, theirs in whole.named_parameters():
        if theirs.grad is None:
            assert gradients[name] is None, name
        else:
            assert_close(gradients[name], theirs.grad, name, tolerance, floor)


@functools.cache
def grid(tp=2):
    return init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))


def shard_layers(model, mesh, **options):
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh["dp"], **options)
    return fully_shard(model, mesh=mesh["dp"], **options)


def assert_same_weights(model, whole, start, tolerance=TOLERANCE):
    """Compares how far each weight has moved from `start`."""
    state = domino.full_state_dict(model)
    for name, theirs in whole.state_dict().items():
        assert_close(state[name] - start[name], theirs - start[name], name, tolerance, floor=1e-4)


def assert_trains_alike(whole, model, loss_of, steps=3, mesh=None):
    """`loss_of(model, number)` is the loss of a micro-batch. A step has two for each replica in `mesh`, and clips.

    The steps clip with our function and with PyTorch's in turn.
    """
    inner = model.module if isinstance(model, DistributedDataParallel) else model
    replica, replicas = (mesh["dp"].get_local_rank(), mesh["dp"].size()) if mesh else (0, 1)
    torch.testing.assert_close(domino.full_state_dict(inner), whole.state_dict(), rtol=0, atol=0)
    start = copy.deepcopy(whole.state_dict())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5, momentum=0.9) for each in (model, whole)]
    for step in range(steps):
        for number in (2 * step, 2 * step + 1):
            with model.no_sync() if inner is not model and number % 2 == 0 else contextlib.nullcontext():
                ours = loss_of(model, number + replica)
                ours.backward()
            theirs = [loss_of(whole, number + each) for each in range(replicas)]
            assert_close(ours, theirs[replica], "loss")
            (sum(theirs) / replicas).backward()
        assert_same_gradients(inner, whole)
        norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.05)
        assert norm > 0.05
        if step % 2:
            found = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        else:
            found = domino.clip_grad_norm_(model, 0.05)
        assert found.item() == pytest.approx(norm.item(), rel=TOLERANCE)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(inner, whole, start)


def assert_gradient_predicts_the_loss(model, loss_of):
    """With dropout there is no model to compare with, but under one seed the loss is a function like any other."""

    def loss(seed):
        torch.manual_seed(seed + dist.get_rank())
        return loss_of(model)

    losses = [None] * dist.get_world_size()
    dist.all_gather_object(losses, loss(10).item())
    assert len(set(losses)) == 1 and loss(20).item() != losses[0]
    loss(10).backward()
    slope, step, ends = domino.clip_grad_norm_(model) ** 2, 1e-4, []
    for move in (step, -2 * step):
        with torch.no_grad():
            for p in model.parameters():
                p += move * p.grad
        ends.append(loss(10).detach())
    assert_close((ends[0] - ends[1]) / (2 * step), slope, "slope", 1e-3)
