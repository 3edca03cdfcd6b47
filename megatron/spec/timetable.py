"""Batch sizes, learning rates and weight decay over a run.

Everything is a pure function of a count of samples, so a checkpoint needs only that count. The batch size follows
the samples consumed. The rates follow the samples in successful updates, which falls behind when a step is skipped.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron.config.run import RunConfig, ScheduleConfig
from megatron.errors import UserError

ENDLESS = 2**62

# The share of the way from the floor to the peak, as x goes from 0 to 1.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (math.cos(math.pi * x) + 1) / 2,
    "exponential": lambda x: 2 * 0.5**x - 1,
    "minus_sqrt": lambda x: 1 - math.sqrt(x),
}


@dataclass(frozen=True)
class Timetable:
    """Says which samples each iteration takes, and where the run ends."""

    run: RunConfig
    seq_length: int
    data_parallel: int

    @property
    def full_batch(self) -> int:
        return self.run.full_batch(self.data_parallel)

    @property
    def eval_batch(self) -> int:
        return self.run.eval_global_batch_size or self.full_batch

    def batch_size(self, consumed: int) -> int:
        """The size of the batch that starts after `consumed` samples."""
        stage = self._stage(consumed)
        if self.run.step_batch_size_schedule:
            return self.run.step_batch_size_schedule[stage][1]
        if self.run.rampup_batch_size:
            return self.run.rampup_batch_size[0] + stage * self.run.rampup_batch_size[1]
        return self.full_batch

    def consumed_after(self, iterations: int, start: int = 0) -> int:
        for consumed, size, count in self._stretches(start):
            if iterations <= count:
                return consumed + iterations * size
            iterations -= count
        raise AssertionError("the last stretch is endless")

    def last_iteration(self, iteration: int = 0, consumed: int = 0) -> int:
        """Says where a run that stands here will end. A resumed run may have had other batch sizes."""
        ends = [] if self.run.train_iters is None else [self.run.train_iters]
        if self.run.train_samples is not None:
            ends.append(iteration + self._batches_within(consumed, self.run.train_samples))
        if self.run.train_tokens is not None:
            samples = -(-self.run.train_tokens // self.seq_length)
            ends.append(iteration + (self._batches_within(consumed, samples - 1) + 1 if consumed < samples else 0))
        return min(ends, default=iteration)

    def reach(self, progress: Mapping[str, Any] | None) -> int:
        """The samples consumed at the end of a run that resumes with a checkpoint's `progress`; 0 if it trains no more.

        After larger batches than today's, that is more than `train_samples`.
        """
        iteration, consumed = (progress["iteration"], progress["consumed_train_samples"]) if progress else (0, 0)
        left = 0 if self.run.skip_train else self.last_iteration(iteration, consumed) - iteration
        return self.consumed_after(left, consumed) if left > 0 else 0

    @property
    def iterations(self) -> int:
        return self.last_iteration()

    @property
    def train_samples(self) -> int:
        """The run's nominal length. It fixes the sample order, and is the default length of every schedule."""
        if self.run.train_samples is not None:
            return self.run.train_samples
        iterations = self.iterations if self.run.train_iters is None else self.run.train_iters
        return max(iterations * self.full_batch, self.consumed_after(iterations))

    @property
    def requested(self) -> tuple[int, int, int]:
        """Samples of the train, valid and test sets."""
        run = self.run
        untruncated = run.train_iters or self._batches_within(0, self.train_samples)  # --train-tokens changes no order
        evaluations = 1 + (untruncated // run.eval_interval if run.eval_interval else 0)
        each = self.eval_batch * (1 if run.full_validation else run.eval_iters)  # whole files have their own length
        return 0 if run.skip_train else self.train_samples, evaluations * each, each

    def _stage(self, consumed: int) -> int:
        """How many times the batch size has changed. It never falls as `consumed` grows."""
        if steps := self.run.step_batch_size_schedule:
            return bisect_right(steps, consumed, key=lambda step: step[0] // self.seq_length) - 1
        if self.run.rampup_batch_size:
            start, step, samples = self.run.rampup_batch_size
            changes = (self.full_batch - start) // step
            return int(consumed / (samples / changes)) if changes and consumed < samples else changes
        return 0

    def _stretches(self, consumed: int) -> Iterator[tuple[int, int, int]]:
        """(samples before, batch size, iterations) of each run of equal batches from here on."""
        while True:
            size = self.batch_size(consumed)
            count = bisect_left(range(consumed, ENDLESS, size), self._stage(consumed) + 1, key=self._stage)
            yield consumed, size, count if consumed + count * size < ENDLESS else 2 * ENDLESS
            consumed += count * size

    def _batches_within(self, start: int, limit: int) -> int:
        """Whole batches that fit between two counts of samples."""
        batches = 0
        for consumed, size, count in self._stretches(start):
            fitting = max(0, limit - consumed) // size
            if fitting <= count:
                return batches + min(fitting, count)
            batches += count
        raise AssertionError("the last stretch is endless")


@dataclass(frozen=True, kw_only=True)
class RateSchedule:
    """The schedule's flags, with every length in samples. A checkpoint keeps these fields."""

    lr: float
    min_lr: float
    decoupled_lr: float | None
    decoupled_min_lr: float | None
    lr_decay_style: str
    lr_warmup_init: float
    lr_warmup_samples: float
    lr_decay_samples: float
    lr_wsd_decay_samples: float
    lr_wsd_decay_style: str
    weight_decay_incr_style: str
    start_weight_decay: float
    end_weight_decay: float
    train_samples: int

    @classmethod
    def of(cls, flags: ScheduleConfig, timetable: Timetable) -> RateSchedule:
        def length(iterations: int | None, samples: int | None, tokens: int | None = None) -> float:
            return (iterations or 0) * timetable.full_batch or samples or (tokens or 0) / timetable.seq_length

        decay = length(flags.lr_decay_iters, flags.lr_decay_samples, flags.lr_decay_tokens) or timetable.train_samples
        warmup = length(flags.lr_warmup_iters, flags.lr_warmup_samples, flags.lr_warmup_tokens)
        warmup = warmup or (flags.lr_warmup_fraction or 0) * decay
        if warmup >= decay > 0 and flags.lr_decay_style != "constant" and not timetable.run.skip_train:
            raise UserError(
                f"The warmup ({warmup:,.0f} samples) must end before the decay does ({decay:,.0f} samples). Shorten "
                "--lr-warmup-iters (or -samples, -tokens), or lengthen --lr-decay-iters, which defaults to the run."
            )
        return cls(
            lr=flags.lr,
            min_lr=flags.min_lr,
            decoupled_lr=flags.decoupled_lr,
            decoupled_min_lr=flags.decoupled_min_lr,
            lr_decay_style=flags.lr_decay_style,
            lr_warmup_init=flags.lr_warmup_init,
            lr_warmup_samples=warmup,
            lr_decay_samples=decay,
            lr_wsd_decay_samples=length(flags.lr_wsd_decay_iters, flags.lr_wsd_decay_samples),
            lr_wsd_decay_style=flags.lr_wsd_decay_style,
            weight_decay_incr_style=flags.weight_decay_incr_style,
            start_weight_decay=flags.weight_decay if flags.start_weight_decay is None else flags.start_weight_decay,
            end_weight_decay=flags.weight_decay if flags.end_weight_decay is None else flags.end_weight_decay,
            train_samples=timetable.train_samples,
        )

    def learning_rate(self, samples: int) -> float:
        return self._rate(samples, self.lr, self.min_lr)

    def decoupled_rate(self, samples: int) -> float:
        """The rate of the token embedding and the output weights."""
        if self.decoupled_lr is None:
            return self.learning_rate(samples)
        floor = self.min_lr if self.decoupled_min_lr is None else self.decoupled_min_lr
        return self._rate(samples, self.decoupled_lr, floor)

    def weight_decay(self, samples: int) -> float:
        if self.weight_decay_incr_style == "constant" or samples >= self.train_samples:
            return self.end_weight_decay
        share = 1 - DECAYS[self.weight_decay_incr_style](samples / self.train_samples)
        return self.start_weight_decay + share * (self.end_weight_decay - self.start_weight_decay)

    def _rate(self, samples: int, peak: float, floor: float) -> float:
        warmup, end, style = self.lr_warmup_samples, self.lr_decay_samples, self.lr_decay_style
        if warmup > 0 and samples <= warmup:
            return self.lr_warmup_init + (peak - self.lr_warmup_init) * samples / warmup
        if style == "constant":
            return peak
        if samples > end:
            return floor
        if style == "inverse-square-root":
            return max(floor, peak * math.sqrt(max(warmup, 1)) / math.sqrt(max(samples, 1)))
        start = warmup
        if style == "WSD":
            start, style = end - self.lr_wsd_decay_samples, self.lr_wsd_decay_style
        if samples <= start:
            return peak
        return floor + (peak - floor) * DECAYS[style]((samples - start) / (end - start))
