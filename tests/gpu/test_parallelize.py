"""`parallelize` over NCCL, where backward has a thread of its own, against one process on the CPU."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.simulated_gpu import device


def plain():
    from tests.models.test_plain import NAMES, Net, checkpointed, data

    def loss_of(model, number, where):
        return model(inputs[number, where])["y"].square().mean()

    inputs = {(number, where): data(number).to(where) for number in range(4) for where in ("cpu", "cuda")}
    return Net(call=checkpointed), NAMES, loss_of


def llama(dim, lora=False):
    from tests.models.tiny import build, padded, with_lora

    def loss_of(model, number, where):
        return model(**inputs[number, where]).loss

    inputs = {
        (number, where): {name: x.to(where) for name, x in padded(number).items()}
        for number in range(4)
        for where in ("cpu", "cuda")
    }
    model = build()
    model.gradient_checkpointing_enable()
    return with_lora(model) if lora else model, {"dim": dim}, loss_of


def train(make, wrap):
    """Takes two steps, and returns how often the second read the device."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    import domino
    from tests.models.compare import assert_same_weights

    mesh = init_device_mesh("cuda", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    whole, options, loss_of = make()
    start, replica, replicas = copy.deepcopy(whole.state_dict()), mesh["dp"].get_local_rank(), mesh["dp"].size()
    model = called = domino.parallelize(copy.deepcopy(whole), mesh["tp"], **options)  # from the host
    if wrap == "fsdp":
        for unit in (*(model.blocks if "row" in options else model.get_decoder().layers), model):
            fully_shard(unit, mesh=mesh["dp"])
    elif wrap == "ddp":
        called = DistributedDataParallel(model, device_mesh=mesh["dp"])
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, whole))
    for step in (0, 2):
        with device.counting() as counts:
            loss = loss_of(called, step + replica, "cuda")
            loss.backward()
            norm = (domino.clip_grad_norm_ if step else clip_as_pytorch_does)(model, 0.05)
            ours.step()
            ours.zero_grad()
        wanted = [loss_of(whole, step + each, "cpu") for each in range(replicas)]
        (sum(wanted) / replicas).backward()
        assert loss.item() == pytest.approx(wanted[replica].item(), rel=1e-5)
        assert norm.item() == pytest.approx(clip_as_pytorch_does(whole, 0.05).item(), rel=1e-5)
        theirs.step()
        theirs.zero_grad()
    assert_same_weights(model, whole, start)
    with device.counting() as one_read:
        loss.cpu()
    return counts["host_waits"] / one_read["host_waits"]


def clip_as_pytorch_does(model, norm):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), norm)


@pytest.mark.parametrize(("world", "wrap", "order"), [(2, None, "links-last"), (4, "fsdp", "random")])
def test_a_plain_model_is_exact_and_a_step_reads_the_device_once(gpus, world, wrap, order):
    assert gpus.run(world, train, plain, wrap, order=order) == [1] * world


@pytest.mark.parametrize(
    ("world", "wrap", "make"),
    [
        (2, None, partial(llama, "seq")),
        (4, "fsdp", partial(llama, "seq", lora=True)),
        pytest.param(4, "fsdp", partial(llama, "batch"), marks=pytest.mark.slow),
        pytest.param(4, "ddp", partial(llama, "batch"), marks=pytest.mark.slow),
    ],
)
def test_a_transformers_model_is_exact(gpus, world, wrap, make):
    reads = gpus.run(world, train, make, wrap, order="links-last")
    if make.args == ("seq",):  # under batch slices, transformers reads each slice's mask
        assert reads == [1] * world
