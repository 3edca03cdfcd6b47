"""`--input-split-dim auto` and `--pair-micro-batches auto`: the fastest way to hide this job's traffic, here."""

import json
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch

from domino.tuner import fastest, slowest, speed, take_turns
from megatron.batch import Batch
from megatron.config import Config
from megatron.config.fit import USABLE
from megatron.config.layout import Layout
from megatron.engine.step import Engine
from megatron.engine.trials import (
    FEWEST_ROUNDS,
    MOST_ROUNDS,
    Setting,
    Trials,
    candidates,
    device_name,
    with_pairs,
)
from megatron.parallel.host_group import from_all_ranks
from megatron.parallel.mesh import Mesh
from megatron.planner.memory import memory
from megatron.planner.rank import RankPlan
from megatron.spec.graphs import sliced_pairs_leave_gaps
from megatron.spec.schedule import Overlap, can_pair

AUTO_SECONDS = 20.0  # spent on rounds, unless the fewest rounds take longer
PAIRED_TRIAL = 4  # micro-batches for each pipeline rank, in a trial that includes pairs
HOPELESS = 0.8  # `auto` stops timing a split that has less than this share of the leader's speed


def race(
    trials: Trials, settings: Sequence[Setting], most_rounds: int = MOST_ROUNDS
) -> tuple[Setting, list[dict[Setting, float]]]:
    """The fastest of settings that are all warmed up, and the rounds that show it."""
    left, spent = list(settings), 0.0
    rounds: list[dict[Setting, float]] = []
    while len(left) > 1 and len(rounds) < most_rounds and (len(rounds) < FEWEST_ROUNDS or spent < AUTO_SECONDS):
        for seconds in take_turns({setting: partial(trials.passes, setting) for setting in left}, rounds=2):
            rounds.append(seconds)
            spent += sum(seconds.values())
        leader = fastest(rounds, left)
        left = [setting for setting in left if speed(rounds, setting, against=leader).high >= HOPELESS]
    return fastest(rounds, left) if rounds else left[0], rounds


def times_splits(config: Config, device: torch.device) -> bool:
    """Says whether the job's split is `auto`."""
    dim = config.parallel.input_split_dim
    return dim == "auto" or (
        device.type == "cuda" and Overlap(config, Layout.of(config, config.world_size)).timed_on_gpus
    )


def fitting(config: Config, mesh: Mesh, settings: Sequence[Setting]) -> list[Setting]:
    """Leaves out the splits that the plan finds too large: a rank that runs out of memory would end the job."""
    if mesh.device.type != "cuda":
        return list(settings)

    def peak(job: Config) -> float:
        return max(memory(rank).peak for rank in RankPlan.all_of(job, mesh.layout))

    smallest_gpu = -slowest(-torch.cuda.mem_get_info(mesh.device)[1], mesh.device)
    room = max(USABLE * smallest_gpu, peak(config))
    return [each for each in settings if peak(_under(config, each)) <= room]


def _under(config: Config, setting: Setting) -> Config:
    pairing = "on" if setting.paired else config.parallel.pair_micro_batches
    return config.replace(input_split_dim=setting.dim, input_split_count=setting.count, pair_micro_batches=pairing)


def choose_split(
    config: Config, mesh: Mesh, engine: Engine, batches: list[Batch], kept: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Sets the fastest split and pairing, and returns the record that a checkpoint keeps and hands back as `kept`."""
    circumstances, earlier = _circumstances(config, mesh), None
    if kept is not None and kept.get("chosen_for") == circumstances:
        earlier = Setting(kept["dim"], kept["count"], paired=kept["paired"])
    if earlier is not None and fitting(config, mesh, [earlier]):  # this start may offload less
        winner, reason = earlier, "kept from the checkpoint"
    else:
        possible, pairing = candidates(config, [config.parallel.input_split_count]), config.parallel.pair_micro_batches
        count = config.run.full_batch(mesh.dp.size) // (config.run.micro_batch_size * mesh.dp.size)  # once it has grown
        pairs = pairing != "off" and can_pair(config, count)
        if pairs and pairing == "auto":
            possible += with_pairs(possible)
        if pairs and mesh.device.type == "cuda":
            possible = [each for each in possible if not sliced_pairs_leave_gaps(_under(config, each))]
        # Pairs need a steady state between the ends, which have no partner.
        timed = min(count, (PAIRED_TRIAL if pairs else 2) * mesh.layout.pp)
        trials = Trials(mesh, engine, list(islice(cycle(batches), timed)))
        settings = fitting(config, mesh, possible) or possible[:1]
        together = trials.prepare(*settings)
        for setting in settings:
            trials.passes(setting)
        winner, rounds = race(trials, settings, MOST_ROUNDS if together else 2)
        engine.graphs.release()  # the winner alone needs less memory
        speeds = {each: speed([r for r in rounds if each in r], each, winner) for each in settings if each != winner}
        slower = [f"{each} has {ratio.median:.0%} of its speed" for each, ratio in speeds.items()]
        reason = "; ".join(slower + [f"{each} may not fit" for each in possible if each not in settings])
        if kept is not None and earlier is None:
            reason += "; the layout or hardware is not the checkpoint's"
    if winner.paired:
        engine.pair(True)
    engine.split = winner.dim, winner.count
    if mesh.rank == 0:
        print(f"--input-split-dim auto: {winner} ({reason or 'nothing can be sliced'})", file=sys.stderr, flush=True)
    return {"dim": winner.dim, "count": winner.count, "paired": winner.paired, "chosen_for": circumstances}


def _circumstances(config: Config, mesh: Mesh) -> dict[str, Any]:
    """What a choice depends on, as JSON gives it back. Hosts are only counted: their names change with every job."""
    machines = from_all_ranks((platform.node(), device_name(mesh.device)))
    parallel = {name: value for name, value in asdict(config.parallel).items() if "timeout" not in name}
    found = {
        "ranks": len(machines),
        "hosts": len({host for host, _ in machines}),
        "devices": sorted({name for _, name in machines}),
        "micro_batch": (config.run.micro_batch_size, config.model.seq_length),
        "parallel": parallel,
        "compute": asdict(config.compute),
    }
    return json.loads(json.dumps(found))
