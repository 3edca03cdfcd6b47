"""Checks that the ranks of a group are doing the same thing. A call of the model reads the device once for them."""

import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from domino.group import Group
from domino.models.parts import local, sendable
from domino.models.trees import leaves
from domino.private import default_store

PATIENCE_S = 60  # how long the first rank waits for the others to make a call that users often make on it alone


def exchange(numbers: list[int], group: Group) -> list[list[int]]:
    """Returns every rank's numbers."""
    return group.exact.all_gather(sendable(torch.tensor([numbers], device="cpu"), group)).wait().tolist()


def digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


@torch.no_grad()
def agree(
    call: Any, uncut: Sequence[Tensor], wanted: Mapping[str, Tensor], group: Group, device: torch.device
) -> tuple[int, dict[str, Tensor]]:
    """Refuses ranks whose `call`, a tree of inputs and modes, or whose `uncut` parameters differ.

    It returns the first rank's seed, and copies on the host of the `wanted` tensors, which come in the same read.
    """
    given = leaves(call)
    form = [x.shape if isinstance(x, Tensor) else x for x in given if isinstance(x, Tensor | int | float | str)]
    numbers = torch.tensor([digest(form), draw_seed()], device="cpu")
    numbers = numbers.to(device, non_blocking=True)
    sums = [_checksum(tensors, device) for tensors in ([x for x in given if isinstance(x, Tensor)], uncut)]
    table = group.all_gather(torch.cat([numbers, *sums])).wait()
    own = [x.to(device, torch.int64, non_blocking=True).flatten() for x in wanted.values()]
    table, *copies = torch.cat([table, *own]).cpu().split([len(table), *map(len, own)])
    forms, seeds, inputs, weights = table.view(group.size, -1).t().tolist()
    if len(set(zip(forms, inputs))) > 1:
        raise ValueError(
            "the ranks called the model with different inputs or in different modes. Tensor parallelism needs the "
            "same batch on every rank of the group: shuffle with one seed, and use no DistributedSampler over it"
        )
    if len(set(weights)) > 1:
        raise ValueError(
            "parameters that every rank holds have drifted apart. Ranks must load the same checkpoint and take the "
            "same optimizer steps, with the same learning rate"
        )
    return seeds[0], {name: copy.view(x.shape) for (name, x), copy in zip(wanted.items(), copies)}


def _checksum(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns one integer that depends on the sum of each row of each tensor, and on their order."""
    if not tensors:
        return torch.zeros(1, dtype=torch.int64, device=device)
    rows = [x.reshape(len(x) if x.ndim > 1 and x.numel() else 1, -1) for x in map(local, tensors)]
    sums = torch.cat([x.sum(1, dtype=torch.float64).to(device, non_blocking=True) for x in rows]).view(torch.int64)
    return (sums * torch.arange(1, 2 * len(sums), 2, device=device)).sum(0, keepdim=True)


def require_every_rank(group: Group, action: str) -> None:
    """Raises on the first rank if the others do not come too, where a collective would hang or mix up their data."""
    if group.size == 1:
        return
    store, key, deadline = default_store(), f"domino/{group.ranks}/{action}", time.monotonic() + PATIENCE_S
    if group.rank > 0:
        store.add(key, 1)
        return
    while store.add(key, 0) < group.size - 1:
        if time.monotonic() > deadline:
            raise ValueError(
                f"the other ranks did not call {action} within {PATIENCE_S} s. Each holds a part of the weights, so "
                "call it on every rank"
            )
        time.sleep(0.001)
    store.add(key, 1 - group.size)
