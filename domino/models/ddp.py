"""Lets `DistributedDataParallel` average a parallel model's gradients over its replicas.

Its reducer takes no DTensors, and its own way around that replaces the model's parameters with plain parts, which
clipping and checkpoints would then take for whole. So it is built on plain leaves that share the parameters' memory.
The passes use those leaves, which borrow the parameters' gradients for the length of each backward pass.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from domino.models.layers import cuts_of
from domino.models.parts import local
from domino.private import after_backward, dtensor_like


class Replicas:
    def __init__(self, parameters: Iterable[Tensor], process_group: dist.ProcessGroup) -> None:
        self.leaves = {x: nn.Parameter(local(x).detach(), x.requires_grad) for x in parameters}
        self._process_group, self._borrowed = process_group, False

    def leaves_for(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [self.leaves[x].requires_grad_(x.requires_grad) if x in self.leaves else x for x in tensors]

    def begin_backward(self) -> None:
        if not self._borrowed:
            self._borrowed = True
            for parameter, leaf in self.leaves.items():
                if parameter.grad is not None:
                    leaf.grad, parameter.grad = local(parameter.grad), None
            after_backward(lambda: after_backward(self.give_back))  # after the reducer's callback, which is yet to come

    def give_back(self) -> None:
        if not self._borrowed:
            return
        self._borrowed = False
        for parameter, leaf in self.leaves.items():
            grad, leaf.grad = leaf.grad, None
            if parameter.grad is not None:  # the loss read it before the model was called, and the reducer missed that
                late = local(parameter.grad) / self._process_group.size()
                dist.all_reduce(late, group=self._process_group)
                grad = late if grad is None else grad.add_(late)
            if grad is not None:
                parameter.grad = dtensor_like(parameter, grad)

    @contextmanager
    def in_place_of_parameters(self, model: nn.Module) -> Iterator[None]:
        tables = [module._parameters for module in model.modules()]
        places = [(table, key, x) for table in tables for key, x in table.items() if x in self.leaves]
        try:
            for table, key, parameter in places:
                table[key] = self.leaves[parameter]
            yield
        finally:
            for table, key, parameter in places:
                table[key] = parameter


def accept_parallel_models() -> None:
    """Wraps `DistributedDataParallel.__init__`, which has no hook. It stays as it was for any other model."""
    original = DistributedDataParallel.__init__

    @wraps(original)
    def init(self: DistributedDataParallel, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        layouts = {cut.layout for cut in cuts_of(module) if cut.layout.mesh}
        if not layouts:
            return original(self, module, *args, **kwargs)
        given = signature(original).bind(self, module, *args, **kwargs).arguments
        mesh = given.pop("device_mesh", None)
        process_group: Any = given.get("process_group") or (mesh.get_group() if mesh else dist.group.WORLD)
        ranks = set(dist.get_process_group_ranks(process_group))
        if any(len(ranks.intersection(layout.group.ranks)) > 1 for layout in layouts):
            raise ValueError(
                "DistributedDataParallel would average different parts of the model. Give it only the ranks that hold "
                'the same part, as in device_mesh=mesh["dp"]. For a Trainer, use domino.parallel_trainer(Trainer)'
            )
        replicas = Replicas((x for x in module.parameters() if isinstance(x, DTensor)), process_group)
        with replicas.in_place_of_parameters(module):
            original(**given | {"process_group": process_group})
        for layout in layouts:
            layout.replicas = replicas

    DistributedDataParallel.__init__ = init  # type: ignore[assignment, method-assign]
