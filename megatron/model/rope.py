"""RoPE's tables, built once in float64 for the full sequence length. A slice reads the rows of its own positions."""

import math

import torch
from torch import Tensor

from megatron.config.model import ModelConfig


class Rope:
    def __init__(self, model: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        pairs = int(model.head_width * model.rotary_percent) // 2
        frequencies = float(model.rotary_base) ** -(torch.arange(pairs, dtype=torch.float64, device="cpu") / pairs)
        if model.use_rope_scaling:  # Llama 3.1: slow waves are stretched, fast ones kept, those between blended
            kept = ((8192 * frequencies / (2 * math.pi) - 1) / 3).clamp(0, 1)
            frequencies = frequencies * (kept + (1 - kept) / model.rope_scaling_factor)
        positions = torch.arange(model.seq_length, dtype=torch.float64, device="cpu")
        angles = torch.outer(positions / (model.rotary_seq_len_interpolation_factor or 1), frequencies)

        def table(first: Tensor, second: Tensor) -> Tensor:
            entries = torch.stack([first, second], -1 if model.rotary_interleaved else -2)
            return entries.flatten(1).unsqueeze(1).to(device, dtype)

        self._cos, self._sin = table(angles.cos(), angles.cos()), table(-angles.sin(), angles.sin())

    def at(self, positions: range) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines, [positions, 1, turned width]."""
        return self._cos[positions.start : positions.stop], self._sin[positions.start : positions.stop]
