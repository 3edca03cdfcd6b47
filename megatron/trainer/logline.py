"""Megatron's log lines, to the character: people's dashboards and scripts parse them."""

import math
from collections import defaultdict
from datetime import datetime
from statistics import fmean

from megatron.config.run import LoggingConfig
from megatron.trainer.records import Evaluation, Step

ROUTER_TERMS = ("load_balancing_loss", "seq_load_balancing_loss", "z_loss")


class LogLine:
    def __init__(self, flags: LoggingConfig, last_iteration: int) -> None:
        self.flags, self.last_iteration = flags, last_iteration
        self.steps: list[Step] = []  # since the means were last cleared
        self.first = True
        self.updated = False

    def add(self, step: Step) -> list[str]:
        """The lines that are due after this step."""
        self.steps.append(step)
        self.updated |= not step.skipped
        if step.iteration % self.flags.log_interval and not self.first:
            return []
        lines = [self._line(step), *self._details(step)]
        if not self.first:  # Megatron's extra line after a run's first iteration clears nothing
            self.steps = []
        self.first = False
        return lines

    def _rate(self, name: str) -> float:
        """The mean of a per-second figure over the time covered."""
        times = [step.step_time_s for step in self.steps]
        return fmean([getattr(step, name) for step in self.steps], times)

    def _line(self, step: Step) -> str:
        good = [each for each in self.steps if not each.skipped]
        nans = sum(each.skipped and not math.isfinite(each.loss) for each in self.steps)
        fields = [
            f"[{datetime.now():%Y-%m-%d %H:%M:%S.%f}] iteration {step.iteration:8d}/{self.last_iteration:8d}",
            f"consumed samples: {step.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {1000 * fmean(each.step_time_s for each in self.steps):.1f}",
        ]
        if self.flags.log_throughput:
            fields.append(f"throughput per GPU (TFLOP/s/GPU): {self._rate('tflops_per_device'):.1f}")
        fields += [f"learning rate: {step.lr:.6E}", f"global batch size: {step.global_batch_size:5d}"]
        if self.updated:
            fields.append(f"lm loss: {fmean(each.loss for each in good) if good else 0:.6E}")
        terms = defaultdict(list)
        for each in good:
            for name, value in each.extra.items():
                terms[name].append(value)
        order = [name for name in dict.fromkeys([*ROUTER_TERMS, *terms]) if name in terms]
        fields += [f"{name}: {fmean(terms[name]):.6E}" for name in order]
        fields.append(f"loss scale: {step.loss_scale:.1f}")
        if math.isfinite(step.grad_norm):
            fields.append(f"grad norm: {step.grad_norm:.3f}")
        if step.num_zeros is not None:
            fields.append(f"num zeros: {step.num_zeros}")
        if step.params_norm is not None:
            fields.append(f"params norm: {step.params_norm:.3f}")
        fields.append(f"number of skipped iterations: {len(self.steps) - len(good):3d}")
        fields.append(f"number of nan iterations: {nans:3d}")
        return "".join(f" {text} |" for text in fields)

    def _details(self, step: Step) -> list[str]:
        """What Megatron's line has no field for goes on lines of its own."""
        lines = []
        if self.flags.log_throughput:
            exposed = sum(each.exposed_comm_s for each in self.steps)
            mfu = "" if step.mfu is None else f" MFU: {self._rate('mfu'):.1%} |"
            lines.append(
                f"   tokens per second: {self._rate('tokens_per_s'):.0f} |{mfu} exposed communication (ms): "
                f"{1000 * exposed / len(self.steps):.1f} ({exposed / sum(each.step_time_s for each in self.steps):.1%})"
                f" | slices: {step.slices} |"
            )
        if step.layer_grad_norms:
            norms = "".join(f" {name}: {norm:.3E} |" for name, norm in step.layer_grad_norms.items())
            lines.append(f"   gradient norms |{norms}")
        if self.flags.moe_per_layer_logging:
            for layer, load in step.expert_load.items():
                lines.append(f"   expert load in layer {layer}: " + " ".join(f"{share:.3f}" for share in load))
        return lines


def evaluation_lines(result: Evaluation) -> list[str]:
    where = {"valid": " on validation set", "test": " on test set"}[result.part] if result.final else ""
    name = f"-{result.name}" if result.name else ""
    line = (
        f" validation{name} loss at iteration {result.iteration}{where} | lm loss value: {result.loss:.6E} | "
        f"lm loss PPL: {result.perplexity:.6E} | "
    )
    return ["-" * (len(line) + 1), line, "-" * (len(line) + 1)]
