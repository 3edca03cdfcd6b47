"""LoRA with the fused kernels and as CUDA graphs."""

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, LLAMA, Case
from tests.gpu.harness import JOB
from tests.parallel.exact import EP, PP, SPLITS, TP
from tests.parallel.test_lora import LORA, MOE, assert_like_merged, run_adapted


@pytest.mark.parametrize(
    "flags",
    [
        f"{TP} 2 {SPLITS['seq2']} --sequence-parallel {DOCUMENTS} --pair-micro-batches on",
        f"{EP} 2 {SPLITS['batch2']} {MOE} --zero-stage 3",
        f"{PP} 2 {SPLITS['none']} --pipeline-schedule zero-bubble",
    ],
    ids=["TP and pairs", "EP and ZeRO 3", "zero-bubble"],
)
def test_replays_are_one_process_s(gpus, flags):
    case = Case(2, f"{LORA} {LLAMA} {flags}", steps=2, precision="")
    outcomes = gpus.on_mesh(run_adapted, case)
    assert [outcome.graphs for outcome in outcomes] == ["replayed"] * 2
    assert_like_merged(case, outcomes, tolerance=1e-3)  # fp32, through two of Adam's steps


@pytest.mark.parametrize("flags", [f"{TP} 2 --bf16 --num-experts 4", f"{PP} 2 --bf16 --fp8-format hybrid"])
def test_dropout_is_replayed(gpus, flags):
    gpus.assert_graphs_match_eager(2, f"{JOB} --lora-rank 8 --lora-dropout 0.2 {SPLITS['batch2']} {flags}")
