"""The loss scale that keeps fp16 gradients in range. It lives on the host, and moves after each step's one read."""

from dataclasses import asdict, dataclass
from typing import Any

from megatron.config.optimizer import OptimizerConfig


@dataclass
class _State:
    scale: float
    good_steps: int
    tolerance: int  # overflows left before the scale halves


class LossScale:
    def __init__(self, config: OptimizerConfig, fp16: bool) -> None:
        self._config = config
        self.dynamic = fp16 and config.loss_scale is None
        scale = config.initial_loss_scale if self.dynamic else (config.loss_scale if fp16 else None)
        self._state = _State(float(scale or 1), 0, config.hysteresis)

    @property
    def value(self) -> float:
        return self._state.scale

    def update(self, overflowed: bool) -> None:
        if not self.dynamic:
            return
        state, config = self._state, self._config
        if overflowed:
            state.good_steps, state.tolerance = 0, state.tolerance - 1
            if state.tolerance <= 0:
                state.scale = max(state.scale / 2, config.min_loss_scale)
        else:
            state.good_steps += 1
            if state.good_steps >= config.loss_scale_window:
                self._state = _State(state.scale * 2, 0, config.hysteresis)

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps of a dynamic scale. A fixed one comes from the flags."""
        return asdict(self._state) if self.dynamic else {}

    def load(self, state: dict[str, Any]) -> None:
        if self.dynamic and state:
            self._state = _State(**state)
