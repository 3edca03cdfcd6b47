"""The routers' balancing losses, pooled over a micro-batch's slices and the ranks that share its tokens.

The auxiliary loss is the product of how many tokens each expert got, which has no gradient and is known only when
every slice has been routed, and the mean router probability, which is linear in the tokens. So forward only counts,
and each slice's share of the gradient is put in during backward, when the counts are whole. No slice waits for another.

Padding counts in no term, and the loss by sequence takes each packed example alone, weighted by its tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron.batch import Batch
from megatron.fused.expert_reference import Rule
from megatron.model.builder import ModelBuilder

LOADS = 3  # where the experts' loads start in the totals, after both losses and the number of tokens


class Routers:
    """The routers' auxiliary losses. Their totals are summed over layers and tokens."""

    def __init__(self, builder: ModelBuilder, routers: list[Any]) -> None:
        self._builder, self._moe, self._routers = builder, builder.config.moe, routers
        self._layers = [index for index, layer in enumerate(builder.spec.layers) if layer.routes]
        self.size = LOADS + len(builder.spec.layers) * (self._moe.num_experts or 0)

    def open(self, layers: range, batch: Batch, scale: Tensor) -> "Balance | None":
        own = [layer for layer in layers if layer in self._layers]
        return Balance(self._builder, own, batch, scale) if own else None

    def after_update(self, totals: Tensor, skip: Tensor) -> None:
        for router in self._routers:
            if router.expert_bias is not None and not self._builder.config.lora.lora_rank:  # LoRA's base never changes
                load = totals[LOADS:].view(-1, router.experts)[router.layer]
                router.expert_bias += torch.where(
                    skip, 0, (load.mean() - load).sign() * self._moe.moe_router_bias_update_rate
                )

    def report(self, totals: list[float], micro_batches: int) -> tuple[dict[str, float], dict[str, Any]]:
        moe, experts, losses, loads = self._moe, self._moe.num_experts or 0, {}, {}
        balance, z, tokens = totals[:LOADS]
        if moe.balancing_loss:
            by_sequence = moe.balancing_loss == "seq_aux_loss"
            losses["seq_load_balancing_loss" if by_sequence else "load_balancing_loss"] = balance
        if moe.moe_z_loss_coeff:
            losses["z_loss"] = z
        for layer in self._layers:
            counts = totals[LOADS + layer * experts :][:experts]
            loads[layer] = [count / total for total in [sum(counts) or 1] for count in counts]
        return {name: total / (tokens or 1) for name, total in losses.items()}, {"expert_load": loads}


