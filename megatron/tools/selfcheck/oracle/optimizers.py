"""The oracle's optimizers, which share no code with the trainer's."""

import math
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from megatron.config.optimizer import OptimizerConfig
from megatron.tools.selfcheck.oracle.recurrent import MIXERS

# Each step's three coefficients, and the step from which the list repeats.
_SCHEDULES = {
    "simple": ("3.4445 -4.7750 2.0315", 0),
    "quintic": (
        "4.0848 -6.8946 2.9270, 3.9505 -6.3029 2.6377, 3.7418 -5.5913 2.3037, 2.8769 -3.1427 1.2046, "
        "2.8366 -3.0525 1.2012",
        0,
    ),
    "polar_express": (
        "8.2051 -22.9019 16.4607, 4.0664 -2.8612 0.5184, 3.9096 -2.8234 0.5250, 3.2856 -2.4153 0.4853, "
        "2.2779 -1.6198 0.3985, 1.8726 -1.2307 0.3585, 1.8564 -1.2132 0.3568, 1.875 -1.25 0.375",
        7,
    ),
    "cans": (
        "8.4703 -25.1081 18.6293, 4.1828 -3.1087 0.5806, 3.9619 -2.9541 0.5630, 3.2866 -2.4647 0.5074, "
        "2.2737 -1.6447 0.4162",
        4,
    ),
    "aol": ("4.0098 -7.0585 2.4635, 3.4585 -5.5479 2.5959, 2.7573 -3.2939 1.4254, 2.7215 -3.0494 1.3169", 0),
    "deepseekv4": ("3.4445 -4.7750 2.0315, " * 8 + "2 -1.5 0.5", 8),
}


def oracle_optimizer(options: OptimizerConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """A group is one logical tensor with its `name`. The caller sets each group's `lr` and `weight_decay`."""
    if options.optimizer == "adam":
        betas = (options.adam_beta1, options.adam_beta2)
        return torch.optim.AdamW(groups, betas=betas, eps=options.adam_eps, foreach=False)
    if options.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=options.sgd_momentum, foreach=False)
    if options.optimizer in ("muon", "dist_muon"):
        return _Muon(options, groups)
    raise NotImplementedError(f"the oracle has no {options.optimizer}")


class _Muon(torch.optim.AdamW):
    """Takes the matrices, and leaves the rest to AdamW. It applies the polynomials to the singular values."""

    def __init__(self, options: OptimizerConfig, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, betas=(options.adam_beta1, options.adam_beta2), eps=options.adam_eps, foreach=False)
        self.options, self.momenta = options, dict[str, Tensor]()
        self.matrices: dict[str, list[dict[str, Any]]] = defaultdict(list)
        names = {group["name"] for group in groups}
        for group in self.param_groups:
            name = group["name"]
            if group["params"][0].dim() == 2 and name not in ("embedding.weight", "output.weight"):
                joined = [re.sub(r"\.gate\.weight$", ".up.weight", name)]
                if options.muon_no_split_qkv:  # latent attention has no `k`, and its matrices stay whole
                    joined.insert(0, re.sub(r"\.attention\.(q|v|gate)\.weight$", ".attention.k.weight", name))
                sublayer, stem, _ = ("", *name.rsplit(".", 2))[-3:]
                if stem != "out" and any(sublayer.endswith(f".{mixer.name}") for mixer in MIXERS.values()):
                    self.matrices[sublayer].append(group)  # a recurrent sublayer's input projection is one matrix
                    continue
                self.matrices[next((other for other in joined if other in names - {name}), name)].append(group)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        options, beta = self.options, self.options.muon_momentum
        for key, groups in self.matrices.items():
            weights = [group["params"][0] for group in groups]
            gradient = torch.cat([weight.grad for weight in weights])
            self.momenta[key] = momentum = beta * self.momenta.get(key, 0) + (1 - beta) * gradient
            update = self._orthogonalised(
                beta * momentum + (1 - beta) * gradient if options.muon_nesterov else momentum
            )
            for group, weight, rows in zip(groups, weights, update.split([len(weight) for weight in weights])):
                weight.copy_((1 - group["lr"] * group["weight_decay"]) * weight - group["lr"] * rows)
                weight.grad = None  # so that AdamW passes it by
        super().step()

    def _orthogonalised(self, matrix: Tensor) -> Tensor:
        options, (rows, columns) = self.options, matrix.shape
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        values = values / max(values.square().sum().sqrt().item(), 1e-7)
        text, again = _SCHEDULES[options.muon_coefficient_type]
        steps = [[float(word) for word in step.split()] for step in text.split(",")]
        while len(steps) < options.muon_num_ns_steps:
            steps += steps[again:]
        for a, b, c in steps[: options.muon_num_ns_steps]:
            values = a * values + b * values**3 + c * values**5
        if options.muon_scale_mode == "spectral":
            scale = math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(rows / columns if options.muon_scale_mode == "unit_rms_norm" or rows > columns else 1)
        return options.muon_extra_scale_factor * scale * (left * values) @ right
