"""The oracle's training step: the losses of a global batch, their gradients and the update."""

import math
from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.batch import Batch
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.config.optimizer import OptimizerConfig
from megatron.tools.selfcheck.oracle.examples import examples_of
from megatron.tools.selfcheck.oracle.model import Model
from megatron.tools.selfcheck.oracle.optimizers import oracle_optimizer
from megatron.tools.selfcheck.oracle.routing import Routing


class Oracle(Model):
    """The model with its losses and its optimizer."""

    def __init__(
        self, model: ModelConfig, moe: MoEConfig, optimizer: OptimizerConfig, weights: dict[str, Tensor]
    ) -> None:
        super().__init__(model, moe, weights)
        self.options = optimizer
        self.parameters = {n: w.requires_grad_() for n, w in self.weights.items() if not n.endswith("expert_bias")}
        self.further = torch.empty(0, 2, 0)  # of multi-token prediction: [micro-batch, summed loss or tokens, depth]
        groups = [{"params": [value], "name": name} for name, value in self.parameters.items()]
        self.optimizer = oracle_optimizer(optimizer, groups)

    def backward(self, batches: Sequence[Batch]) -> tuple[float, dict[str, Tensor]]:
        """The logged loss and the raw gradients of one global batch, given as its micro-batches."""
        self.routing = Routing()
        trunks = [self._trunk(batch) for batch in batches]
        sums = torch.stack([self._summed_loss(x, batch.labels, batch.loss_mask) for x, batch in zip(trunks, batches)])
        self.further = torch.stack([self._further_losses(x, batch) for x, batch in zip(trunks, batches)])
        means = self.further[:, 0] / self.further[:, 1].clamp(min=1)
        further = self.model.mtp_loss_scaling_factor * means.sum(1) / (self.model.mtp_num_layers or 1)
        counts = torch.stack([batch.loss_mask.sum() for batch in batches]).to(sums.dtype)
        loss = sums.sum() / counts.sum().clamp(min=1)

        routers = torch.zeros_like(loss)
        for name, terms in self.routing.terms.items():
            coefficient = self.moe.moe_z_loss_coeff if name == "z_loss" else self.moe.moe_aux_loss_coeff
            for mean, tokens in terms:
                per_token = self.options.calculate_per_token_loss
                share = tokens / counts.sum().clamp(min=1) if per_token else 1 / len(batches)
                routers = routers + (coefficient or 0) * share * mean
        if self.options.calculate_per_token_loss:
            objective = loss + routers + (further * counts).sum() / counts.sum().clamp(min=1)
        else:
            objective = (sums / counts.clamp(min=1)).mean() + routers + further.mean()
        gradients = torch.autograd.grad(objective, list(self.parameters.values()), materialize_grads=True)
        return loss.item(), dict(zip(self.parameters, gradients))

    def step(self, batches: Sequence[Batch], lr: float, decoupled_lr: float, weight_decay: float) -> dict[str, float]:
        """One update. Returns what a log line would show."""
        loss, gradients = self.backward(batches)
        norm = math.sqrt(sum(gradient.square().sum().item() for gradient in gradients.values()))
        logged = {
            name: sum(mean.item() * tokens for mean, tokens in terms) / sum(tokens for _, tokens in terms)
            for name, terms in self.routing.terms.items()
        }
        for depth, (total, tokens) in enumerate(self.further.sum(0).T.tolist(), 1):
            logged[f"mtp_{depth} loss"] = total / (tokens or 1)
        if self.options.skip_grad_norm is None or norm <= self.options.skip_grad_norm:
            clip = min(1, self.options.clip_grad / (norm + 1e-6)) if self.options.clip_grad > 0 else 1
            for group in self.optimizer.param_groups:
                name, (value,) = group["name"], group["params"]
                value.grad = gradients[name] * clip
                group["lr"] = decoupled_lr if name in ("embedding.weight", "output.weight") else lr
                group["weight_decay"] = weight_decay if value.dim() > 1 else 0
            self.optimizer.step()
            if self.moe.moe_router_enable_expert_bias:
                for name, loads in self.routing.loads.items():
                    load = torch.stack(loads).sum(0)
                    change = self.moe.moe_router_bias_update_rate * (load.mean() - load).sign()
                    self.weights[f"{name}.router.expert_bias"] += change
        return {"loss": loss, "grad_norm": norm, **logged}

    def _summed_loss(self, x: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        losses = F.cross_entropy(self._output(x).flatten(0, 1), labels.flatten(), reduction="none")
        return (losses * mask.flatten()).sum()

    def _further_losses(self, x: Tensor, batch: Batch) -> Tensor:
        """The summed loss of each depth of multi-token prediction, and the tokens in each sum."""
        model, found = self.model, x.new_zeros(2, self.model.mtp_num_layers or 0)
        for depth in range(found.shape[1]):
            layer = f"layers.{model.num_layers + depth}"
            given = batch.tokens, batch.labels, batch.loss_mask
            tokens, labels, mask = shifted = [torch.zeros_like(each) for each in given]
            for (row, at), (source, target) in product(examples_of(batch), zip(given, shifted)):
                reaching = [position for position in at if position + depth + 1 in at]
                target[row, reaching] = source[row, [position + depth + 1 for position in reaching]]
            ahead = self.weights["embedding.weight"][tokens] * model.embedding_multiplier
            both = [self._norm(f"{layer}.embedding_norm", ahead), self._norm(f"{layer}.hidden_norm", x)]
            x = self._layer(layer, depth, self._linear(f"{layer}.join", torch.cat(both, -1)), batch)
            x = self._norm(f"{layer}.final_norm", x)
            found[0, depth], found[1, depth] = self._summed_loss(x, labels, mask), mask.sum()
        return found
