"""Parameters as DTensors: each rank's part of a whole tensor, and the way back.

A DTensor's parts are those of `torch.chunk`. Where a layer needs others, to keep heads whole, its weight is stored in
DTensor's parts all the same, and `recut` moves the rows in between for each pass.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from domino.collectives import all_to_all
from domino.group import Group, backend_of
from domino.private import dtensor_like, local_tensor
from domino.scheduler import run


def mesh_of(process_group: dist.ProcessGroup, device: torch.device) -> DeviceMesh:
    """Returns a mesh of the group's ranks, for parameters that are on `device` now.

    FSDP joins only meshes that were sliced from meshes of the same ranks. So, if the group is an axis of a grid of all
    ranks, this is a slice of that grid. The grid's other axes are never used, and get no groups of their own.
    """
    kind = "cuda" if device.type == "cuda" or backend_of(process_group) == "nccl" else "cpu"
    ranks, world = dist.get_process_group_ranks(process_group), dist.get_world_size()
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if stride > 0 and world % (len(ranks) * stride) == 0:
        grid = torch.arange(world, device="cpu").view(-1, len(ranks), stride)
        if ranks in grid.transpose(1, 2).flatten(0, 1).tolist():
            names = "outside_tp", "tp", "inside_tp"
            return DeviceMesh.from_group([process_group] * 3, kind, grid, mesh_dim_names=names)["tp"]
    return DeviceMesh.from_group(process_group, kind, mesh_dim_names=("tp",))


def chunk_sizes(length: int, count: int) -> list[int]:
    """Returns the lengths of a DTensor's parts. The last ones are shorter, or empty."""
    each = -(-length // count)
    return [max(0, min(each, length - index * each)) for index in range(count)]


def template(whole: Tensor, mesh: DeviceMesh, dim: int | None) -> DTensor:
    """Returns a DTensor without values that has the shape of `whole`, and is cut along `dim` unless that is None."""
    empty = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
    if dim is None:
        return DTensor.from_local(empty, mesh, [Replicate()] * mesh.ndim)
    own = empty.narrow(dim, 0, chunk_sizes(empty.shape[dim], mesh.size())[mesh.get_local_rank()])
    return DTensor.from_local(own, mesh, [Shard(dim)], shape=empty.shape, stride=empty.stride())


def own_index(x: Tensor) -> tuple[slice, ...]:
    """Returns where this rank's part lies in the whole. FSDP's axis comes first in a mesh, but cuts last."""
    spans = [range(length) for length in x.shape]
    if isinstance(x, DTensor):
        for axis in reversed(range(x.device_mesh.ndim)):
            if (dim := getattr(x.placements[axis], "dim", None)) is not None:
                sizes, rank = chunk_sizes(len(spans[dim]), x.device_mesh.size(axis)), x.device_mesh.get_local_rank(axis)
                spans[dim] = spans[dim][sum(sizes[:rank]) : sum(sizes[: rank + 1])]
    return tuple(slice(span.start, span.start + len(span)) for span in spans)


def cut_like(like: Tensor, whole: Tensor, device: torch.device | None = None) -> Tensor:
    """Returns this rank's part of `whole`, laid out as `like` is. It is a copy if it goes to a `device`."""
    own = whole[own_index(like)]
    if device is not None:
        own = own.to(device, memory_format=torch.contiguous_format, copy=True)
    return dtensor_like(like, own) if isinstance(like, DTensor) else own


def local(x: Tensor) -> Tensor:
    return local_tensor(x) if isinstance(x, DTensor) else x


def is_cut(x: Any) -> bool:
    return isinstance(x, DTensor) and not all(placement.is_replicate() for placement in x.placements)


def gathered(x: Tensor) -> Tensor:
    """Returns the whole of a tensor, which may share its memory. Every rank that holds a part must call it."""
    x = x.detach()
    if not isinstance(x, DTensor) or not is_cut(x):
        return local(x)
    if x.is_cpu:
        x = dtensor_like(x, local(x).to(x.device_mesh.device_type))
    assert isinstance(x, DTensor)
    return x.full_tensor()


def sendable(x: Tensor, group: Group) -> Tensor:
    """Returns `x` on a device that the group can send from."""
    on_gpu = x.is_cpu and group.size > 1 and backend_of(group.process_group) == "nccl"
    return x.cuda() if on_gpu else x


def recut(own: Tensor, dim: int, sizes: Sequence[int], group: Group) -> Tensor:
    """Trades a DTensor's part for this rank's part of `sizes`. In backward the gradient goes the other way."""
    stored, wanted = (list(pairwise([0, *accumulate(each)])) for each in (chunk_sizes(sum(sizes), group.size), sizes))
    send = [_shared_length(stored[group.rank], span) for span in wanted]
    receive = [_shared_length(wanted[group.rank], span) for span in stored]
    return run([all_to_all(own.movedim(dim, 0), group, send, receive)])[0].movedim(0, dim)


def _shared_length(first: tuple[int, int], second: tuple[int, int]) -> int:
    return max(0, min(first[1], second[1]) - max(first[0], second[0]))
