"""Builds the parts of a job, in the order in which each needs the others, and puts them where the checkpoint stood."""

import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch

from megatron.batch import Batch
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.config.notices import notices
from megatron.data.loader import Data, MapDataset, in_turns
from megatron.data.tokenizers import build_tokenizer
from megatron.engine.step import Engine, Recipe
from megatron.errors import UserError
from megatron.job.agreement import Agreement
from megatron.job.checkpoints import Checkpoints
from megatron.job.conversations import prepare_conversations
from megatron.job.host_memory import check_host_memory
from megatron.launch import startup
from megatron.launch.teardown import Groups
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Mesh
from megatron.planner import report
from megatron.spec.model import spec_of
from megatron.spec.sublayers import absent_modules
from megatron.spec.timetable import RateSchedule, Timetable
from megatron.watch.monitor import Monitor
from megatron.watch.verdict import rank_list


@dataclass
class Progress:
    """What a checkpoint keeps of the loop. It is the same on every rank."""

    iteration: int = 0
    consumed_train_samples: int = 0
    consumed_valid_samples: int = 0
    schedule_samples: int = 0  # in updates that were not skipped: the clock of the rates
    split: dict[str, Any] | None = None  # what --input-split-dim auto chose
    save_seconds: float = 0.0  # the longest save of any earlier start
    branch: str = ""  # new whenever the run goes back, so that dashboards can tell the new curve from the old
    forks: list[dict[str, Any]] = field(default_factory=list)  # see branches.py


@dataclass(frozen=True)
class Job:
    config: Config
    mesh: Mesh
    engine: Engine
    data: Data
    checkpoints: Checkpoints
    timetable: Timetable
    schedule: RateSchedule
    progress: Progress
    last_iteration: int
    monitor: Monitor
    host_group: HostGroup
    hosts: list[str]
    params_held: int

    def next_batches(self) -> list[Batch]:
        """This rank's micro-batches of the coming iteration, or of the first if none is left. The position stays."""
        if self.data.train is None:
            raise UserError("This job has no training steps to time. Drop --skip-train, or raise --train-iters.")
        finished = self.progress.iteration >= self.last_iteration
        consumed = self.data.train.first if finished else self.progress.consumed_train_samples
        return self.data.train.take(consumed, self.timetable.batch_size(consumed))

    def save(self, lasting: bool) -> None:
        state = asdict(self.progress) | {"schedule": asdict(self.schedule), "save_seconds": self.save_seconds}
        self.checkpoints.save(self.engine, state, self.data.describe(self.progress.consumed_train_samples), lasting)

    @property
    def save_seconds(self) -> float:
        return max(self.progress.save_seconds, self.checkpoints.save_seconds)


def prepare(
    config: Config,
    device: torch.device,
    monitor: Monitor,
    agreement: Agreement,
    groups: Groups,
    cleanup: ExitStack,
    recipe: Recipe,
    datasets: Sequence[MapDataset | None] | None,
) -> Job:
    """Builds the job. Whatever can refuse the job quickly comes before the model is built. Every rank must call it."""
    checkpoints = Checkpoints.find(config.replace(**recipe.names))
    tokenizer = build_tokenizer(checkpoints.tokenizer_flags)
    config = checkpoints.fit_vocabulary(tokenizer.size)
    checkpoints.check_tokenizer(tokenizer)
    monitor.at(0, "connecting")
    agreement.on_model(config, tokenizer)
    host_group = HostGroup(startup.backend_timeout(config))
    cleanup.callback(host_group.close)
    hosts = host_group.share(host_group.collect(socket.gethostname()))
    mesh = groups.mesh = Mesh(config, device)
    monitor.follow(mesh.link, mesh.place["pp"], {group.name for group in mesh.shared_kv.values()})
    monitor.at(0, "start-up")
    timetable = Timetable(config.run, config.model.seq_length, mesh.dp.size)
    conversations = None
    if config.chat.sft:
        if datasets is not None:
            raise UserError("--sft reads the files of the data flags, so it cannot take your own datasets. Drop it.")
        conversations = prepare_conversations(config, tokenizer, checkpoints, timetable, hosts, agreement)
        config, timetable = replace(config, run=conversations.run), replace(timetable, run=conversations.run)
    schedule = RateSchedule.of(config.schedule, timetable)
    schedule = replace(schedule, **checkpoints.schedule(asdict(schedule)))  # a refused job takes over no folder
    cleanup.callback(checkpoints.close)
    checkpoints.claim()  # before an index is built, which may need the room that a killed save has taken

    def tell(*lines: str) -> None:
        if mesh.rank == 0 and lines:
            print("\n".join(lines), file=sys.stderr, flush=True)

    tell(*notices(config), *absent_modules(config, spec_of(config).sublayers))
    tell(*startup.notices(config, device), *spread_warning(mesh.layout, hosts))
    gpu_gib = torch.cuda.get_device_properties(device).total_memory / report.GIB if device.type == "cuda" else None
    if config.own_block is None:  # before the model is built, which may run out of memory
        tell(report.describe(config, config.world_size, gpu_gib=gpu_gib))
    check_host_memory(config, mesh, host_group)
    data = in_turns(
        host_group,
        hosts,
        lambda: Data(
            config,
            tokenizer,
            timetable.requested,
            dp_rank=mesh.dp.rank,
            dp_size=mesh.dp.size,
            device=device,
            saved=checkpoints.data,
            reach=timetable.reach(checkpoints.progress),
            datasets=datasets,
            prepared=conversations,
        ),
    )
    cleanup.callback(data.close)
    agreement.on_data(data)

    engine = Engine(config, mesh, recipe=recipe, draw=not checkpoints.has_weights)
    if config.own_block is not None:
        stages = host_group.collect(engine.model.own_weights() if mesh.tp.rank == mesh.dp.rank == 0 else {})
        own = host_group.share({layer: stacks for each in stages for layer, stacks in each.items()})
        tell(report.describe(config, config.world_size, engine.builder.spec.with_weights(own), gpu_gib))
    restored = checkpoints.restore(engine) or {}
    progress = Progress(**{each.name: restored[each.name] for each in fields(Progress) if each.name in restored})
    tell(*engine.builder.kernels.notices, *filter(None, [mesh.codec_notice]), *data.notices, *checkpoints.notices)
    last = timetable.last_iteration(progress.iteration, progress.consumed_train_samples)
    return Job(
        config=config,
        mesh=mesh,
        engine=engine,
        data=data,
        checkpoints=checkpoints,
        timetable=timetable,
        schedule=schedule,
        progress=progress,
        last_iteration=progress.iteration if config.run.skip_train else last,
        monitor=monitor,
        host_group=host_group,
        hosts=hosts,
        params_held=host_group.reduce(engine.params_held, max) or 0,
    )


def spread_warning(layout: Layout, hosts: Sequence[str]) -> list[str]:
    for ranks in layout.groups(("tp",)):
        if len(names := sorted({hosts[rank] for rank in ranks})) > 1:
            return [
                f"warning: the tensor-parallel group of {rank_list(ranks)} spans {len(names)} nodes ({names[0]}, "
                f"{names[1]}), so every layer waits for the network. Choose a --tensor-model-parallel-size that "
                "divides a node's ranks, and give consecutive ranks to one node."
            ]
    return []
