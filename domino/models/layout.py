"""A parallel model's cuts and mesh, and how its parameters become DTensors on that mesh.

Every parameter becomes one, cut or replicated, since PyTorch's clipping and fused optimizers take no mix of kinds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from domino.group import Group
from domino.models import lora
from domino.models.agreement import digest, exchange
from domino.models.layers import Cut, cuts_of
from domino.models.parts import cut_like, template

if TYPE_CHECKING:
    from domino.models.binding import Binding
    from domino.models.ddp import Replicas

Place = tuple[nn.Module, str]  # where a parameter is


class _Replaced(nn.Parameter):
    """A parameter that has left its model. An optimizer that still held it would train nothing, and say nothing."""

    former_name: str

    @property
    def grad(self) -> Any:  # type: ignore[override]
        raise ValueError(
            f"{self.former_name} has been replaced by a DTensor. Make the optimizer, and any list of parameters, "
            "after parallelize"
        )


class Layout:
    def __init__(self, model: nn.Module, cuts: list[Cut], group: Group, mesh: DeviceMesh | None) -> None:
        """A rank alone has no `mesh`, and keeps plain parameters."""
        self.model, self.cuts, self.group, self.mesh = model, cuts, group, mesh
        self.exact = group.exact
        self.cut_at: dict[Place, Cut] = {place: cut for cut in cuts for place in cut.places}
        self.was_meta = any(parameter.is_meta for parameter in model.parameters())
        self.binding: Binding | None = None  # that of the pass that is running
        self.replicas: Replicas | None = None  # set by DistributedDataParallel

    @property
    def device(self) -> torch.device:
        return self.cuts[0].module.weight.device

    def install(self) -> None:
        """Cuts the model, or refuses it before anything has changed."""
        by_module = {cut.module: cut for cut in self.cuts}
        inner = {module: lora.base_layer(module) for module in self.model.modules()}
        adapters = {module: by_module[base] for module, base in inner.items() if base in by_module.keys() - {module}}
        if held := [name for name, x in self.model.named_parameters() if isinstance(x, DTensor)]:
            raise ValueError(f"{held[0]} is a DTensor already: call parallelize first, and fully_shard afterwards")
        self._distribute(self.model, adapters, [*self.model.named_parameters(), *self.model.named_buffers()])
        for cut in self.cuts:
            cut.install(self)
            lora.expect_adapters(cut)

    def adopt(self, module: nn.Module) -> None:
        """Cuts the adapters that PEFT has added in `module` since `parallelize`. Every rank must call it."""
        adapters = {each: cut for each in module.modules() if (cut := lora.cut_under(each))}
        new = [(name, x) for name, x in module.named_parameters() if self.mesh and not isinstance(x, DTensor)]
        if new:
            of_peft = {x for each in module.modules() if lora.is_peft(each) for x in each.parameters()}
            if strangers := [name for name, x in new if x not in of_peft]:
                raise ValueError(f"{strangers[0]} was added or replaced after parallelize: change the model first")
            if self.replicas or any(isinstance(x, DTensor) and x.device_mesh.ndim > 1 for x in self.model.parameters()):
                raise ValueError(
                    "an adapter was added after fully_shard or DistributedDataParallel, which would not average its "
                    "gradients: call get_peft_model first, and pass no peft_config to a trainer"
                )
        self._distribute(module, adapters, [*new])

    @torch.no_grad()
    def _distribute(self, module: nn.Module, adapters: dict[nn.Module, Cut], named: list[tuple[str, Tensor]]) -> None:
        """Gives every rank its part of the first rank's values of the `named` tensors."""
        for adapter, cut in adapters.items():
            self.cut_at |= {(factor, "weight"): cut for factor in lora.cut_factors(adapter, cut)}
        if named and self.mesh:
            dims = self._dims(module)
            form = [(name, x.shape, x.dtype, x.requires_grad, x.is_meta, dims.get(x)) for name, x in named]
            if len({row[0] for row in exchange([digest(form)], self.exact)}) > 1:
                raise ValueError(
                    "the ranks' models differ in their parameters' names, shapes, types, cuts or requires_grad, or in "
                    "which are on the meta device"
                )
            new = {tensor: self._first_ranks(name, tensor, dims.get(tensor)) for name, tensor in named}
            for each in module.modules():
                for key, tensor in (*each._parameters.items(), *each._buffers.items()):
                    if tensor is not None and tensor in new:
                        setattr(each, key, new[tensor])
        for adapter, cut in adapters.items():
            lora.follow(adapter, cut)

    def _first_ranks(self, name: str, tensor: Tensor, dim: int | None) -> Tensor:
        """Returns a DTensor to replace a parameter, or a plain tensor to replace a buffer, on the mesh's GPU if any."""
        assert self.mesh is not None
        whole = tensor.detach().contiguous()
        if whole.is_cpu:
            whole = whole.to(self.mesh.device_type)
        if self.group.size > 1 and not tensor.is_meta:
            dist.broadcast(whole, self.group.ranks[0], self.group.process_group)
        if not isinstance(tensor, nn.Parameter):
            return whole
        parameter = nn.Parameter(cut_like(template(whole, self.mesh, dim), whole, whole.device), tensor.requires_grad)
        vars(parameter).update(vars(tensor))
        if dim is not None:
            tensor.data = tensor.new_empty(0)  # frees the whole now, and not when all parts have been made
        vars(tensor)["former_name"] = name
        tensor.grad, tensor.__class__ = None, _Replaced
        return parameter

    def _dims(self, root: nn.Module) -> dict[Tensor, int | None]:
        """Returns the dim that cuts each parameter. It refuses a parameter whose modules cut it differently."""
        cuts: dict[Tensor, tuple[str, int | None, list[int] | None]] = {}
        for prefix, module in root.named_modules():
            for key, parameter in module.named_parameters(recurse=False):
                name, cut = f"{prefix}.{key}".lstrip("."), self.cut_at.get((module, key))
                own = (name, None, None) if cut is None else (name, cut.dims[key], cut.sizes)
                first = cuts.setdefault(parameter, own)
                if first[1:] != own[1:]:
                    raise ValueError(f"{first[0]} is tied to {name}, which is cut differently: leave that layer whole")
        return {parameter: dim for parameter, (_, dim, _) in cuts.items()}


def layout_of(model: nn.Module) -> Layout:
    if not isinstance(model, nn.Module):
        raise ValueError(f"pass the parallel model itself, not a {type(model).__name__} of its parameters")
    cuts = cuts_of(model)
    if len({cut.group.ranks for cut in cuts}) != 1:
        raise ValueError(f"this {type(model).__name__} is not a model that parallelize has cut over one group")
    return cuts[0].layout


def adopt_new_adapters() -> None:
    """Cuts each adapter as PEFT puts it into a parallel model, so that FSDP, optimizers and checkpoints find it cut."""

    def on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is None:
            return
        if cut := lora.cut_under(module):
            cut.layout.adopt(module)
        elif name == "base_layer" and isinstance(forward := vars(module).get("forward"), Cut):
            lora.watch_additions(parent, forward)

    nn.modules.module.register_module_module_registration_hook(on_registration)
