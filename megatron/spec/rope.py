"""RoPE, and the ways to stretch it."""

from typing import NamedTuple

from megatron.config.model import ModelConfig


class Yarn(NamedTuple):
    factor: float
    context: int  # before the stretch
    turns: tuple[float, float]  # in that context, of the waves at which the ramp starts and ends
    rounded: bool


class LongRope(NamedTuple):
    context: int
    short: tuple[float, ...]  # divide the frequencies, for sequences that fit `context`
    long: tuple[float, ...]


class RopeSpec(NamedTuple):
    pairs: int  # of each head's leading entries
    base: float
    interleaved: bool
    interpolation: float = 1  # divides the positions
    llama3_factor: float | None = None
    stretch: Yarn | LongRope | None = None
    magnitude: float = 1


def rope_of(model: ModelConfig, windowed: bool) -> RopeSpec:
    base = float((windowed and model.window_rotary_base) or model.rotary_base)
    plain = RopeSpec(model.rotated_width // 2, base, model.rotary_interleaved)
    if windowed and model.no_window_rope_scaling:
        return plain
    context, turns = model.yarn_original_max_position_embeddings, (model.yarn_beta_fast, model.yarn_beta_slow)
    stretches: dict[str | None, Yarn | LongRope] = {
        "yarn": Yarn(model.rotary_scaling_factor, context, turns, not model.no_yarn_correction_range_round_to_int),
        "longrope": LongRope(context, model.longrope_short_factor, model.longrope_long_factor),
    }
    return plain._replace(
        interpolation=model.rotary_seq_len_interpolation_factor or 1,
        llama3_factor=model.rope_scaling_factor if model.use_rope_scaling else None,
        stretch=stretches.get(model.rope_kind),
        magnitude=model.rope_magnitude,
    )
