"""Pipeline schedules against one process."""

from itertools import groupby
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from domino.linear import Matmuls
from megatron.engine.meter import MemoryMeter
from megatron.parallel.mesh import Mesh
from megatron.tools.selfcheck.compare import DOCUMENTS, LLAMA, RATES, Case, build_engine, random_batches
from tests.parallel.exact import BOTH_SPLITS, CP, EP, PP, TP, crossed, heads
from tests.ranks import run_ranks

INTERLEAVED = "--num-layers-per-virtual-pipeline-stage 1"
ZERO_BUBBLE = "--pipeline-schedule zero-bubble"
LAYOUT = "--pipeline-model-parallel-layout"
ACCOUNTED = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
PIPELINES = [
    (2, f"{PP} 2", 1),
    (2, f"{PP} 2 {LLAMA} {DOCUMENTS} --calculate-per-token-loss", 3),
    (3, f"{PP} 3 --num-layers 4", 5),
    (4, f"{PP} 4 --num-layers 4", 2),
    (3, f"{PP} 3 --num-layers 6 --decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 2", 3),
    (2, f"{PP} 2 --num-layers 4 {INTERLEAVED}", 4),
    (3, f"{PP} 3 --num-layers 6 {INTERLEAVED}", 3),
    (4, f"{PP} 2 {TP} 2 --sequence-parallel", 3),
    (4, f"{PP} 2 {CP} 2 --num-layers 4 {INTERLEAVED}", 2),
    (4, f"{PP} 2 --zero-stage 1", 3),
    (4, f"{PP} 2 --zero-stage 3 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1", 3),
    (4, f"{PP} 4 {ACCOUNTED} --optimizer muon", 3),  # the ends have no layer
    (4, f"{PP} 2 {LAYOUT} E||tt|L --zero-stage 3 --recompute-granularity full", 3),
    (4, f"{PP} 2 {TP} 2 {LLAMA} {LAYOUT} Et|t|m|L --mtp-num-layers 1 --sequence-parallel", 2),
    (2, f"{PP} 2 --num-layers 4 {ZERO_BUBBLE}", 4),
    (4, f"{PP} 4 --num-layers 8 {LLAMA} {ZERO_BUBBLE} --recompute-activations", 6),
    (4, f"{PP} 2 {TP} 2 --num-layers 6 --sequence-parallel {ZERO_BUBBLE} --mtp-num-layers 1 {LLAMA}", 3),
    (4, f"{PP} 2 {EP} 2 --num-layers 6 --num-experts 3 --zero-stage 1 {ZERO_BUBBLE}", 3),
    (4, f"{PP} 2 {EP} 2 {LAYOUT} E|ttL {LLAMA} --num-experts 3 --optimizer dist_muon", 2),
]


@pytest.mark.parametrize(("world", "flags", "micro_batches", "split"), list(crossed(PIPELINES, BOTH_SPLITS)))
def test_pipelines(pool, world, flags, micro_batches, split):
    pool.assert_exact(Case(world, f"{flags} {BOTH_SPLITS[split]}", steps=1, micro_batches=micro_batches))


def sends_and_weight_gradients(case, mesh):
    """The order of the last stage's sends and of its first layer's weight gradients, and the step's peak."""
    engine, order = build_engine(case, mesh), []
    batches = random_batches(case.config, case.micro_batches)
    engine.step(batches, 0, RATES)
    first = f"layers.{engine.model.layers[mesh.pp.rank].start}"
    mesh.link.observers.append(lambda event, launch: event == "launch" and launch.kind == "send" and order.append("S"))
    add = Matmuls.add_weight_grad

    def noted(*arguments):
        if mesh.link.unit == first:
            order.append("W")
        add(*arguments)

    with mock.patch.object(Matmuls, "add_weight_grad", noted), MemoryMeter() as meter:
        engine.step(batches, 1, RATES)
    return "".join(letter for letter, _ in groupby(order)), order.count("S"), meter.peak + engine.params_held * 32


def test_zero_bubble_sends_first_and_stays_within_the_highest_peak_of_1f1b(pool):
    flags = f"{PP} 2 --num-layers 8 --ffn-hidden-size 96 --global-batch-size 12"
    plain, postponing = (
        pool.run(sends_and_weight_gradients, Case(2, f"{flags} {more}", micro_batches=4)) for more in ("", ZERO_BUBBLE)
    )
    assert plain[1][:2] == ("WSWSWSWS", 4) and postponing[1][:2] == ("SWSWSW", 4)
    assert plain[1][2] < postponing[1][2] and max(each[2] for each in postponing) <= max(each[2] for each in plain)


def communicators(config, rank):
    """Those of one rank of a large job, and the operations that start-up runs on each."""
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=config.world_size)
    batch, batches = dist.batch_isend_irecv, []
    dist.batch_isend_irecv = lambda operations: batches.append(operations[0].group) or batch(operations)
    mesh = Mesh(config, torch.device("cpu"))
    batched = [group.name for group in mesh.groups if group.process_group in batches]
    return [group.name for group in mesh.groups], batched, mesh.link.launched


def test_a_middle_stage_has_only_the_communicators_that_it_uses():
    config = Case(256, f"{LLAMA} {heads(8, 8)} {TP} 8 {PP} 8 {CP} 2 --num-layers 8 --zero-stage 1").config
    ((names, batched, launched),) = run_ranks(1, communicators, config, 100)
    assert batched == ["pp_2_to_3", "pp_3_to_2", "pp_3_to_4", "pp_4_to_3"]
    assert names == ["world", "tp", "cp", "attention_shards", *batched] and launched == len(names)