class Balance:
    """One micro-batch in one stage. A *pool* is the tokens that are balanced together: all, or one example's."""

    def __init__(self, builder: ModelBuilder, layers: list[int], batch: Batch, scale: Tensor) -> None:
        """`scale` is the gradient that the micro-batch's mean loss is seeded with."""
        self._moe = moe = builder.config.moe
        assert moe.num_experts is not None
        self._builder, self._layers, self._experts = builder, layers, moe.num_experts
        examples, (rows, length) = batch.examples(), batch.tokens.shape
        self._real = (examples >= 0).flatten().to(builder.wide_dtype)  # 0 for padding
        self._tokens = self._real.sum()
        repeats = 1 if builder.mesh.layout.folded else builder.mesh.tp.size  # the ranks that compute the same terms
        among = rows * length if builder.config.optimizer.calculate_per_token_loss else self._tokens.clamp(min=1)
        self._scale = (scale / repeats / among).to(builder.wide_dtype)  # of one token's terms

        if moe.balancing_loss == "seq_aux_loss":
            in_a_row = 1 if batch.first_keys is None else length  # an example may start anywhere
            firsts = torch.arange(rows, device=examples.device).unsqueeze(1) * in_a_row
            pools, self._pools = rows * in_a_row, (firsts + examples.clamp(min=0)).flatten()
        else:
            pools, self._pools = 1, torch.zeros_like(examples).flatten()
        # The last load of each layer is that of dropped choices.
        self._sizes = [len(layers) * size for size in (pools * self._experts, pools * self._experts, self._experts + 1)]
        self._sums = self._real.new_zeros(sum(self._sizes) + 1)
        self._slopes: Tensor | None = None  # of a pool's loss times its tokens, by a token's probability of each expert

    def watch(self, layer: int, logits: Tensor, choices: Tensor, weights: Tensor, places: Tensor) -> Tensor:
        """Counts one slice's routing, and returns `weights` with the losses' gradients attached."""
        moe, row, first_run = self._moe, self._layers.index(layer), self._slopes is None
        real = self._real.index_select(0, places).unsqueeze(1)
        if moe.balancing_loss:
            pools = self._pools.index_select(0, places)
            if moe.moe_router_score_function == "softmax":
                probabilities = logits.softmax(1)
            else:
                probabilities = (scores := logits.sigmoid()) / (scores.sum(1, keepdim=True) + 1e-20)
            if first_run:
                counts, sums, _, _ = self._parts_of(self._sums)
                chosen = pools.unsqueeze(1) * self._experts + self._by_scores(logits.detach(), choices)
                counts[row].view(-1).scatter_add_(0, chosen.flatten(), real.expand_as(chosen).flatten())
                sums[row].index_add_(0, pools, probabilities.detach().to(real.dtype) * real)
            weights = Attach.apply(weights, probabilities, lambda: self._gradient(row, pools, real))
        if moe.moe_z_loss_coeff:
            z = (logits.logsumexp(1, keepdim=True).square() * real).sum()
            if first_run:
                self._sums[-1].add_(z.detach())
            seed = (moe.moe_z_loss_coeff * self._scale).to(z.dtype)
            weights = Attach.apply(weights, z, lambda: seed)
        return weights

    def count_load(self, layer: int, choices: Tensor, places: Tensor) -> None:
        """Counts where one slice's tokens go, after any have been dropped. That is what moves an expert's bias."""
        if self._slopes is None:
            real = self._real.index_select(0, places).unsqueeze(1).expand_as(choices)
            self._parts_of(self._sums)[2][self._layers.index(layer)].scatter_add_(0, choices.flatten(), real.flatten())

    def close(self, totals: Tensor | None) -> None:
        """Ends forward. Of the ranks that share the micro-batch, one adds to the totals."""
        mesh = self._builder.mesh
        counts, probabilities, loads, z = self._parts_of(mesh.sum_over_tokens(self._sums))
        self._slopes = counts * (self._experts / counts.sum(2, keepdim=True).clamp(min=1))
        if totals is not None and mesh.cp.rank == 0:
            balance = (self._slopes * probabilities).sum()
            totals[:LOADS].add_(torch.stack([balance, z, self._tokens * len(self._layers)]))
            for layer, load in zip(self._layers, loads):
                totals[LOADS:].view(-1, self._experts)[layer].add_(load[:-1])
        del self._sums

    def _parts_of(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the counts and the probabilities by layer, pool and expert, the loads by layer, and the z-loss."""
        counts, probabilities, loads = sums[:-1].split_with_sizes(self._sizes)
        shape = len(self._layers), -1, self._experts
        return counts.view(shape), probabilities.view(shape), loads.view(len(self._layers), -1), sums[-1]

    def _by_scores(self, logits: Tensor, choices: Tensor) -> Tensor:
        """Returns each token's best experts by its plain scores. The loss counts those, and no bias or group."""
        if not (self._moe.moe_router_enable_expert_bias or self._moe.expert_groups):
            return choices
        return self._builder.kernels.experts.route(logits, None, Rule.of(self._moe)._replace(groups=None))[0]

    def _gradient(self, row: int, pools: Tensor, real: Tensor) -> Tensor:
        assert self._slopes is not None
        return self._slopes[row].index_select(0, pools) * (real * (self._moe.moe_aux_loss_coeff * self._scale))


class Attach(torch.autograd.Function):
    """Passes `carrier` on. When its gradient comes back, `term` gets `gradient()`."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, term: Tensor, gradient: Callable[[], Tensor | None]) -> Tensor:
        ctx.gradient = gradient
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.gradient(), None
