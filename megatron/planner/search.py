"""The fastest layouts that fit a GPU's memory. The model, the global batch and the precision stay as they are given.

The choices of the axes' sizes are put in order by a rough floor of their time. The most promising are timed in the
first few ways that fit, and the best of those are then improved one flag at a time. Whatever they recompute or offload
is cut back to the least that fits (savings.py).
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, product
from typing import Any, NamedTuple

from megatron.config import Config, fit, stages
from megatron.config.fit import USABLE
from megatron.config.layout import Layout, WeightClass
from megatron.planner import savings
from megatron.planner.cluster import Cluster
from megatron.planner.host import host_memory
from megatron.planner.memory import memory, schedule_of
from megatron.planner.passes import passes_of
from megatron.planner.rank import RankPlan
from megatron.planner.rounds import idle_share
from megatron.planner.savings import FULL, INPUTS_ON_HOST, KEPT_ATTENTION, NOTHING, SELECTIVE, Change
from megatron.planner.state import placed
from megatron.planner.step import StepTime, time_of_ranks
from megatron.spec.graphs import sliced_pairs_leave_gaps
from megatron.spec.model import ModelSpec, spec_of
from megatron.spec.program import Schedule
from megatron.spec.schedule import Overlap, can_pair
from megatron.spec.workload import Workload

USUAL_TOKENS, MOST_TOKENS = 2**13, 2**17  # of a rank's micro-batch
MOST_CHUNKS = 10
WORTHWHILE = 0.998  # a change must bring the time below this share
RECOMPUTE = 1.4  # a way to save memory that makes a step more than so many times as long is not cut back
REPAID = 1.05  # less recompute seldom makes up for a change that makes a step longer than so many times
CHUNKS = "num_virtual_stages_per_pipeline_rank"
ATTENTION_SHARDS = "attention_weight_sharding"
UNSET = (*stages.FLAGS, "fsdp_size", ATTENTION_SHARDS)
HOST_MEMORY = 2  # times a GPU's, unless --host-memory says otherwise. Servers are usually built with at least that.


class Candidate:
    def __init__(self, config: Config, cluster: Cluster, spec: ModelSpec | None) -> None:
        self.config, self.cluster, self._spec = config, cluster, spec
        self.layout = Layout.of(config, config.world_size)
        self._peaks: dict[object, float] = {}

    def changed(self, **change: Any) -> "Candidate":
        return Candidate(self.config.replace(**change), self.cluster, self._spec)

    @cached_property
    def ranks(self) -> list[RankPlan]:
        return RankPlan.all_of(self.config, self.layout, spec=self._spec, gpu=self.cluster.on_gpu)

    def peaks(self) -> Iterator[float]:
        """Yields the ranks' peak memory.

        Of ranks with the same units and postponed gradients, the first has the most micro-batches open.
        """
        postponed = schedule_of(self.config, self.layout, self.cluster.on_gpu).postponed
        for rank in self.ranks:
            key = rank.workload.tp_rank, rank.shape, postponed[rank.pp_rank : rank.pp_rank + 1]
            if key not in self._peaks:
                self._peaks[key] = memory(rank, gpu=self.cluster.on_gpu).peak
            yield self._peaks[key]

    @cached_property
    def peak(self) -> float:
        return max(self.peaks())

    @cached_property
    def on_host(self) -> float:
        """The most bytes that a rank offloads, with any copy for a checkpoint. It is 0 if nothing is offloaded."""
        if not (self.config.offload.moves_activations or self.config.optimizer.offloaded_share):
            return 0
        return max(sum(host_memory(rank)) for rank in self.ranks)

    @property
    def microbatches(self) -> int:
        return self.ranks[0].microbatches

    @cached_property
    def time(self) -> StepTime:
        return time_of_ranks(self.ranks, self.cluster)

    @property
    def seconds(self) -> float:
        return self.time.seconds


def as_run(config: Config, cluster: Cluster, spec: ModelSpec | None) -> Candidate:
    """Returns the job itself. Where start-up would time its splits and pairs, it takes the fastest that fit."""
    job = Candidate(config, cluster, spec)
    if config.parallel.input_split_dim != "auto" and not (cluster.on_gpu and Overlap(config, job.layout).timed_on_gpus):
        return job
    ways = [job.changed(input_split_dim="none"), job]
    if config.parallel.pair_micro_batches == "auto" and can_pair(config, job.microbatches):
        ways += [each.changed(pair_micro_batches="on") for each in ways]
    if cluster.on_gpu and can_pair(config, job.microbatches):
        ways = [each for each in ways if not sliced_pairs_leave_gaps(each.config)]
    room = max(USABLE * (cluster.memory_gib or math.inf) * 2**30, job.peak, min(each.peak for each in ways))
    return min((each for each in ways if each.peak <= room), key=_seconds)


def per_micro_batch(config: Config) -> str | None:
    """Returns what this job works out for each micro-batch, so that their size changes what it learns; or None."""
    moe, reasons = config.moe, []
    if moe.num_experts and moe.moe_aux_loss_coeff and moe.moe_router_load_balancing_type == "aux_loss":
        reasons.append("the router's balancing loss is that of each micro-batch")
    if moe.num_experts and moe.moe_expert_capacity_factor:
        reasons.append("an expert's capacity is counted in each micro-batch")
    if config.own_code:
        reasons.append("your block or loss may pool over a micro-batch")
    if _may_mask_labels(config) and not config.optimizer.calculate_per_token_loss:
        reasons.append(
            "where labels are masked, as at padding, each micro-batch's mean loss counts the same, unless "
            "--calculate-per-token-loss is given"
        )
    return "; ".join(reasons) or None


def _may_mask_labels(config: Config) -> bool:
    """A dry run does not open the data, and a tokenizer's padding is left out of the loss."""
    data, tokenizer = config.data, config.tokenizer
    pads = tokenizer.null_tokenizer_pad_id >= 0 if tokenizer.tokenizer_type == "NullTokenizer" else not data.mock_data
    return data.eod_mask_loss or (pads and not data.train_on_pad_token)


