"""The way in. PyTorch is imported only once it is needed, so --help, --dry-run and a misspelt flag are quick."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from megatron.config import Config, parse
from megatron.config.layout import Layout
from megatron.errors import UserError, run_command
from megatron.launch.place import locate
from megatron.spec.timetable import RateSchedule, Timetable
from megatron.trainer.exits import Alarm

if TYPE_CHECKING:
    from megatron.data.loader import MapDataset
    from megatron.engine.step import Recipe


def train(
    argv: Sequence[str] | None = None,
    *,
    recipe: Recipe | None = None,
    datasets: Sequence[MapDataset | None] | None = None,
) -> None:
    """Runs the job that `argv` describes (default: the command line). Every rank calls it.

    `recipe` brings your own block or loss, and `datasets` your own train, valid and test samples. A default process
    group that already exists is used and left in place.

    Bad input raises `UserError`. With several ranks, rank 0 first prints the cause, and if some ranks cannot be
    brought back from a collective, every process exits with status 1 instead. A job that SLURM's time limit stops
    unasked saves, and raises `SystemExit(75)`.
    """
    alarm, place = Alarm(), locate()
    try:
        config = parse(argv, place.world_size, _rough_peak).replace(**(recipe.names if recipe else {}))
        timetable = Timetable(config.run, config.model.seq_length or 1, Layout.of(config, config.world_size).dp)
        if config.model.seq_length:  # or else a checkpoint supplies it, and the job checks this later
            RateSchedule.of(config.schedule, timetable)
    except UserError as error:
        if place.world_size == 1:
            raise
        from megatron.trainer.session import fail_together

        fail_together(place, error)

    if config.run.dry_run:
        from megatron.trainer.dry_run import dry_run

        if place.rank == 0:
            dry_run(config, recipe)
        return
    with alarm.listening(config):
        from megatron.trainer.session import run

        run(config, place, alarm, recipe, datasets)


def _rough_peak(config: Config) -> float:
    from megatron.trainer.dry_run import rough_peak  # only a refused layout needs the planner this early

    return rough_peak(config)


def main(argv: Sequence[str] | None = None) -> None:
    train(argv)


def command() -> None:
    """`main` as a process: a failure is one message and exit status 1."""
    run_command(main)
