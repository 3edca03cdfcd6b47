"""One pipeline rank of a job: its units, its buckets and its micro-batches. Memory and traffic are read off this."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from domino.slices import share
from megatron.config import Config
from megatron.config.layout import Axes, Layout, WeightClass, kv_heads_of
from megatron.planner.moves import Sharing
from megatron.planner.state import BucketPlan, State, buckets_of, staging_bytes
from megatron.spec.buckets import offloaded
from megatron.spec.model import ModelSpec, PredictionSpec, Unit, spec_of
from megatron.spec.schedule import Overlap, recompute_groups
from megatron.spec.workload import Workload


class RankPlan:
    def __init__(self, spec: ModelSpec, workload: Workload, pp_rank: int, stages: list[range]) -> None:
        """`stages` has the layers of each of its virtual stages."""
        self.spec, self.workload, self.config, self.layout, self.pp_rank = (
            spec,
            workload,
            workload.config,
            workload.layout,
            pp_rank,
        )
        self.first, self.last = pp_rank == 0, pp_rank == self.layout.pp - 1
        self.stages, self.layers = stages, [layer for stage in stages for layer in stage]
        self.recomputed = [group for stage in stages for group in recompute_groups(self.config, stage)]
        self.places = {layer: at for at, layer in enumerate(self.layers, self.first)}  # among its units
        # The layers after which a rerun stops early. A user's block may do anything with a branch's result.
        self.rerun_ends = [group[-1] for group in self.recomputed if self.config.own_block is None]
        self.shares_table = self.first and self.last and spec.head.words == spec.embedding.words
        self.head = replace(spec.head, holds_table=not self.shares_table)
        self.chunks: list[list[Unit]] = [[spec.kinds[layer] for layer in stage] for stage in stages]
        if self.first:
            self.chunks[0].insert(0, spec.embedding)
        predictions = [each for each in spec.layers if isinstance(each, PredictionSpec) and self.last]
        if predictions and not (self.first or self.config.model.tied):
            predictions[0] = replace(predictions[0], table=(spec.embedding.words,))
        if self.last:
            self.chunks[-1] += [self.head, *predictions]
        self.order = [unit for chunk in self.chunks for unit in chunk]  # of forward
        self.units = Counter(self.order)

    @classmethod
    def all_of(
        cls,
        config: Config,
        layout: Layout,
        pp_ranks: Collection[int] = (),
        spec: ModelSpec | None = None,
        gpu: bool = True,
    ) -> list["RankPlan"]:
        """The ranks that can be the fullest: TP rank 0 has the most of everything, except maybe key-value heads."""
        heads, per_kv = config.model.num_attention_heads, config.model.num_attention_heads // config.model.kv_heads
        most_keys = max(range(layout.tp), key=lambda rank: len(kv_heads_of(share(heads, layout.tp, rank), per_kv)))
        loads = [
            Workload(config, layout, rank, Overlap(config, layout).split[1], gpu) for rank in sorted({0, most_keys})
        ]
        spec, stages = spec or spec_of(config), layout.stage_layers()
        return [
            cls(spec, workload, at, stages[at :: layout.pp])
            for workload in loads
            for at in pp_ranks or range(layout.pp)
        ]

    @property
    def shape(self) -> object:
        """Returns a key that is equal for ranks that do the same work."""
        return self.first, self.last, *(tuple(map(id, chunk)) for chunk in self.chunks)

    @cached_property
    def sharing(self) -> Sharing:
        """A tied head reads the embedding's table, and a depth of multi-token prediction reads both tables."""
        head, borrowed = self.first + len(self.layers), []
        if self.last:
            output = 0 if self.shares_table else head
            embedding = 0 if self.first else head if self.config.model.tied else head + 1
            borrowed = [(head, output)]
            borrowed += [(at, owner) for at in range(head + 1, len(self.order)) for owner in {embedding, output}]
        recomputed = frozenset(self.places[layer] for group in self.recomputed for layer in group)
        return Sharing(tuple((unit, owner) for unit, owner in borrowed if unit != owner), recomputed)

    @property
    def microbatches(self) -> int:
        return self.config.run.full_batch(self.layout.dp) // (self.config.run.micro_batch_size * self.layout.dp)

    def buckets_of(self, unit: Unit, only: WeightClass | None = None) -> list[BucketPlan]:
        return buckets_of(unit, self.layout, self.workload.tp_rank, only)

    def buckets(self, only: WeightClass | None = None) -> list[tuple[int, BucketPlan]]:
        """Each bucket of each kind of unit, and how many there are of it. Offloaded ones are listed apart."""
        found = []
        for unit, count in self.units.items():
            for bucket in self.buckets_of(unit, only):
                on_host = 0 if bucket.frozen or not self._offloaded else self._offloaded[unit, bucket.axes]
                if on_host:
                    found.append((on_host, bucket._replace(offloaded=True)))
                if count > on_host:
                    found.append((count - on_host, bucket))
        return found

    @cached_property
    def _offloaded(self) -> Counter[tuple[Unit, tuple[Axes, ...]]]:
        """How many buckets of each kind keep their state on the host."""
        if not (fraction := self.config.optimizer.offloaded_share):
            return Counter()
        trained = [(unit, bucket) for unit in self.order for bucket in self.buckets_of(unit) if not bucket.frozen]
        count = offloaded([bucket.shard for _, bucket in trained], fraction)
        return Counter((unit, bucket.axes) for unit, bucket in trained[:count])

    @property
    def partial_gradients(self) -> int:
        """Bytes that TP ranks sum once a step: of norms, routers, and a shared expert that folding leaves whole."""
        return sum(count * bucket.repeated for count, bucket in self.buckets()) * self.workload.gradient_element

    @cached_property
    def state(self) -> State:
        buckets = self.buckets()
        return State.of(buckets, self.workload)._replace(staging=staging_bytes(buckets, self.workload))