class Effort(NamedTuple):
    """How many choices of sizes a search times, improves and lists."""

    timed: int
    improved: int
    listed: int


THOROUGH, QUICK = Effort(150, 16, 12), Effort(16, 3, 3)


class _Layers(NamedTuple):
    """All of the model's layers, on one rank."""

    seconds: float  # of a micro-batch
    workload: Workload
    weights: Counter[WeightClass]


class Search:
    def __init__(self, config: Config, cluster: Cluster, gpu_bytes: float, spec: ModelSpec | None) -> None:
        self._cluster, self._spec, self._room = cluster, spec, USABLE * gpu_bytes
        given = config.run.host_memory
        self.host_bytes = HOST_MEMORY * gpu_bytes if given is None else given * 2**30
        self._offloads = cluster.on_gpu and self.host_bytes > 0
        self.lowest = math.inf  # of the peaks seen
        self._layers: dict[object, _Layers] = {}
        # No later flag can take back --sequence-parallel.
        self._shardings = ("sequence",) if "sequence_parallel" in config.given else ("sequence", "none")
        unset = {name: False if name in stages.ACCOUNTS else None for name in UNSET}
        self._plain = config.replace(
            **unset, micro_batch_size=1, zero_stage=1, keep_gathered_activations=False, input_split_count=2
        ).replace(**NOTHING, **savings.optimizer_on_host(0), pair_micro_batches="off", pipeline_schedule="1f1b")
        self._own_rows = config.run.micro_batch_size if per_micro_batch(config) else None

    def fastest(self, effort: Effort) -> list[Candidate]:
        """The best way for each choice of sizes, fastest first."""
        sized = [Candidate(each, self._cluster, self._spec) for each in fit.layouts(self._plain, breadth=16)]
        heads = self._plain.model.num_attention_heads
        floors = {each: self._floor(each) for each in sized if each.layout.tp * each.layout.cp <= heads}
        ways: dict[Candidate, list[Candidate]] = {}  # by sizes, in the order of their floors
        found: list[Candidate] = []
        for each in sorted(floors, key=floors.__getitem__):
            hopeless = len(found) >= effort.improved and floors[each] > found[effort.improved - 1].seconds
            if hopeless or len(found) == effort.timed:
                break
            ways[each] = list(self._first_ways(each))
            if ways[each]:
                insort(found, min(ways[each], key=_seconds), key=_seconds)
        # Most sizes fit somehow by offloading, and few gain by it. So only the first that could beat the others try.
        hopeful = [each for each in ways if not found or floors[each] < found[0].seconds]
        offloaded = (way for each in hopeful for way in self._offloaded_ways(each, ways[each]))
        found += islice(offloaded, QUICK.improved if found else effort.improved)
        by_sizes = {_sizes(each): each for each in sorted(found, key=_seconds, reverse=True)}
        best = sorted(by_sizes.values(), key=_seconds)[: effort.improved]
        for own in sized[:1]:  # the job's own sizes always get their chance
            if _sizes(own) not in map(_sizes, best):
                fitting = list(self._first_ways(own))
                best += sorted([*fitting, *self._offloaded_ways(own, fitting)], key=_seconds)[:1]
        best = sorted(map(self._improved, best), key=_seconds)
        listed = best[: effort.listed]
        if self._own_rows and all(each.config.run.micro_batch_size != self._own_rows for each in listed):
            listed = sorted([*listed, *islice(self._with_own_rows(best, self._own_rows), 1)], key=_seconds)
        return listed

    def _with_own_rows(self, found: list[Candidate], rows: int) -> Iterator[Candidate]:
        """Yields those of these layouts that can keep the job's micro-batch size, and so what it learns."""
        for each in found:
            own = each.changed(**_sliced(each, rows))
            lean = own.changed(**FULL, zero_stage=_zero_stages(own)[-1], pipeline_schedule="1f1b")
            if _valid(own.config) and (start := next(filter(self._fits, (own, lean)), None)):
                yield self._improved(start, resizes=False)

    def _floor(self, sized: Candidate) -> float:
        """What the layers alone need: their passes and the smallest bubble, or the time to send their weights."""
        layout, rows = sized.layout, _micro_batches(sized, USUAL_TOKENS)[-1]
        if (key := (layout.tp, layout.cp, layout.etp, layout.ep, rows)) not in self._layers:
            self._layers[key] = self._of_layers(sized.changed(**_sharded(sized), **_sliced(sized, rows)))
        (seconds, workload, weights), samples = self._layers[key], sized.config.run.full_batch(layout.dp) // layout.dp
        count, room = samples / rows, self._room * layout.pp / max(weights.total(), 1)  # bytes for each weight
        # Whole gradients or whole weights that do not fit are sent in every micro-batch.
        each = workload.gradient_element * (count if workload.element + workload.gradient_element > room else 1)
        each += workload.element * (2 * count if workload.element > room else 1)
        sending = 0.0
        for kind, held in weights.items():
            axes = layout.shard_axes(kind)
            sending += self._cluster.collective(layout, axes, each * held * (1 - 1 / layout.size(axes))).seconds
        interleaved = Schedule((1,) * layout.pp * _chunks(sized)[-1], layout.pp)
        return max(count * seconds / (1 - idle_share(interleaved, samples)), sending) / layout.pp

    def _of_layers(self, candidate: Candidate) -> _Layers:
        config, layout, seconds, weights = candidate.config, candidate.layout, 0.0, Counter[WeightClass]()
        workload = Workload(config, layout, 0, Overlap(config, layout).split[1], self._cluster.on_gpu)
        for layer, count in Counter((self._spec or spec_of(config)).kinds).items():
            seconds += count * sum(sum(one.parts.values()) for one in passes_of(layer, workload, self._cluster))
            for part in chain.from_iterable(placed(layer, layout, 0)):
                weights[part.zero_class] += count * len(part.rows) * part.width
        return _Layers(seconds, workload, weights)

    def _fits(self, candidate: Candidate) -> bool:
        return self._fits_gpu(candidate) and candidate.on_host <= USABLE * self.host_bytes

    def _fits_gpu(self, candidate: Candidate) -> bool:
        if any(peak > max(self._room, self.lowest) for peak in candidate.peaks()):
            return False
        if candidate.peak < self.lowest and candidate.on_host <= USABLE * self.host_bytes:
            self.lowest = candidate.peak
        return candidate.peak <= self._room

    def _first_ways(self, sized: Candidate) -> Iterator[Candidate]:
        """Yields, for each kind of recompute, the lowest ZeRO stage that fits, until that is the first."""
        plain = sized.changed(**_sharded(sized), **_sliced(sized, 1))
        zero = _zero_stages(sized)
        if not self._fits(leanest := plain.changed(zero_stage=zero[-1], recompute_granularity="full")):
            if leanest.ranks[0].workload.replayed and self._fits(eager := leanest.changed(cuda_graphs="off")):
                yield eager
            return
        chunks = max(count for count in _chunks(sized) if count <= 5)
        usual = plain.changed(**{CHUNKS: chunks if chunks > 1 else None})
        rows = _micro_batches(sized, USUAL_TOKENS)[-1]
        starts = [usual.changed(**_sliced(sized, rows)), usual] if rows > 1 else [usual]
        none_fit = True
        for recompute, start in product((None, "selective", "full"), starts):
            ways = (start.changed(zero_stage=stage, recompute_granularity=recompute) for stage in zero)
            if way := next(filter(self._fits, ways), None):
                none_fit = False
                yield way
                if way.layout.zero_stage == zero[0]:
                    return
        if none_fit:
            yield leanest

    def _offloaded_ways(self, sized: Candidate, others: list[Candidate]) -> list[Candidate]:
        """Returns the first way that fits with the optimizer's state on the host, unless one of the `others` needs
        neither a higher ZeRO stage nor full recompute.
        """
        zero = _zero_stages(sized)
        if not self._offloads or any(
            each.layout.zero_stage == 1 and not savings.is_costly(each.config) for each in others
        ):
            return []
        plain = sized.changed(**_sharded(sized), **_sliced(sized, 1), **savings.optimizer_on_host(1))
        leanest = plain.changed(**FULL | INPUTS_ON_HOST, zero_stage=zero[-1])
        if not others and not self._fits_gpu(leanest):
            eager = leanest.changed(cuda_graphs="off")
            return [eager] if leanest.ranks[0].workload.replayed and self._fits(eager) else []
        ways = (
            plain.changed(**way, **savings.optimizer_on_host(share), zero_stage=stage)
            for stage, way, share in product(zero, (SELECTIVE, FULL, FULL | INPUTS_ON_HOST), (1, 0.5))
        )
        return list(islice(filter(self._fits, ways), 1))

    def _improved(self, best: Candidate, resizes: bool = True) -> Candidate:
        """Returns what changes of one flag at a time lead to. Only if it `resizes` is the micro-batch among them."""
        tried, before, uncut = set[Config](), None, best
        while best is not before:
            before = best
            for change in self._changes(before):
                if "micro_batch_size" in change and not resizes:
                    continue
                other = best.changed(**savings.in_full(best.config) | change)
                if other.config.parallel.input_split_dim != "none":
                    other = other.changed(**_sliced(other, other.config.run.micro_batch_size))
                if other.config in tried or not _valid(other.config):
                    continue
                tried.add(other.config)
                if not self._fits_gpu(other):
                    continue
                if change.keys().isdisjoint(NOTHING) and not _promising(other, uncut):
                    continue
                cut = self._cut_back(other, best)
                if cut.seconds < WORTHWHILE * best.seconds and self._fits(cut):
                    best, uncut = cut, other
        return best

    def _cut_back(self, candidate: Candidate, best: Candidate) -> Candidate:
        """Returns it with the least recompute or offload that fits, if that may beat the `best`."""
        if not savings.is_costly(candidate.config) or candidate.seconds > RECOMPUTE * best.seconds:
            return candidate
        layers = max(map(len, candidate.layout.stage_layers()))
        change = savings.cut_back(candidate.config, layers, lambda less: self._fits_gpu(candidate.changed(**less)))
        return candidate.changed(**change) if change else candidate

    def _other_savings(self, candidate: Candidate) -> Iterator[Change]:
        """Yields the ways that could stand in for those by which it saves memory."""
        config = candidate.config
        costly = savings.is_costly(config)
        if config.parallel.recompute_granularity:
            yield from (NOTHING, SELECTIVE)
        if costly:
            yield from (savings.all_modules(config), KEPT_ATTENTION, FULL)
        if costly and self._offloads:
            yield from (savings.layers_on_host(config), KEPT_ATTENTION | INPUTS_ON_HOST)
        if config.optimizer.optimizer_cpu_offload:
            yield from map(savings.optimizer_on_host, (0, *savings.SHARES))
            instead = savings.all_modules(config), KEPT_ATTENTION, savings.layers_on_host(config)
            yield from (way | savings.optimizer_on_host(0) for way in instead)
        elif costly and self._offloads:
            yield savings.optimizer_on_host(1)

    def _changes(self, candidate: Candidate) -> Iterator[Change]:
        layout, zero = candidate.layout, _zero_stages(candidate)
        pairings = ("off", "on") if can_pair(candidate.config, candidate.microbatches) else ("off",)
        yield from self._other_savings(candidate)
        for dim, pairs in product(("none", "seq"), pairings):
            yield {"input_split_dim": dim, "pair_micro_batches": pairs}
        yield from ({"micro_batch_size": rows} for rows in _micro_batches(candidate, MOST_TOKENS))
        # ZeRO 2 and 3 send in every micro-batch, so it may pay to shard only inside a node.
        node = self._cluster.gpus_per_node // (layout.etp * layout.ep)
        group_sizes = [None, node] if 1 < node < layout.size(("fsdp", "replica")) else [None]
        for stage, group in product(zero, group_sizes):
            yield {"zero_stage": stage, "fsdp_size": group, ATTENTION_SHARDS: None}
        if layout.zero_stage == 3 and layout.ep > 1:
            yield {ATTENTION_SHARDS: "both"}
        for sharding in self._shardings if layout.tp > 1 else ():
            for keeps in (False,) if sharding == "none" else (False, True):
                yield {"activation_sharding": sharding, "keep_gathered_activations": keeps}
        if layout.pp > 1:
            yield from (
                {CHUNKS: count if count > 1 else None, "pipeline_schedule": "1f1b"} for count in _chunks(candidate)
            )
            if layout.chunks <= 3:  # at its best, zero-bubble idles as long as three chunks do
                yield {CHUNKS: None, "pipeline_schedule": "zero-bubble"}
            yield from (dict(zip(stages.ACCOUNTS, ends)) for ends in ((False, False), (False, True), (True, True)))


