"""The mechanism that moves saved tensors to the host, on small functions."""

import weakref

import pytest
import torch

from domino import private
from domino.host import Host
from domino.link import Link
from domino.offload import HostSpace, Offload
from domino.scheduler import finish

CPU = torch.device("cpu")


def new_offload():
    link, copies = Link(), []
    link.observers.append(lambda event, launch: event == "launch" and copies.append((launch.kind, launch.bytes)))
    host = Host(link, CPU)
    space = HostSpace(host, CPU)
    space.grow_to(256)  # so that a storage lies in two blocks
    return Offload(host, space, CPU, {0: {""}}, 0), link, copies


def forward(offload, *units):
    """Runs each function on the result of the one before, as a unit of its own."""

    def step(function, x):
        yield
        return function(x)

    x = None
    with offload:
        for unit, function in enumerate(units):
            x = finish(offload.watching(step(function, x), unit, str))
            offload.unit_ended()
    return x


def test_views_move_once_their_memory_is_freed_and_tables_stay():
    (offload, _, copies), leaf, table = new_offload(), torch.randn(10, 10, requires_grad=True), torch.randn(10, 5)
    storages = []

    def views(_):
        x = leaf + 1
        storages.append(weakref.ref(x.untyped_storage()))
        return (x[:, :5] * x.t()[:, 5:]).sum() + (x[:, 5:] * table).sum()

    loss = forward(offload, views, lambda x: x + 0)
    assert storages[0]() is None
    with offload:
        (found,) = torch.autograd.grad(loss, leaf)
    assert copies == [("to_host", 400), ("to_device", 400)]
    assert torch.equal(found, torch.autograd.grad(views(None), leaf)[0])


def test_hooks_do_not_outlast_a_turn():
    def step():
        yield private.swap_saved_tensors_hooks(hooks := private.swap_saved_tensors_hooks([])) or seen.extend(hooks)

    seen, watched = [], new_offload()[0].watching(step(), 0, str)
    next(watched)
    assert len(seen) == 1 and private.swap_saved_tensors_hooks([]) == []


def test_a_change_in_place_is_still_an_error():
    offload, leaf = new_offload()[0], torch.randn(9, requires_grad=True)
    loss = forward(offload, lambda _: leaf.exp().add_(1).sum(), lambda x: x + 0)
    with offload, pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_can_be_taken_within_forward():
    (offload, _, copies), leaf = new_offload(), torch.randn(9, requires_grad=True)
    found = forward(offload, lambda _: (leaf * 2).sin().sum(), lambda x: torch.autograd.grad(x, leaf)[0])
    assert len(copies) == 2 and torch.equal(found, 2 * (leaf * 2).cos())


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_failed_pass_leaves_no_copy_and_no_hook(in_backward):
    (offload, link, copies), leaf = new_offload(), torch.randn(9, requires_grad=True)

    def fail(_):
        assert link.unfinished == 1
        raise KeyError

    def second(x):
        x.register_hook(fail) if in_backward else fail(x)
        return x.cos()

    with pytest.raises(KeyError):
        loss = forward(offload, lambda _: (leaf * 2).sin().sum(), second)
        with offload:
            loss.backward()
    assert len(copies) == 1 + in_backward and not link.unfinished and private.swap_saved_tensors_hooks([]) == []
