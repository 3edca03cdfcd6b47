"""One micro-batch's forward under another's backward: exact, hidden in both passes, and within its memory."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

from megatron.api import Block, Recipe
from megatron.engine.meter import MemoryMeter
from megatron.engine.step import Engine
from megatron.tools.selfcheck import compare
from megatron.tools.selfcheck.compare import DOCUMENTS, LLAMA, RATES, Case, build_engine, random_batches, run_engine
from tests.parallel.events import record_step
from tests.parallel.exact import BOTH_SPLITS, CP, EP, ETP, PP, SPLITS, TP, assert_match, crossed
from tests.parallel.replay import replay
from tests.parallel.test_any_combination import run_and_log
from tests.parallel.test_overlap import FULL, flights, of_layers

PAIRED = "--pair-micro-batches on"
WHOLE = f"{PAIRED} {SPLITS['none']}"
LATE = "--ep-overlap-early-attn-memory-release"
EXPERTS = "--num-experts 5 --moe-aux-loss-coeff 0.1"
INTERLEAVED = "--num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
VOCABULARY = {33, 34, 67}  # rows of the table, at TP 2 and whole
JOBS = [
    (2, f"{TP} 2 {LLAMA} {DOCUMENTS} --mtp-num-layers 1", 3),
    (2, f"{TP} 2 --sequence-parallel {FULL}", 3),
    (2, f"{TP} 2 --activation-sharding hidden --recompute-activations --logits-chunk-size 100", 2),
    (2, f"{CP} 2 --zero-stage 3 {FULL}", 3),
    (2, f"{CP} 2 --zero-stage 1", 9),  # two rounds
    (2, f"{EP} 2 {EXPERTS} --zero-stage 2 --moe-expert-capacity-factor 0.8", 3),
    (2, f"{TP} 2 --sequence-parallel {EP} 2 {ETP} 1 {EXPERTS} --moe-shared-expert-intermediate-size 11", 3),
    (2, f"{EP} 2 {EXPERTS} --moe-shared-expert-intermediate-size 11 --moe-shared-expert-gate {FULL}", 4),
    (4, f"{TP} 2 {PP} 2 --zero-stage 1", 5),
    (4, f"{EP} 2 {EXPERTS} {PP} 2 {INTERLEAVED} --zero-stage 3", 5),
    (4, f"{TP} 2 {PP} 2 --pipeline-schedule zero-bubble", 4),
    (3, f"{PP} 3 --num-layers 3", 5),
    (2, f"{EP} 2 {EXPERTS} --num-layers 3 {LATE}", 4),
    (4, f"{EP} 2 {EXPERTS} {PP} 2 {INTERLEAVED} --zero-stage 3 {LATE}", 5),
]


@pytest.mark.parametrize(("world", "flags", "count", "split"), list(crossed(JOBS, ["none", *BOTH_SPLITS])))
def test_pairs_match_one_process_and_cannot_deadlock(pool, world, flags, count, split):
    case = Case(world, f"{flags} {PAIRED} {(SPLITS | BOTH_SPLITS)[split]}", steps=1, micro_batches=count)
    outcomes, logs, unfinished = zip(*pool.run(run_and_log, case))
    assert_match(case, outcomes)
    assert not any(unfinished)
    replay(logs)


@pytest.mark.parametrize(
    "flags",
    [
        f"{TP} 2 --hidden-dropout 0.2 --attention-dropout 0.2 {FULL}",
        f"{CP} 2 --zero-stage 3 --fp8-format hybrid --bf16 --compress-activations int8",
    ],
)
def test_pairs_give_the_unpaired_bits(pool, flags):
    cases = (Case(2, f"{flags} {SPLITS['none']} {more}", 1, 3, precision="") for more in (PAIRED, ""))
    for paired, alone in zip(*(pool.run(run_engine, case) for case in cases)):
        assert paired.numbers == alone.numbers
        for kind, shards in paired.shards.items():
            assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(shards, alone.shards[kind], strict=True))


def steady(all_flights):
    """The layers' collectives from the first pair's first launch to the last pair's last."""
    paired = [index for index, flight in enumerate(all_flights) if flight.launch.paired_forward]
    return of_layers(all_flights[paired[0] : paired[-1] + 1])


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (2, f"{TP} 2"),
        (2, f"{TP} 2 --sequence-parallel"),
        (2, f"{TP} 2 --recompute-activations"),
        (2, f"{TP} 2 {FULL}"),
        (2, f"{CP} 2"),
        (2, f"{EP} 2 --num-experts 5"),
        (2, f"{EP} 2 --num-experts 5 {FULL}"),
        (2, f"{TP} 2 --sequence-parallel {EP} 2 {ETP} 1 --num-experts 5"),
        (4, f"{TP} 4 --compress-activations int8"),
        (4, f"{TP} 4 --compress-activations int8 {FULL}"),
    ],
)
def test_a_matmul_is_issued_under_every_collective_of_both_passes(pool, world, flags):
    for rank in flights(pool, world, f"{flags} {WHOLE}", micro_batches=3):
        found = steady(rank)
        passes = Counter(flight.launch.paired_forward for flight in found)
        assert min(passes[True], passes[False]) >= 10
        assert [flight.launch for flight in found if not flight.under] == []


