"""Runs a job's own micro-batches under one split after another, and times them.

Slicing hides collectives, but it makes matmuls smaller and multiplies the host's work. Which of these wins depends on
the model, the device and the link, so it is timed. All ranks share every timing (domino/tuner.py), and so decide alike.
"""

import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from domino.group import backend_of
from domino.private import with_timeout
from domino.slices import SplitDim
from domino.trace import Trace
from domino.tuner import slowest, timed
from megatron.batch import Batch
from megatron.config import Config
from megatron.config.parallel import Compression
from megatron.engine.meter import MemoryMeter
from megatron.engine.step import Engine
from megatron.optim.optimizer import Rates
from megatron.parallel.mesh import Mesh
from megatron.spec.schedule import Overlap, Split

FEWEST_ROUNDS, MOST_ROUNDS = 3, 15
THREAD_BLOCK_LIMITS = (4, 8, 16)
STANDSTILL = Rates(lr=0.0)  # an update does all its work and moves no weight


@dataclass(frozen=True)
class Setting:
    """A way to run a step."""

    dim: SplitDim = "none"
    count: int = 1
    muted: bool = False
    max_ctas: int | None = None  # NCCL's limit on thread blocks, in the groups that carry activations
    compression: Compression | None = None  # in place of the job's
    paired: bool | None = None  # likewise

    def __str__(self) -> str:
        split = "unsplit" if self.dim == "none" else f"{self.dim} x {self.count}"
        words = [split]
        if self.paired:
            words.append("paired")
        if self.muted:
            words.append("no communication")
        if self.max_ctas:
            words.append(f"max_ctas {self.max_ctas}")
        if self.compression is not None:
            names = " and ".join(name for name, on in self.compression._asdict().items() if on)
            words.append(f"8-bit {names}" if names else "exact")
        return ", ".join(words)

    @property
    def flags(self) -> str:
        words = [f"--input-split-dim {self.dim}"]
        if self.dim != "none":
            words.append(f"--input-split-count {self.count}")
        if self.paired is not None:
            words.append(f"--pair-micro-batches {'on' if self.paired else 'off'}")
        return " ".join(words)


BASELINE = Setting(muted=True)


class Trials:
    """Runs a job's micro-batches under one setting after another."""

    def __init__(self, mesh: Mesh, engine: Engine, batches: list[Batch]) -> None:
        self.mesh, self.engine, self.batches = mesh, engine, batches
        self._carriers = [group for group in (mesh.tp, mesh.cp, mesh.ep) if group.size > 1]
        self._process_groups: dict[int | None, list[Any]] = {None: [group.process_group for group in self._carriers]}

    @contextmanager
    def under(self, setting: Setting) -> Iterator[Split]:
        engine, mesh = self.engine, self.mesh
        builder = engine.builder
        before = engine.split, builder.overlap, builder.schedule, mesh.compression
        if setting.paired is not None:
            engine.pair(setting.paired)
        engine.split, mesh.link.muted = (setting.dim, setting.count), setting.muted
        if setting.compression is not None:
            mesh.compression = setting.compression
            builder.overlap = Overlap(engine.config.replace(**setting.compression.fields), mesh.layout)
        self._use_groups(setting.max_ctas)
        try:
            yield self.engine.split
        finally:
            (engine.split, builder.overlap, builder.schedule, mesh.compression), mesh.link.muted = before, False
            self._use_groups(None)

    def prepare(self, *settings: Setting) -> bool:
        """Captures the CUDA graphs that training would replay, if any, so that no timing includes a capture.

        False if they do not fit together. Each change of setting then captures anew, so there should be few.
        """
        return self.engine.graphs.prepare(self.batches, [partial(self.under, setting) for setting in settings])

    def passes(self, setting: Setting) -> float:
        """Seconds for forward and backward, which leave weights and optimizer alone."""
        self.prepare(setting)
        with self.under(setting):
            return timed(lambda: self.engine.backward(self.batches, 1), self.mesh.device)

    def step(self, setting: Setting, trace: Trace | None = None) -> float:
        """Seconds for a whole step. It changes the optimizer's state."""

        def work() -> None:
            with trace.record(str(setting)) if trace else nullcontext():
                self.engine.step(self.batches, 1, STANDSTILL)

        with self.engine.graphs.paused() if trace else nullcontext():
            self.prepare(setting)
            with self.under(setting):
                return timed(work, self.mesh.device)

    def host_seconds(self, setting: Setting) -> float:
        """How long the host takes to issue a micro-batch's passes, to a device that starts idle."""
        few = self.batches[: self.mesh.layout.pp]  # with many, the host would wait for room in the device's queue
        with self.under(setting) as split:
            self.engine.graphs.ready(few, split)
            slowest(0.0, self.mesh.device)
            start = time.perf_counter()
            self.engine.backward(few, 1)
            return slowest(time.perf_counter() - start, self.mesh.device) / len(few)

    def peak_bytes(self, setting: Setting) -> float:
        """The most that a step takes on any rank, beyond what is kept between steps."""
        device = self.mesh.device
        if device.type == "cuda":
            with self.engine.graphs.paused():  # a replay allocates nothing
                torch.cuda.reset_peak_memory_stats(device)
                self.step(setting)
            return slowest(torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device), device)
        with MemoryMeter() as meter:
            self.step(setting)
        return slowest(meter.peak, device)

    def thread_block_limits(self) -> tuple[int, ...]:
        on_nccl = any(backend_of(group.process_group) == "nccl" for group in self._carriers)
        return THREAD_BLOCK_LIMITS if on_nccl else ()

    def _use_groups(self, max_ctas: int | None) -> None:
        """A communicator's limit is fixed when it is made, so each limit has its own."""
        if max_ctas not in self._process_groups:
            self.engine.graphs.release()
            self._process_groups[max_ctas] = [self._limited(group.name, max_ctas) for group in self._carriers]
        for group, process_group in zip(self._carriers, self._process_groups[max_ctas]):
            group.process_group = process_group

    def _limited(self, axis: str, max_ctas: int | None) -> Any:
        options = self.mesh.options(axis) or dist.ProcessGroupNCCL.Options()
        options.config.min_ctas, options.config.max_ctas = 1, max_ctas
        layout = self.mesh.layout
        partition = [list(ranks) for ranks in layout.groups(layout.dispatch_axes if axis == "ep" else (axis,))]
        timeout = self.mesh.timeout
        own, _ = dist.new_subgroups_by_enumeration(partition, timeout, pg_options=with_timeout(options, timeout))
        dist.all_reduce(torch.zeros(1, device=self.mesh.device), group=own)  # the first operation blocks the host
        return own


def candidates(config: Config, counts: Sequence[int]) -> list[Setting]:
    """Returns the unsplit choice, and each different way to cut this job's micro-batch into these numbers of slices."""
    sizes: dict[SplitDim, int] = {"batch": config.run.micro_batch_size, "seq": config.model.seq_length}
    found = [Setting(dim, min(count, size)) for dim, size in sizes.items() for count in counts]
    return [Setting(), *dict.fromkeys(setting for setting in found if setting.count > 1)]


def with_pairs(splits: Sequence[Setting]) -> list[Setting]:
    """Returns pairs with no slices, and with the first of these splits that has any."""
    return [replace(setting, paired=True) for setting in splits[:2]]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
