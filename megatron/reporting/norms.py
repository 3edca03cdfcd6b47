"""Norms and counts over the whole model, on request. Each costs a pass over the rank's shards and a host read."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron.config.run import LoggingConfig
from megatron.engine.step import Engine
from megatron.parallel.host_group import HostGroup
from megatron.parallel.shards import Shard
from megatron.spec.buckets import STAGED
from megatron.spec.weights import Layer


def squares(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)).double() ** 2


def squares_on(device: torch.device, tensor: Tensor) -> Tensor:
    """Offloaded weights pass the device in parts, which is quicker than a sum on the host."""
    if tensor.device.type == device.type:
        return squares(tensor)
    return torch.stack([squares(part.to(device)) for part in tensor.view(-1).split(STAGED)]).sum()


def zeros(tensor: Tensor) -> Tensor:
    """Counts in parts, since PyTorch's count makes temporaries of several times its input."""
    return (
        tensor.numel() - torch.stack([part.count_nonzero() for part in tensor.view(-1).split(STAGED)]).sum()
    ).double()


def by_layer(shards: Iterable[Shard], measure: Callable[[Tensor], Tensor], host_group: HostGroup) -> dict[str, float]:
    """Sums `measure` over each layer's values, replicas counted once.

    Only the last rank gets it. Every rank must call it.
    """
    own = [shard for shard in shards if shard.primary and shard.trained]
    values = torch.stack([_measured(shard, measure) for shard in own]).tolist() if own else []
    total = host_group.reduce(_summed([{shard.layer: value} for shard, value in zip(own, values)]), _summed) or {}
    return {layer.name: total[layer] for layer in sorted(total)}


def _measured(shard: Shard, measure: Callable[[Tensor], Tensor]) -> Tensor:
    """Master weights with a remainder are joined a few rows at a time."""
    if shard.remainder is None:
        return measure(shard.tensor)
    rows = max(1, STAGED // shard.tensor[0].numel())
    return torch.stack([measure(shard.read(slice(at, at + rows))) for at in range(0, len(shard.tensor), rows)]).sum()


def _summed(tables: list[dict[Layer, float]]) -> dict[Layer, float]:
    sums: dict[Layer, float] = defaultdict(float)
    for table in tables:
        for layer, value in table.items():
            sums[layer] += value
    return sums


def measure(flags: LoggingConfig, engine: Engine, host_group: HostGroup) -> dict[str, Any]:
    """Returns the fields of `Step` that the flags ask for. Every rank must call it."""
    found: dict[str, Any] = {}
    if flags.log_params_norm:
        layers = by_layer(engine.state()["weight"], partial(squares_on, engine.mesh.device), host_group)
        found["params_norm"] = math.sqrt(sum(layers.values()))
    if flags.log_num_zeros_in_grad:
        found["num_zeros"] = float(sum(by_layer(engine.stored_gradients(), zeros, host_group).values()))
    if flags.log_layer_grad_norms:
        layers = by_layer(engine.stored_gradients(), lambda x: squares(x) * engine.to_raw**2, host_group)
        found["layer_grad_norms"] = {layer: math.sqrt(value) for layer, value in layers.items()}
    return found
