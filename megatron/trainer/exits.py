"""When to save and stop before the run's end: a signal, a time limit, an interval, or a file in the save folder."""

import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from megatron.atomic import remove
from megatron.config import Config
from megatron.config.run import RunConfig
from megatron.launch.place import number

SAVE_FILE = "save-now"
EXIT_FILE = "save-and-exit"
UNFINISHED_FILE = "unfinished"  # left for the job script, which requeues itself on seeing it
UNFINISHED_STATUS = os.EX_TEMPFAIL
SAVE_MARGIN = 1.5  # times the longest save so far
UNMEASURED_SAVE_S = 300  # or a tenth of the job's time, until a save has been timed
TEARDOWN_S = 30  # or a twentieth of it, for the script to requeue


class Order(IntEnum):
    """What follows an iteration. From REQUEST on, the job saves and stops."""

    GO_ON = 0
    SAVE = 1
    REQUEST = 2
    SIGNAL = 3
    INTERVAL = 4
    DURATION = 5
    TIME_LIMIT = 6

    @property
    def stops(self) -> bool:
        return self >= Order.REQUEST

    def is_unasked(self, run: RunConfig) -> bool:
        """Says whether the job stops although its flags show no plan for a time limit. Then it must not exit with 0."""
        return self == Order.TIME_LIMIT and not (run.exit_signal_handler or run.exit_duration_in_mins)


REASONS = {
    Order.REQUEST: f"the file {EXIT_FILE} asked for it",
    Order.SIGNAL: "a rank got the exit signal",
    Order.INTERVAL: "it is a multiple of --exit-interval",
    Order.DURATION: "--exit-duration-in-mins is nearly used up",
    Order.TIME_LIMIT: "SLURM's time limit is near",
}


@dataclass
class Alarm:
    """What is noted from the first moment of a job, before anything slow is imported."""

    started: float = field(default_factory=time.time)
    signalled: bool = False

    @contextmanager
    def listening(self, config: Config) -> Iterator[None]:
        with ExitStack() as stack:
            if config.run.exit_signal_handler:
                previous = signal.signal(config.run.exit_signal, lambda *_: setattr(self, "signalled", True))
                stack.callback(signal.signal, config.run.exit_signal, previous)
            yield


class Exits:
    """Decides when the job stops early.

    Only one rank asks, since clocks and views of a shared folder differ between hosts.
    """

    def __init__(self, config: Config, started: float, writes: bool = True) -> None:
        """A job that is not the folder's writer leaves the writer's files alone."""
        from megatron.checkpoint.writer import WRITER  # imports PyTorch, which must wait until `Alarm` listens

        self.run, self.started = config.run, started
        self.folder = Path(config.checkpoint.save) if config.checkpoint.save and writes else None
        # Stopping ahead of SLURM gains nothing without a checkpoint.
        self.slurm_end = (number(os.environ, "SLURM_JOB_END_TIME") if self.folder else 0) or math.inf
        # A job that only evaluates removes it too, or its script would requeue it for ever.
        if (save := config.checkpoint.save) and (writes or not os.path.exists(Path(save, WRITER))):
            remove([Path(save, UNFINISHED_FILE)])

    def order(self, iteration: int, signalled: bool, next_s: float, save_s: float, now: float) -> Order:
        """`next_s` is how long it may be until the next chance to stop, and `save_s` the longest save so far."""
        run, allowed = self.run, self.slurm_end - self.started
        done = now + next_s + SAVE_MARGIN * save_s
        spare = min(TEARDOWN_S, allowed / 20) + (0 if save_s else min(UNMEASURED_SAVE_S, allowed / 10))
        if self._asked(EXIT_FILE):
            return Order.REQUEST
        if signalled:
            return Order.SIGNAL
        if run.exit_interval and iteration % run.exit_interval == 0:
            return Order.INTERVAL
        if run.exit_duration_in_mins and done > self.started + 60 * run.exit_duration_in_mins:
            return Order.DURATION
        if done + spare > self.slurm_end:
            return Order.TIME_LIMIT
        return Order.SAVE if self._asked(SAVE_FILE) else Order.GO_ON

    def obeyed(self, order: Order) -> None:
        """Call once the checkpoint is durable: a request's file vanishing is its receipt."""
        if not self.folder:
            return
        (self.folder / SAVE_FILE).unlink(missing_ok=True)
        if order == Order.REQUEST:
            (self.folder / EXIT_FILE).unlink(missing_ok=True)
        elif order.stops:
            try:
                (self.folder / UNFINISHED_FILE).write_text(REASONS[order] + "\n")
            except OSError as error:  # on a full disk an empty file is left as a rule, and that is enough to requeue
                print(f"warning: cannot write {self.folder / UNFINISHED_FILE}: {error.strerror}", file=sys.stderr)

    def _asked(self, name: str) -> bool:
        return self.folder is not None and os.path.exists(self.folder / name)