def _seconds(candidate: Candidate) -> float:
    return candidate.seconds


def _promising(other: Candidate, known: Candidate) -> bool:
    """Says whether it may beat one that saves memory in the same way, once both are cut back."""
    return other.seconds < known.seconds or (other.seconds < REPAID * known.seconds and other.peak < known.peak)


def _valid(config: Config) -> bool:
    return not any(fit.size_problems(config)) and not any(fit.other_problems(config))


def _sizes(candidate: Candidate) -> tuple[int, ...]:
    return *fit.sizes(candidate.config), candidate.layout.etp


def _sharded(candidate: Candidate) -> Change:
    return {"activation_sharding": "sequence" if candidate.layout.tp > 1 else "none"}


def _zero_stages(candidate: Candidate) -> tuple[int, ...]:
    """ZeRO 1 sends no more than plain data parallelism, so stage 0 is never the better one."""
    return (1, 2, 3) if Layout.compressible(candidate.config).gradients else (1,)


def _chunks(candidate: Candidate) -> list[int]:
    """The ways to interleave that cut the fullest rank's layers evenly."""
    layers, pp = candidate.config.model.num_layers, candidate.layout.pp
    return [
        count for count in fit.divisors(-(-layers // pp)) if count <= min(layers // pp, MOST_CHUNKS if pp > 1 else 1)
    ]


def _micro_batches(candidate: Candidate, tokens: int) -> list[int]:
    """Sizes of up to so many tokens on a rank, each at least twice the one before."""
    config, layout, found = candidate.config, candidate.layout, [1]
    for rows in fit.divisors(config.run.full_batch(layout.dp) // layout.dp):
        small = 2 * found[-1] <= rows <= tokens * layout.cp / config.model.seq_length
        if small and not replace(config.run, micro_batch_size=rows).batch_problems(layout.dp):
            found.append(rows)
    return found


def _sliced(candidate: Candidate, rows: int) -> Change:
    """A micro-batch of `rows`, in two slices if there is a collective to hide."""
    communicates = Overlap(candidate.config, candidate.layout).communicates
    return {"micro_batch_size": rows, "input_split_dim": "none" if not communicates else "batch" if rows > 1 else "seq"}
