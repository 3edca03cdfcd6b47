"""Chooses each token's experts and their weights, and drops what is past an expert's capacity."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from domino import Step
from domino.recompute import recall, remember
from domino.scheduler import Meeting
from megatron.batch import Batch
from megatron.fused.expert_reference import Rule, count
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context
from megatron.parallel.shards import ShardedModule
from megatron.spec.experts import MoeSpec

Routing = tuple[Tensor, Tensor, Tensor]  # of one slice: each token's place in the micro-batch, choices and weights
TIE = 2**-15  # weights that differ by less than this share count as equal, since a layout changes their last bits


class Router(ShardedModule):
    def __init__(self, builder: ModelBuilder, spec: MoeSpec) -> None:
        super().__init__()
        self._builder, self._moe, self.layer, self.experts = builder, builder.config.moe, spec.layer.depth, spec.count
        self.weight = self.declare(builder.mesh.position.place([spec.router()]), builder.dtype, builder.mesh.device)
        biases = builder.mesh.position.place(spec.biases())
        self.bias = self.declare(biases, builder.dtype, builder.mesh.device) if biases else None
        self.expert_bias = self.keep(
            builder.mesh.position.place(spec.buffers()), builder.wide_dtype, builder.mesh.device
        )
        asked = {None: builder.dtype, "fp32": torch.float32, "fp64": torch.float64}[self._moe.moe_router_dtype]
        self._dtype = torch.promote_types(asked, builder.dtype)
        self._rule = Rule.of(self._moe)
        self._noise: Tensor | None = None
        if self._moe.moe_router_force_load_balancing:
            tokens = builder.config.run.micro_batch_size * builder.model.seq_length
            self._noise = _noise(tokens, spec.count, builder.mesh.dp.rank, builder.mesh.device)

    def forward(self, x: Tensor, places: Tensor, context: Context) -> Step[tuple[Tensor, Tensor, Tensor]]:
        """Each token's experts and weights, [tokens, k], and each expert's count. A dropped choice is `experts`."""
        moe, shared = self._moe, context.shared
        logits = F.linear(
            x.to(self._dtype), self.weight.to(self._dtype), None if self.bias is None else self.bias.to(self._dtype)
        )
        logits = logits.to(torch.promote_types(self._dtype, torch.float32))
        if self._noise is not None:  # the gradient passes straight through, so backward does its usual work
            logits = logits - logits.detach() + self._noise.index_select(0, places % len(self._noise))
        choices, weights, counts = self._builder.kernels.experts.route(logits, self.expert_bias, self._rule)

        if balance := shared.auxiliary.get("routers"):
            weights = balance.watch(self.layer, logits, choices, weights, places)
        # What is dropped depends on the rest of the micro-batch, and a whole file's loss must not.
        dropless = self._builder.config.run.full_validation and not shared.training
        if moe.moe_expert_capacity_factor is not None and not dropless:
            (kept,) = recall() or remember((yield from self._kept((places, choices, weights.detach()), context)))
            choices = choices.masked_fill(~kept, self.experts)
            counts = count(choices, self.experts)
        if balance:
            balance.count_load(self.layer, choices, places)
        return choices, weights.to(self._builder.wide_dtype), counts

    def _kept(self, routing: Routing, context: Context) -> Step[Tensor]:
        """Returns which of the slice's choices are within their experts' capacity, once all slices have been routed."""
        shared = context.shared
        if context.slice.index == 0:
            shared.meetings[self.layer] = Meeting(context.slice.count, partial(self._within_capacity, shared.batch))
        kept = yield from shared.meetings[self.layer].join(routing)
        shared.meetings.pop(self.layer, None)
        return kept

    def _within_capacity(self, batch: Batch, routings: list[Routing]) -> list[Tensor]:
        """Each expert keeps the whole micro-batch's largest weights; of equal ones, the earlier tokens'.

        Padding is dropped, and adds nothing to the capacity.
        """
        moe, real = self._moe, batch.examples().reshape(-1, 1) >= 0
        assert moe.moe_expert_capacity_factor is not None
        table = routings[0][2].new_zeros(len(real), self.experts)
        for places, choices, weights in routings:
            table[places.unsqueeze(1), choices] = weights
        table = self._builder.mesh.sum_over_tokens(table).masked_fill(~real, 0)
        fair_share = (real.sum() * moe.moe_router_topk).double() / self.experts
        capacity = (fair_share * moe.moe_expert_capacity_factor).ceil().clamp(1, len(real)).long()
        last = table.sort(dim=0, descending=True).values.index_select(0, capacity.view(1) - 1)
        above = table > last * (1 + TIE)
        tied = (table > last * (1 - TIE)) & ~above
        kept = above | (tied & (tied.cumsum(0) <= capacity - above.sum(0))) | table.isnan()  # a NaN must show
        return [kept.index_select(0, places).gather(1, choices) for places, choices, _ in routings]


@cache
def _noise(tokens: int, experts: int, seed: int, device: torch.device) -> Tensor:
    """Random logits, drawn once for all layers, so that a rerun and a CUDA graph route alike."""
    return torch.randn(tokens, experts, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)
