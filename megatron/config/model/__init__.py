"""What the model is. No layout, split or kernel changes any of it.

Each topic has a file, with a class that adds its flags, their meanings and their checks to the class before it.
"""

from dataclasses import dataclass

from megatron.config.model.base import WIDEST
from megatron.config.model.hybrid import HybridFlags
from megatron.config.model.mlp import ACTIVATIONS, GATED
from megatron.config.model.patterns import MOST_LAYERS, parse_layer_pattern

__all__ = ["ACTIVATIONS", "GATED", "MOST_LAYERS", "WIDEST", "ModelConfig", "parse_layer_pattern"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig(HybridFlags):
    """Model"""
