"""Notices a run that goes through its iterations and learns nothing. It adds no read of the device."""

from megatron.config import Config
from megatron.engine.step import StepResult
from megatron.errors import UserError

MOST_AT_FLOOR = 20  # overflows in a row that a lower scale cannot cure; a single one may be an odd batch
WARN_AFTER, WARN_EVERY = 50, 1000  # the default scale can halve 32 times


class Skips:
    """Watches for a job whose updates are skipped or empty.

    Every rank has the same results, so all raise together. Methods return warnings.
    """

    def __init__(self, config: Config, loss_scale: float) -> None:
        self.flags, self.loss_scale = config.optimizer, loss_scale
        self.dynamic = config.compute.fp16 and config.optimizer.loss_scale is None
        self.may_stop = not config.health.no_check_for_nan_in_loss_and_grad
        self.in_a_row = self.at_floor = self.updates = 0
        self.last: StepResult | None = None
        self.told_of_zero = False

    def after(self, result: StepResult, iteration: int) -> list[str]:
        self.last = result
        self.updates += not result.skipped
        self.in_a_row = self.in_a_row + 1 if result.skipped else 0
        floored = self.dynamic and not result.finite and self.loss_scale <= self.flags.min_loss_scale
        self.loss_scale = result.loss_scale  # of the next step
        self.at_floor = self.at_floor + 1 if floored else 0
        if self.at_floor >= MOST_AT_FLOOR and self.may_stop:
            raise UserError(self._report(iteration))
        if self.in_a_row % WARN_EVERY == WARN_AFTER:
            return [f"warning: {self._report(iteration)}"]
        if result.grad_norm == 0 and not self.told_of_zero:
            self.told_of_zero = True
            return [
                f"warning: every gradient of iteration {iteration} is zero. Either all its tokens are masked (see "
                f"`tools/dump_samples.py --iteration {iteration}`), or fp16's loss scale is too low."
            ]
        return []

    def at_end(self, iteration: int, never_updated: bool) -> list[str]:
        """Reports the skips of a job too short to reach the limits.

        `never_updated` says that the run is over, without one update in all.
        """
        if self.updates or not self.in_a_row:
            return []
        if never_updated and self.at_floor and self.may_stop:
            raise UserError(self._report(iteration))
        return [f"warning: {self._report(iteration)}"]

    def _report(self, iteration: int) -> str:
        assert self.last is not None
        if self.at_floor:
            cause = (
                f"gradients overflow even at --min-loss-scale {self.flags.min_loss_scale:g}. Lower that or --lr, "
                "or use --bf16 in place of --fp16"
            )
        elif self.last.finite:
            cause = f"the gradient's norm, {self.last.grad_norm:g}, is above --skip-grad-norm. Raise that"
        elif self.dynamic:
            cause = f"the loss scale is still too high, at {self.loss_scale:g}. Lower --initial-loss-scale"
        else:
            cause = "values are not finite. Drop --no-check-for-nan-in-loss-and-grad to see where"
        return f"The last {self.in_a_row} updates, up to iteration {iteration}, were all skipped: {cause}."
