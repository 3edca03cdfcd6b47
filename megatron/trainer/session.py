"""A rank's life from start to end, all of it under the monitor."""

import os
import resource
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from domino import private
from domino.group import backend_of
from megatron.config import Config
from megatron.data.loader import MapDataset
from megatron.diagnostics.compare_splits import compare_splits
from megatron.diagnostics.out_of_memory import advising
from megatron.engine.step import Recipe
from megatron.errors import UserError
from megatron.job.agreement import Agreement
from megatron.job.build import Job, prepare
from megatron.launch import startup
from megatron.launch.place import Place
from megatron.launch.streams import forgiving_streams
from megatron.launch.teardown import Groups
from megatron.parallel.host_group import naming_the_interface
from megatron.trainer.exits import UNFINISHED_STATUS, Alarm
from megatron.trainer.loop import Loop
from megatron.watch.hub import shout
from megatron.watch.monitor import START_UP_S, Monitor

FAILURE_MEETING_S = 30


def run(
    config: Config, place: Place, alarm: Alarm, recipe: Recipe | None, datasets: Sequence[MapDataset | None] | None
) -> None:
    with opened(config, place, recipe, datasets) as (job, cleanup):
        job.monitor.signalled |= alarm.signalled  # it may have come before the monitor listened
        if config.run.compare_splits:
            job.monitor.at(job.progress.iteration, "training")
            compare_splits(job.config, job.mesh, job.engine, job.next_batches())
            return
        order = Loop(job, alarm, cleanup).run()
    if order.is_unasked(config.run):  # or `&&` and SLURM's afterok would take half a run for a finished one
        raise SystemExit(UNFINISHED_STATUS)


@contextmanager
def opened(
    config: Config, place: Place, recipe: Recipe | None = None, datasets: Sequence[MapDataset | None] | None = None
) -> Iterator[tuple[Job, ExitStack]]:
    """A job that is ready to train, and the stack of what is closed after it."""
    with suppress(ValueError, OSError):  # rank 0 holds several sockets for every rank
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    timeout_s = 60 * config.parallel.distributed_timeout_minutes
    taken = config.run.exit_signal_handler and config.run.exit_signal == signal.SIGUSR1
    store = startup.open_store(place, max(timeout_s, START_UP_S))
    monitor = Monitor(place, store, timeout_s, stack_signal=signal.SIGUSR2 if taken else signal.SIGUSR1)
    monitor.after_hang = partial(dump_flight_recorder, config, place.rank)
    if config.run.exit_signal_handler:
        monitor.exit_signal = config.run.exit_signal
    # Clean-up comes after the monitor: closing a group can block, and would look like a failure to ranks still in it.
    with forgiving_streams(), Groups() as groups, ExitStack() as cleanup, monitor, advising(config):
        if config.compute.deterministic_mode:
            cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        agreement = Agreement(place, monitor.store, startup.backend_timeout(config))
        agreement.on_job(config)
        with naming_the_interface():
            device = startup.start(config, monitor.store)
        yield prepare(config, device, monitor, agreement, groups, cleanup, recipe or Recipe(), datasets), cleanup


def fail_together(place: Place, error: UserError) -> NoReturn:
    """Ranks that fail on their flags still meet, so that one of them speaks, and none that passed is left waiting."""
    try:
        monitor = Monitor(place, startup.open_store(place, FAILURE_MEETING_S), FAILURE_MEETING_S, FAILURE_MEETING_S)
    except UserError:
        raise error from None
    with monitor:
        raise error


def dump_flight_recorder(config: Config, rank: int, speaks: bool) -> None:
    """NCCL's own record of this rank's collectives, under the name that `torchfrtrace` reads."""
    if not dist.is_initialized() or backend_of() != "nccl":
        return
    folder = Path(config.health.flight_recorder_dump_path or config.checkpoint.save or os.getcwd())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"nccl_trace_rank_{rank}").write_bytes(private.nccl_trace())
    except OSError as error:
        if speaks:
            shout(f"warning: NCCL's flight recorder cannot be written to {folder}: {error.strerror}.")
        return
    if speaks:  # a rank that is dead or frozen leaves no file, and without the option the tool then refuses to start
        command = f"torchfrtrace --allow-incomplete-ranks --prefix nccl_trace_rank_ {shlex.quote(str(folder))}"
        shout(f"NCCL's flight recorder is in {folder}; read it with `{command}`.")
