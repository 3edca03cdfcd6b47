"""This rank's process groups. Every rank makes every group, in one order, and uses each of its own once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from domino import private
from domino.compression.codec import Codec
from domino.graphs import Recorder
from domino.group import Group
from domino.link import Link
from megatron.config import Config
from megatron.config.layout import WEIGHT_CLASSES, Layout
from megatron.parallel.codec import choose_codec
from megatron.parallel.host_group import from_all_ranks
from megatron.parallel.nccl import nccl_options
from megatron.spec.graphs import high_priority_groups
from megatron.spec.weights import Position, holders, sharing_group

Partition = Sequence[tuple[int, ...]]


class Axis(NamedTuple):
    """Ranks that never communicate as a whole, and so have no process group."""

    ranks: tuple[int, ...]
    rank: int
    size: int


class Mesh:
    def __init__(self, config: Config, device: torch.device, *, alone: bool = False) -> None:
        """`alone`: a mesh of one rank, which needs no process group."""
        self.device, self.rank, self.link = device, 0 if alone else dist.get_rank(), Link()
        self.layout = layout = Layout.of(config, 1 if alone else dist.get_world_size())
        self.place = layout.coordinates(self.rank)
        self.position = Position.of(layout, self.rank)
        self.options = nccl_options(replace(config.parallel, high_priority_stream_groups=high_priority_groups(config)))
        # The back end's own timeout is the last resort: the trainer's monitor explains a hang before it.
        self.timeout = timedelta(minutes=config.parallel.distributed_timeout_minutes, seconds=30)
        self._data_groups: dict[tuple[tuple[int, ...], ...], Group] = {}
        self.world = Group(None if alone else dist.group.WORLD, self.link, "world")
        self.groups = [self.world]
        self.recorders: WeakSet[Recorder] = WeakSet()

        self.tp = self._group("tp", layout.groups(("tp",)))
        self.cp = self._group("cp", layout.groups(("cp",)))
        self.ep = self._group("ep", layout.groups(layout.dispatch_axes))
        # Operations on one group queue, and the small counts and choices must not wait behind another slice's tokens.
        self.ep_counts = self._group("ep_counts", layout.groups(layout.dispatch_axes))
        whole_in_experts = config.model.bias or config.lora.lora_rank  # a bias or a factor, whose gradient is summed
        self._group("etp", layout.groups(("etp",)) if layout.folded and whole_in_experts else [])
        self._dp_partition = tuple(layout.groups(("dp",)))
        self.dp = self._axis(self._dp_partition)
        self.shards = {k: self._data_group(f"{k}_shards", layout.groups(layout.shard_axes(k))) for k in WEIGHT_CLASSES}
        self.replicas = {
            k: self._data_group(f"{k}_replicas", layout.groups(layout.replica_axes(k))) for k in WEIGHT_CLASSES
        }
        self.shared_kv = self._shared_kv_groups(config)

        pipelines = layout.groups(("pp",))
        self.pp = self._axis(pipelines)
        tied = config.model.embeds_at_both_ends and layout.pp > 1
        self._group("embedding", [(ranks[0], ranks[-1]) for ranks in pipelines] if tied else [])
        # Each direction between two neighbouring stages has a group of its own, so that opposing transfers overlap.
        self.channels: dict[tuple[int, int], Group] = {}
        for stage in range(layout.pp if layout.chunks > 1 else layout.pp - 1):
            after = (stage + 1) % layout.pp
            for ends in ((stage, after), (after, stage)):
                if ends not in self.channels:
                    pairs = [(ranks[ends[0]], ranks[ends[1]]) for ranks in pipelines]
                    self.channels[ends] = self._group(f"pp_{ends[0]}_to_{ends[1]}", pairs)
        self._warm_up()

        self.compression = config.compute.compression  # a trial may change it
        self.codec, self.codec_notice = Codec(), ""
        if not alone and (any(self.compression) or config.run.compare_splits):
            self.codec, self.codec_notice = choose_codec(config, device, self.any_failure)

    @contextmanager
    def compressing(self, training: bool) -> Iterator[None]:
        """The groups that carry activations have their codec during training's passes alone."""
        carriers = []
        if training and self.compression.activations:
            carriers = [self.tp, self.cp, self.ep, *self.channels.values()]
        try:
            for group in carriers:
                group.codec = self.codec
            yield
        finally:
            for group in carriers:
                group.codec = None

    def sum_over_tokens(self, x: Tensor) -> Tensor:
        """The exact sum, in place, over the ranks that route other tokens of the same micro-batch."""
        for group in (self.cp, self.tp) if self.layout.folded else (self.cp,):
            x = group.exact.all_reduce(x).wait()
        return x

    def any_failure(self, failure: str | None) -> str | None:
        """Returns the first rank's failure, if any has one, so that all take the same way out. All ranks call it."""
        first = torch.tensor(self.world.size if failure is None else self.rank, device=self.device)
        dist.all_reduce(first, dist.ReduceOp.MIN)
        if (source := int(first)) == self.world.size:
            return None
        if self.world.size == 1:
            return failure
        return f"on rank {source}, {from_all_ranks(failure if self.rank == source else None)[source]}"

    def release_graphs(self) -> None:
        """Frees the CUDA graphs.

        NCCL waits for ever to destroy or abort a group while a CUDA graph holds one of its collectives.
        """
        for recorder in list(self.recorders):
            recorder.release()

    def close(self) -> None:
        """Destroys the groups that this mesh made. The default group stays."""
        self.release_graphs()
        for group in self.groups[1:]:
            dist.destroy_process_group(group.process_group)
        del self.groups[1:]

    def _axis(self, partition: Partition) -> Axis:
        ranks = next(ranks for ranks in partition if self.rank in ranks)
        return Axis(ranks, ranks.index(self.rank), len(ranks))

    def _group(self, name: str, partition: Partition) -> Group:
        """Makes a group of each set of ranks, and returns the one with this rank in it, or this rank alone."""
        own = None
        for ranks in partition:
            if len(ranks) > 1:
                options = private.with_timeout(self.options(name), self.timeout)
                made = dist.new_group(sorted(ranks), self.timeout, pg_options=options, group_desc=name)
                own = made if self.rank in ranks else own
        group = Group(own, self.link, name)
        if own is not None:
            self.groups.append(group)
        return group

    def _data_group(self, name: str, partition: Partition) -> Group:
        """Weights and gradients that travel between the same ranks share one group, which saves NCCL's buffers."""
        key = tuple(partition)
        if key not in self._data_groups:
            self._data_groups[key] = self._group("dp" if key == self._dp_partition else name, partition)
        return self._data_groups[key]

    def _shared_kv_groups(self, config: Config) -> dict[range, Group]:
        """Returns this rank's groups of the TP ranks that hold one key head, by those ranks."""
        sets = dict.fromkeys(
            holders(heads, heads // key_heads, self.layout.tp, head)
            for heads, key_heads in config.model.grouped_heads().values()
            for head in range(key_heads)
        )
        groups, tp_groups = {}, self.layout.groups(("tp",))
        for sharing in (each for each in sets if len(each) > 1):
            group = self._group(sharing_group(sharing), [tuple(ranks[r] for r in sharing) for ranks in tp_groups])
            if group.size > 1:
                groups[sharing] = group
        return groups

    def _warm_up(self) -> None:
        """Uses every group once.

        NCCL's first operation on a group blocks the host until all its ranks come, so none is left for later.
        """
        for group in self.groups:
            if group not in self.channels.values():  # there it would take buffers for a ring that is never used
                group.all_reduce(torch.zeros(1, device=self.device)).wait()
        for (source, target), channel in self.channels.items():
            if self.pp.rank == source:
                channel.send(torch.zeros(1, device=self.device), self.pp.ranks[target]).wait()
            elif self.pp.rank == target:
                channel.receive(torch.zeros(1, device=self.device), self.pp.ranks[source]).wait()
