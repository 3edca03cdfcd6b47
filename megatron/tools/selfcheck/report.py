"""What the self-check prints, and its guard against hangs."""

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from megatron.parallel.host_group import from_all_ranks


class Report:
    """The self-check's results. Every rank makes the same calls and counts the same failures. Rank 0 prints."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.passed = self.failed = self.slow = 0

    def say(self, text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Names the work before it starts, and ends the process if it hangs: a stuck NCCL call never raises."""
        if dist.get_rank() == 0:
            print(f"checking {name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(self.timeout_s, exit=True, file=sys.__stderr__ or sys.stderr)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def judge(self, name: str, errors: dict[str, float], limit: float = 1.0) -> None:
        """One line for the worst of all ranks' errors. Collective."""
        own = max(((error, what) for what, error in errors.items()), default=(0.0, ""))
        worst = from_all_ranks(own)
        error, what = max(worst)
        if wrong := [rank for rank, (each, _) in enumerate(worst) if each > limit]:
            self.failed += 1
            ranks = ", ".join(map(str, wrong[:16])) + (f" and {len(wrong) - 16} more" if len(wrong) > 16 else "")
            self.say(f"FAIL  {name}: {what} is off by {error:.1e} (limit {limit:.0e}); wrong on rank {ranks}")
        else:
            self.passes(f"{name}: largest error {error:.1e} (limit {limit:.0e})")

    def passes(self, text: str) -> None:
        self.passed += 1
        self.say(f"ok    {text}")

    def mark_slow(self, text: str) -> None:
        """Reports something slow.

        That is no failure: training would notice the same at start-up, and fall back to slower, correct code.
        """
        self.slow += 1
        self.say(f"SLOW  {text}")

    def summary(self) -> str:
        slow = f" {self.slow} marked SLOW." if self.slow else ""
        return f"{'FAILED' if self.failed else 'Passed'}: {self.passed} checks passed, {self.failed} failed.{slow}"
