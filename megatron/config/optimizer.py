"""How gradients become updates."""

from dataclasses import dataclass
from typing import Literal

from megatron.config.flag import flag


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """Optimizer"""

    optimizer: Literal["adam", "sgd"] = flag("adam", "AdamW, or SGD with momentum.")
    adam_beta1: float = flag(0.9, "Decay of Adam's first moment.")
    adam_beta2: float = flag(0.999, "Decay of Adam's second moment.")
    adam_eps: float = flag(1e-8, "Adam's epsilon.")
    sgd_momentum: float = flag(0.9, "SGD's momentum.")
    clip_grad: float = flag(1.0, "Clip the gradient's norm to this; 0 turns clipping off.")
    skip_grad_norm: float | None = flag(None, "Skip the update when the gradient's norm is above this.")
    calculate_per_token_loss: bool = flag(False, "Average the loss over the global batch's tokens at once.")
    loss_scale: float | None = flag(None, "Fixed loss scale for fp16. Default: dynamic.")
    initial_loss_scale: float = flag(2**32, "First dynamic loss scale.")
    min_loss_scale: float = flag(1.0, "Lowest dynamic loss scale.")
    loss_scale_window: float = flag(1000, "Good steps before the scale doubles.")
    hysteresis: int = flag(2, "Overflows before the scale halves.")
