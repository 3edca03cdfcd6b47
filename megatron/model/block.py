"""A transformer layer, written once for every layout and split. Each `yield from` may pass the turn on."""

from torch import Tensor, nn

from domino import Step
from domino.linear import Operand
from megatron.model.attention import Attention
from megatron.model.context import Context
from megatron.model.mlp import MLP
from megatron.model.moe import MoE
from megatron.model.parts import Norm, Parts


class Block(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        self._name = name = f"layers.{layer}"
        self._skip_from_norm = parts.model.apply_residual_connection_post_layernorm
        self.attention_norm = Norm(parts, f"{name}.attention_norm")
        self.attention = Attention(parts, layer)
        self.mlp_norm = Norm(parts, f"{name}.mlp_norm")
        self.mlp: nn.Module
        if parts.config.moe.has_experts(layer):
            self.mlp = MoE(parts, layer)
        else:
            self.mlp = MLP(parts, [f"{name}.mlp"], parts.closing_chunks(layer))

    def forward(self, x: Tensor, context: Context) -> Step[Tensor]:
        x = yield from self._add(x, self.attention_norm, self.attention, "attention", context)
        return (yield from self._add(x, self.mlp_norm, self.mlp, "mlp", context))

    def _add(self, x: Tensor, norm: nn.Module, sublayer: nn.Module, site: str, context: Context) -> Step[Tensor]:
        """x + dropout(sublayer(norm(x)))"""
        normed = yield from context.residual.spread(x, norm)
        if self._skip_from_norm:
            normed = Operand(normed.value())
            x = context.residual.own(normed.tensor).to(x.dtype)
        branch = sublayer(normed, context)
        del normed  # a gathered input must not outlive its product
        return x + context.dropout((yield from branch), f"{self._name}.{site}.hidden")
