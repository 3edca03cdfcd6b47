"""Jobs with attention dropout or document masks, as CUDA graphs with the fused kernels."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from megatron.engine.step import Engine
from megatron.tools.selfcheck.compare import RATES, Case, random_batches
from tests.gpu.harness import GPT, JOB, assert_same_curve
from tests.parallel.exact import CP, PP, TP
from tests.simulated_gpu import device

DROPOUT = "--attention-dropout 0.2"
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
PACKED = "--dataloader-inter-document-masking"
PAIRS = "--pair-micro-batches on --input-split-dim none"
SHORT = "--train-iters 2 --eval-iters 0"
SEQ, BATCH, RECOMPUTE = "--input-split-dim seq", "--input-split-dim batch", "--recompute-granularity full"


def test_recomputed_dropout_gives_the_bits_of_an_eager_run_without_recompute(gpus):
    flags = f"{GPT} {SHORT} {TP} 2 {SEQ} --sequence-parallel {DROPOUT}"
    rerun = gpus.train(2, f"{flags} {RECOMPUTE}")
    assert rerun.replayed, rerun.output
    assert_same_curve(rerun, gpus.train(2, f"{flags} --cuda-graphs off"), 0)


@pytest.mark.parametrize(
    "flags",
    [
        f"{TP} 2 {BATCH} --bf16 --hidden-dropout 0.1 {RECOMPUTE}",
        f"{PP} 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1 --bf16 {RECOMPUTE} {PACKED}",
        f"{CP} 2 {SEQ} --window-size 5,0 {DOCUMENTS} --recompute-activations",
        f"{TP} 2 {SEQ} --attention-backend unfused",
        f"{TP} 2 {PAIRS} --bf16 {PACKED} {RECOMPUTE}",
    ],
    ids=["flash", "pipeline", "Ulysses", "unfused", "pairs"],
)
def test_dropout_gives_the_eager_bits(gpus, flags):
    gpus.assert_graphs_match_eager(2, f"{JOB} {SHORT} {flags} {DROPOUT}")


@pytest.mark.parametrize("more", ["", PACKED], ids=["plain", "packed"])
def test_a_resumed_job_drops_the_same_weights(gpus, tmp_path, more):
    flags = f"{JOB} {TP} 2 {SEQ} --bf16 {DROPOUT} {more} {SHORT} --global-batch-size 4"
    saving = f"{flags} --save {tmp_path} --load {tmp_path} --save-interval 1 --exit-interval 1"
    whole, first, second = (gpus.train(2, each) for each in (flags, saving, saving))
    assert first.replayed and second.replayed
    assert len(first.rows) == len(second.rows) == 1 and first.curve | second.curve == whole.curve


@pytest.mark.parametrize(
    "flags, tolerance",
    [
        (f"{TP} 2 {SEQ} {DOCUMENTS} --window-size 5,0 {RECOMPUTE}", 2e-5),
        (f"{CP} 2 {SEQ} {PACKED} --fp16 --loss-scale 256", 2e-3),
        (f"{PP} 2 {BATCH} {DOCUMENTS} --fp16 --loss-scale 256 --window-size 5,0 {RECOMPUTE}", 2e-3),
        (f"{TP} 2 {PAIRS} {DOCUMENTS} --fp16 --loss-scale 256", 2e-3),
    ],
    ids=["fp32", "Ulysses", "pipeline", "pairs"],
)
def test_documents_give_the_eager_bits_and_the_curve_of_cpus(gpus, flags, tolerance):
    flags = f"{JOB} {SHORT} {flags}"
    replayed, _ = gpus.assert_graphs_match_eager(2, flags)
    assert_same_curve(replayed, gpus.train_on_cpus(2, f"{flags} --fused-kernels off"), tolerance)


@mock.patch.multiple("megatron.engine.documents", PERIOD=2, MOST_BLOCKS=4 * 16)
def steps_with_documents_of(case, mesh, lengths):
    """Only rank 1's last micro-batch has documents of each step's length. Returns each step's result and captures."""
    engine, found = Engine(case.config, mesh), []
    for iteration, length in enumerate(lengths):
        batches = random_batches(case.config, 2, iteration, mesh.dp.rank)
        rows, positions = batches[0].tokens.shape
        for index, each in enumerate((4, length if mesh.dp.rank == 1 else 4)):
            first_keys = (torch.arange(positions) // each * each).repeat(rows, 1)
            batches[index] = replace(batches[index], first_keys=first_keys).to(mesh.device)
        with device.counting() as counts:
            result = engine.step(batches, iteration, RATES)
        found.append(((result.loss, result.grad_norm), counts["captures"] > 0, counts["replays"] > 0))
    mesh.release_graphs()
    return found


def test_a_batch_beyond_the_limits_on_one_rank_makes_all_ranks_capture_again(gpus):
    """The first two steps fit one capture. The third needs 16 documents, and the fourth too many to be replayed."""
    flags = f"--num-attention-heads 4 --num-layers 1 --seq-length 12 --micro-batch-size 2 {SEQ}"
    flags += f" --reset-attention-mask {DROPOUT}"
    replayed, eager = (
        gpus.on_mesh(steps_with_documents_of, Case(2, f"{flags} {more}", precision="--bf16"), [4, 3, 2, 1, 4, 12])
        for more in ("", "--cuda-graphs off")
    )
    for ours, theirs in zip(replayed, eager):
        results, captured, replays = zip(*ours)
        assert results == tuple(step[0] for step in theirs)
        assert captured == (True, False, True, False, False, True)
        assert replays == (True, True, True, False, False, True)
