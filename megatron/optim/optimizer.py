"""AdamW and SGD on this rank's master weights, with PyTorch's fused kernels.

`torch.optim` is not used, because its state is made lazily and by parameter. Here each moment is one flat buffer in
the layout of its bucket's shard, so the same shard records describe weights and optimizer state.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron.config.optimizer import OptimizerConfig
from megatron.parallel.buckets import Bucket
from megatron.parallel.shards import Shard
from megatron.parallel.store import Store

_DECOUPLED = ("embedding.weight", "output.weight")


@dataclass(frozen=True)
class Rates:
    lr: float
    decoupled_lr: float | None = None  # of the token embedding and the output layer; None: the same as `lr`
    weight_decay: float = 0.0


@dataclass
class _Tensors:
    """What one kernel call updates."""

    weights: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    moments: list[tuple[Tensor, ...]] = field(default_factory=list)


class Optimizer:
    def __init__(self, config: OptimizerConfig, store: Store, adamw: Callable[..., None]) -> None:
        """`adamw` has the signature of `torch._fused_adamw_`."""
        self._config, self._store, self._adamw = config, store, adamw
        self.steps = 0  # successful updates
        names = ("exp_avg", "exp_avg_sq") if config.optimizer == "adam" else ("momentum",)
        self._moments = {name: {bucket: torch.zeros_like(bucket.master) for bucket in store.buckets} for name in names}
        self._calls: dict[tuple[bool, bool, Bucket | None], _Tensors] = {}
        for bucket, slot in store.slots():
            # bf16 gradients are widened for the kernel, one bucket at a time.
            alone = bucket if bucket.grad_shard.dtype != bucket.master.dtype else None
            key = slot.piece.name in _DECOUPLED, len(slot.piece.shape) > 1, alone
            tensors = self._calls.setdefault(key, _Tensors())
            tensors.weights.append(slot.owned(bucket.master))
            tensors.grads.append(slot.owned(bucket.grad_shard))
            tensors.moments.append(tuple(slot.owned(moments[bucket]) for moments in self._moments.values()))

    def state(self) -> dict[str, list[Shard]]:
        return {name: self._store.shards(moments.__getitem__) for name, moments in self._moments.items()}

    def update(self, rates: Rates, skip: Tensor) -> None:
        """Where `skip`, an fp32 scalar on the device, is 1, nothing changes. The caller then counts `steps`."""
        config, step = self._config, torch.full_like(skip, self.steps + 1)
        for (decoupled, decays, _), tensors in self._calls.items():
            lr = rates.decoupled_lr if decoupled and rates.decoupled_lr is not None else rates.lr
            decay = rates.weight_decay if decays else 0.0
            grads = [grad.to(weight.dtype) for grad, weight in zip(tensors.grads, tensors.weights)]
            moments = [list(kind) for kind in zip(*tensors.moments)]
            if config.optimizer == "adam":
                self._adamw(
                    tensors.weights,
                    grads,
                    moments[0],
                    moments[1],
                    [],
                    [step] * len(grads),
                    lr=lr,
                    beta1=config.adam_beta1,
                    beta2=config.adam_beta2,
                    weight_decay=decay,
                    eps=config.adam_eps,
                    amsgrad=False,
                    maximize=False,
                    found_inf=skip,
                )
            else:
                torch._fused_sgd_(
                    tensors.weights,
                    grads,
                    moments[0] if config.sgd_momentum else [],
                    weight_decay=decay,
                    momentum=config.sgd_momentum,
                    lr=lr,
                    dampening=0.0,
                    nesterov=False,
                    maximize=False,
                    is_first_step=False,
                    found_inf=skip,
                )
        self._store.master_changed()
