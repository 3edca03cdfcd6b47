"""`parallelize`: plans the cuts, refuses what it cannot do before it changes anything, and then cuts the model."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from domino.group import Group
from domino.models import optimizers, saved_parts
from domino.models.ddp import accept_parallel_models
from domino.models.hf.plan import planned_cuts
from domino.models.hf.trainer import refuse_unaided_trainers
from domino.models.layers import cuts_of
from domino.models.layout import Layout, adopt_new_adapters
from domino.models.lora import without_peft
from domino.models.parts import mesh_of
from domino.models.plain import Plain, named_cuts
from domino.models.sliced import Sliced
from domino.models.weights import guard_saving
from domino.slices import SplitDim, split

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    process_group: DeviceMesh | dist.ProcessGroup | Group,
    dim: SplitDim = "batch",
    count: int = 2,
    *,
    column: Sequence[str] = (),
    row: Sequence[str] = (),
) -> Model:
    """Cuts `model` over the group, in place, and has its forward run as `count` slices that hide each other's sums.

    A transformers causal language model is cut by its own plan. For any other, `column` and `row` are patterns that
    name its linears. Every rank calls this, starts from the first rank's weights, and then passes the same batches.
    The parameters become DTensors.
    """
    group = _group(process_group)
    split(1, 1, dim, count)  # refuses a bad dim or count
    if cuts_of(model):
        raise ValueError(f"this {type(model).__name__} has been parallelized already")
    inner, transformers = without_peft(model), sys.modules.get("transformers")
    kind: type[Sliced] = Plain
    if column or row or transformers is None or not isinstance(inner, transformers.PreTrainedModel):
        if not (column and row):
            raise ValueError(f"name the linears of this {type(inner).__name__} to cut, with both column= and row=")
        cuts = named_cuts(inner, group, column, row, dim)
    else:
        from domino.models.hf.causal_lm import CausalLM  # imports transformers

        kind, cuts = CausalLM, planned_cuts(inner, group)
    mesh = process_group if isinstance(process_group, DeviceMesh) else None
    if mesh is None and group.process_group is not None:
        mesh = mesh_of(group.process_group, cuts[0].module.weight.device)
    layout = Layout(inner, cuts, group, mesh)
    forward = kind(inner, layout, dim, count)
    layout.install()
    forward.install()
    guard_saving(layout)
    refuse_unaided_trainers(inner)
    optimizers.layouts.add(layout)
    _prepare_pytorch()
    return model


def _group(given: DeviceMesh | dist.ProcessGroup | Group) -> Group:
    if isinstance(given, DeviceMesh):
        if given.ndim != 1:
            raise ValueError(f'this mesh has {given.ndim} axes: pass the one for tensor parallelism, as in mesh["tp"]')
        return Group(given.get_group())
    if not isinstance(given, dist.ProcessGroup | Group):
        raise ValueError(
            f"process_group is {given!r}: call init_process_group, and pass an axis of a DeviceMesh, dist.group.WORLD "
            "or another group that this rank is in"
        )
    return given if isinstance(given, Group) else Group(given)


@cache
def _prepare_pytorch() -> None:
    """Makes the changes that concern the whole process. None alters what other models compute."""
    adopt_new_adapters()
    accept_parallel_models()
    optimizers.share_overflows()
    optimizers.guard_optimizers()
    saved_parts.guard_pickling()
