"""What the model is. No layout, split or kernel changes any of it.

Each topic has a file, with a class that adds its flags, their meanings and their checks to the class before it.
"""

from dataclasses import dataclass

from megatron.config.model.base import WIDEST
from megatron.config.model.latent import LatentFlags
from megatron.config.model.mlp import ACTIVATIONS, GATED
from megatron.config.model.patterns import MOST_LAYERS, parse_layer_pattern

__all__ = ["ACTIVATIONS", "GATED", "MOST_LAYERS", "WIDEST", "ModelConfig", "parse_layer_pattern"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig(LatentFlags):
    """Model"""

    def kinds_of(self, layer: int, has_experts: bool) -> tuple[str, ...]:
        """Returns the kind of each of a layer's sublayers, by the name of its module in megatron/spec/."""
        return self.attention_kind, "experts" if has_experts else "mlp"
