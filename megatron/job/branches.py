"""Branches: runs that go on from a checkpoint in one folder, and save to another.

A checkpoint's progress lists every such move in its past, as `forks`. So a restarted `--load BASE --save BRANCH` can
tell that BRANCH holds its own later work, even when BASE has trained on, has been moved, or is gone.
"""

import os
from pathlib import Path
from typing import Any

from megatron.checkpoint import Source, open_checkpoint
from megatron.checkpoint.folder import ROLLING, listed
from megatron.checkpoint.native import MANIFEST
from megatron.config.checkpoint import CheckpointConfig
from megatron.errors import UserError


def forks_of(source: Source) -> list[dict[str, Any]]:
    """Returns the points at which this run moved to another folder, oldest first."""
    return list((source.progress or {}).get("forks", []))


def new_fork(flags: CheckpointConfig, base: Source, start_id: str) -> dict[str, Any]:
    assert base.progress is not None
    return {"id": start_id, "run_id": base.run_id, "iteration": base.progress["iteration"], "named": _named(flags)}


def restarted_branch(flags: CheckpointConfig) -> Source | None:
    """The newest checkpoint in `--save`, if that is a branch which these flags have begun before."""
    if flags.load is None or flags.save is None or flags.finetune:
        return None
    load, save = Path(os.path.realpath(flags.load)), Path(os.path.realpath(flags.save))
    present = listed(save)
    if load in (save, save / ROLLING, *present) or not any((path / MANIFEST).exists() for path in present):
        return None
    try:
        branch = open_checkpoint(flags.save, hub=False)
    except UserError as error:
        raise UserError(f"{error} To choose among the checkpoints of --save, pass --load {flags.save}.") from None
    if branch is None or not (forks := forks_of(branch)):
        return None
    fork, same_flags = forks[-1], forks[-1]["named"] == _named(flags)
    try:
        base = open_checkpoint(flags.load, flags.ckpt_step, hub=False)
    except UserError:  # such as a --ckpt-step that the base has removed since
        base = None
    if base is not None and fork in forks_of(base):  # it is the base that has come from the branch
        return None
    if base is None or fork["run_id"] is None:  # Megatron's checkpoints have no id
        return branch if same_flags else None
    if base.run_id != branch.run_id or base.progress is None:
        return None
    pinned = flags.ckpt_step is not None or base.path.resolve() == load
    if forks_of(base) != forks[:-1] or (pinned and base.progress["iteration"] != fork["iteration"]):
        raise UserError(
            f"--save {flags.save} holds a branch that began at iteration {fork['iteration']} of {fork['named'][0]}, "
            f"not at {base.path}. To go on with it, pass --load {flags.save}. For a new branch, choose another --save."
        )
    return branch


def _named(flags: CheckpointConfig) -> list[Any]:
    return [os.path.realpath(flags.load or ""), flags.ckpt_step]
