"""transformers' `Trainer` and its subclasses, such as TRL's `SFTTrainer`, on a parallel model.

To the trainer, each group of ranks that holds one replica of the model is one process. Its checkpoints are the
ordinary ones, with whole tensors, so a run resumes in any layout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from domino.group import Group
from domino.models.agreement import exchange
from domino.models.fsdp import is_unit, reshard
from domino.models.layout import layout_of
from domino.models.parts import cut_like, template
from domino.models.trees import map_tensors
from domino.models.weights import whole_state

T = TypeVar("T")

# Trainer asks the model for the first name, which a transformers model answers from the second.
_SHARDED_AT_LOAD = ("is_distributed_loading_by_transformers", "_is_distributed_loading_by_transformers")
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
_REFUSED = {
    "fsdp": "call fully_shard on the model",
    "deepspeed": "call fully_shard on the model",
    "parallelism_config": "the model's mesh says how it is cut",
    "torch_compile": "it cannot follow slices that take turns",
    "use_liger_kernel": "it replaces the model's forward",
    "auto_find_batch_size": "ranks could end up with different sizes",
    "eval_use_gather_object": "it would gather each result from every rank of a replica",
    "save_on_each_node": "only the first rank writes the weights, so the nodes need a shared folder",
}


class _Unaided:
    """A trainer tests this while it starts, before it deals out batches or wraps the model."""

    def __bool__(self) -> bool:
        raise ValueError(
            "this trainer would take each rank for a replica of the model, and save one rank's part. Make it with "
            "domino.parallel_trainer(Trainer)(model, ...), or with your subclass, such as SFTTrainer, for Trainer"
        )


def refuse_unaided_trainers(model: nn.Module) -> None:
    vars(model).update(dict.fromkeys(_SHARDED_AT_LOAD, _Unaided()))


@contextmanager
def _aided(model: nn.Module) -> Iterator[None]:
    vars(model).update(dict.fromkeys(_SHARDED_AT_LOAD, False))
    try:
        yield
    finally:
        refuse_unaided_trainers(model)


def parallel_trainer(trainer: type[T]) -> type[T]:
    """Returns a subclass of transformers' `Trainer`, or of a subclass of that, which trains a parallel model."""
    from transformers import Trainer

    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        raise ValueError("pass the trainer's class, as in domino.parallel_trainer(SFTTrainer)(model, ...)")
    return _mixed(_ParallelTrainer, cast(Any, trainer))


@cache
def _mixed(ours: type, theirs: type) -> Any:
    return type(theirs.__name__, (ours, theirs), {})


_Base: Any = object  # the class that follows in the method resolution order


class _ParallelTrainer(_Base):
    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError("pass the trainer a model that parallelize has cut, and no name or model_init")
        self._layout = layout_of(model)
        with _aided(self._layout.model):
            super().__init__(model, *args, **kwargs)
        if is_unit(self.model) and self.model is not self._layout.model:  # PEFT's generate passes its hooks by
            register_fsdp_forward_method(self.model, "generate")

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        for name, reason in _REFUSED.items():
            if getattr(args, name, None):
                raise ValueError(f"a parallel model cannot be trained with {name}: {reason}. Leave it out")
        if args.accelerator_config.dispatch_batches or args.train_sampling_strategy == "batch_rebalance":
            raise ValueError("dispatch_batches and batch_rebalance give each rank its own batch: leave them out")
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.accelerator.parallelism_config:
            raise ValueError("accelerate is configured to shard the model, which is cut already: start with torchrun")
        self.accelerator.__class__ = _mixed(_ReplicaAccelerator, cast(Any, type(self.accelerator)))
        self.accelerator.find_replicas(self._layout.group)
        self.accelerator.dataloader_config.dispatch_batches = False
        self.gather_function = self.accelerator.gather_for_metrics

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not any(is_unit(module) for module in model.modules()):
            model.to(device)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self._layout.group.size

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) // self._layout.group.size

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None and self.args.optim not in _OPTIMIZERS:
            raise ValueError(
                f"optim={self.args.optim.value!r} takes no DTensors: use one of {', '.join(_OPTIMIZERS)}, or pass "
                "another that does, such as PyTorch's Muon, in optimizer_cls_and_kwargs"
            )
        reshard(self.model)
        return super().create_optimizer(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if not hasattr(self.model, "save_pretrained"):
            state_dict = whole_state(self.model.state_dict(), self.args.should_save)
        self.is_distributed_loading_by_transformers = True  # so that every rank calls save_pretrained, which gathers
        try:
            super()._save(output_dir, state_dict)
        finally:
            self.is_distributed_loading_by_transformers = False
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        saved = self.optimizer.state_dict()
        saved["state"] = {index: whole_state(each, self.args.should_save) for index, each in saved["state"].items()}
        if self.args.should_save:
            torch.save(saved, Path(output_dir, "optimizer.pt"))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Reads only this rank's parts, where the trainer would put the whole state on every GPU."""
        if checkpoint is None or not Path(checkpoint, "optimizer.pt").is_file():
            return
        saved = torch.load(Path(checkpoint, "optimizer.pt"), map_location="cpu", weights_only=True, mmap=True)
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            if index in saved["state"]:
                saved["state"][index] = {key: _state_like(parameter, x) for key, x in saved["state"][index].items()}
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))


def _state_like(parameter: Tensor, whole: Any) -> Any:
    """Lays out a tensor of the optimizer's state as its parameter, or whole on every rank if it has another shape."""
    if not isinstance(whole, Tensor):
        return whole
    if whole.ndim == 0 or not isinstance(parameter, DTensor):
        return whole.clone()
    like = parameter if whole.shape == parameter.shape else template(whole, parameter.device_mesh, None)
    return cut_like(like, whole, parameter.device)


class _ReplicaAccelerator(_Base):
    """Deals batches to replicas, and gathers results from the first rank of each."""

    def find_replicas(self, group: Group) -> None:
        everyone = Group(dist.group.WORLD if dist.is_initialized() else None)
        replicas = sorted(set(map(tuple, exchange(list(group.ranks), everyone))))
        self._firsts, self._replica, self._ranks = [each[0] for each in replicas], replicas.index(group.ranks), everyone
        self._across = None  # the ranks that hold the same part as this one
        if len(replicas) > 1:
            self._across, _ = dist.new_subgroups_by_enumeration([list(each) for each in zip(*replicas)])

    @property
    def num_processes(self) -> int:
        return len(self._firsts)

    @property
    def process_index(self) -> int:
        return self._replica

    def gather(self, tensor: Any) -> Any:
        def of_first_ranks(x: Tensor) -> Tensor:
            parts = x.unflatten(0, (self._ranks.size, -1)) if x.ndim else x[None, None]
            return torch.cat([parts[rank] for rank in self._firsts])

        return map_tensors(of_first_ranks, super().gather(tensor))

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def over_replicas(x: Tensor) -> Tensor:
            each = self.gather(x[None])
            return each.mean(0) if reduction == "mean" else each.sum(0)

        return map_tensors(over_replicas, tensor)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        model = super().prepare_model(model, device_placement=False, evaluation_mode=True)  # adds only autocast
        if evaluation_mode or self._across is None:
            return model
        if not any(is_unit(module) for module in model.modules()):
            options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
            return DistributedDataParallel(model, process_group=self._across, **options)
        for name, x in model.named_parameters():
            if x.requires_grad and not (isinstance(x, DTensor) and x.device_mesh.size() == self._ranks.size):
                raise ValueError(
                    f"nothing averages the gradient of {name} over all replicas: fully_shard the model too"
                )
        return model
