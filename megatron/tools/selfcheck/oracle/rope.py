"""The oracle's RoPE, in each of the ways to stretch it."""

import math

import torch
from torch import Tensor

from megatron.batch import Batch
from megatron.config.model import ModelConfig
from megatron.tools.selfcheck.oracle.examples import examples_of


def yarn_magnitude(model: ModelConfig, weight: float) -> float:
    stretch = model.rotary_scaling_factor
    return 1 + weight * math.log(stretch) / 10 if stretch > 1 else 1


def _stretch(model: ModelConfig, frequency: Tensor, base: float, batch: Batch) -> tuple[Tensor, float]:
    """The frequencies after any scaling, and the factor on cosines and sines."""
    width = 2 * len(frequency)
    kind = (model.rope_type or "yarn") if model.multi_latent_attention else model.position_embedding_type
    stretch, context = model.rotary_scaling_factor, model.yarn_original_max_position_embeddings
    if model.use_rope_scaling:
        kept = ((8192 * frequency / (2 * math.pi) - 1) / 3).clamp(0, 1)
        frequency = (1 - kept) * frequency / model.rope_scaling_factor + kept * frequency
    frequency = frequency / (model.rotary_seq_len_interpolation_factor or 1)
    if kind == "longrope":
        divisors = frequency.new_tensor(model.longrope_short_factor).repeat(*batch.tokens.shape, 1, 1)
        for row, at in examples_of(batch):
            length = int(batch.position_ids[row, at].max()) + 1 if batch.own_positions else at[-1] - at[0] + 1
            if length > context:
                divisors[row, at] = frequency.new_tensor(model.longrope_long_factor)
        own = math.sqrt(1 + math.log(stretch) / math.log(context)) if stretch > 1 else 1
        return frequency / divisors, model.rope_attention_factor or own
    if kind != "yarn":
        return frequency, 1
    low, high = (
        width * math.log(context / (2 * math.pi * turns)) / (2 * math.log(base))
        for turns in (model.yarn_beta_fast, model.yarn_beta_slow)
    )
    if not model.no_yarn_correction_range_round_to_int:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    if low == high:
        high += 0.001
    slow = frequency.new_tensor([min(max((i - low) / (high - low), 0), 1) for i in range(width // 2)])
    own = yarn_magnitude(model, model.mscale) / yarn_magnitude(model, model.mscale_all_dim)
    return slow * frequency / stretch + (1 - slow) * frequency, model.rope_attention_factor or own


def rotate(model: ModelConfig, x: Tensor, windowed: bool, batch: Batch) -> Tensor:
    rotated = int(x.shape[-1] * model.rotary_percent)
    pair = torch.arange(rotated // 2, device=x.device)
    base = model.window_rotary_base if windowed and model.window_rotary_base else model.rotary_base
    frequency, factor = base ** (-2 * pair.double() / rotated), 1.0
    if not (windowed and model.no_window_rope_scaling):
        frequency, factor = _stretch(model, frequency, base, batch)
    positions = batch.position_ids if batch.own_positions else torch.arange(x.shape[1], device=x.device)
    angle = positions[..., None, None] * frequency
    cos, sin = (factor * angle.cos()).to(x.dtype), (factor * angle.sin()).to(x.dtype)
    neighbours = model.rotary_interleaved or model.multi_latent_attention
    first, second = (2 * pair, 2 * pair + 1) if neighbours else (pair, pair + rotated // 2)
    a, b = x[..., first], x[..., second]
    return x.index_copy(-1, first, a * cos - b * sin).index_copy(-1, second, b * cos + a * sin)