def test_the_embeddings_sum_is_hidden_too(pool):
    rank = flights(pool, 2, f"{TP} 2 {WHOLE}", micro_batches=3)[0]
    hidden = [bool(flight.under) for flight in rank if (flight.launch.unit, flight.launch.group) == ("embedding", "tp")]
    assert hidden == [False, True, True, True, True, True]  # the step's first has no partner


@pytest.mark.parametrize("flags", [f"{TP} 2", f"{TP} 2 --sequence-parallel", f"{EP} 2 --num-experts 5"])
def test_where_two_pairs_meet_a_layers_matmul_hides_each_collective(pool, flags):
    """The head's matmuls do not count, since a small vocabulary leaves them no work."""
    rank = flights(pool, 2, f"{flags} {WHOLE}", micro_batches=5)[0]
    large = [f for f in rank if f.launch.group in ("tp", "ep") and f.launch.bytes > 3 * 13 * 2 * 2 * 8]
    paired = [index for index, flight in enumerate(large) if flight.launch.paired_forward]
    later_pairs = large[paired[len(paired) // 3] : paired[-1]]
    assert len(later_pairs) > 25
    assert [f.launch for f in later_pairs if all(product.sizes & VOCABULARY for product in f.under)] == []


class SkipsTheFirstLayer(Block):
    def __init__(self, builder, layer):
        super().__init__(builder, layer)
        self.skips = layer == 0

    def forward(self, x, context):
        return x if self.skips else (yield from super().forward(x, context))


def record_with_a_skipped_layer(case, mesh):
    with mock.patch.object(compare, "Engine", partial(Engine, recipe=Recipe(block=SkipsTheFirstLayer))):
        return record_step(case, mesh)


def test_a_layer_that_backward_never_meets_does_not_hold_up_later_pairs(pool):
    """A user's block may have no stock part, and only those tell where backward is."""
    rank = pool.run(record_with_a_skipped_layer, Case(2, f"{TP} 2 --num-layers 3 {WHOLE}", micro_batches=8))[0]
    forward = [flight for flight in of_layers(rank) if flight.launch.paired_forward]
    hidden = [sum(bool(flight.under) for flight in forward[start : start + 4]) for start in range(0, len(forward), 4)]
    assert len(hidden) == 7 and min(hidden) >= hidden[0] > 0


def test_only_a_rounds_ends_are_sliced(pool):
    rank = flights(pool, 2, f"{TP} 2 {PAIRED} {SPLITS['batch2']}", micro_batches=4)[0]
    forward = [flight.launch for flight in rank if flight.launch.unit == "embedding" and not flight.launch.backward]
    assert [(each.slice, each.paired_forward) for each in forward] == [
        *[(0, False), (1, False)],
        *[(0, True)] * 2,
        *[(0, True), (1, True)],
    ]


def test_a_step_of_one_micro_batch_runs_as_without_pairs(pool):
    paired, alone = (flights(pool, 2, f"{TP} 2 {more}")[0] for more in (PAIRED, ""))
    assert [(each.launch[1:], each.under) for each in paired] == [(each.launch[1:], each.under) for each in alone]


def peak(case, mesh):
    engine = build_engine(case, mesh)
    batches = random_batches(case.config, case.micro_batches)
    engine.step(batches, 0, RATES)
    with MemoryMeter() as meter:
        paired = engine.step(batches, 1, RATES).paired
    assert paired == (PAIRED in case.flags)
    return meter.peak


@pytest.mark.parametrize("flags", [f"{TP} 2", f"{TP} 2 --sequence-parallel", f"{TP} 2 {FULL}"])
def test_the_peak_rises_by_at_most_two_layers(pool, flags):
    def measured(layers, more):
        job = f"{flags} --num-layers {layers} --seq-length 32 --max-position-embeddings 32 {SPLITS['none']} {more}"
        return pool.run(peak, Case(2, job, micro_batches=3))[0]

    stored = "--recompute-granularity full --recompute-method block" if FULL in flags else ""
    layer = measured(3, stored) - measured(2, stored)
    assert 0 <= measured(6, PAIRED) - measured(6, "") <= 2 * layer


def test_a_forward_that_stays_further_behind_saves_a_layers_activations(pool):
    def measured(more):
        job = f"{EP} 2 --num-experts 4 --num-layers 4 --seq-length 32 --max-position-embeddings 32 {SPLITS['none']}"
        return pool.run(peak, Case(2, f"{job} {more}", micro_batches=3))[0]

    layer = measured("") - measured("--num-layers 3")
    assert measured(PAIRED) - measured(f"{PAIRED} {LATE}") > 0.7 * layer
