"""The pieces that single families add, with the fused kernels, as CUDA graphs."""

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, Case, run_engine
from tests.parallel.exact import SPLITS, TP
from tests.parallel.test_any_combination import assert_near_one_process


@pytest.mark.parametrize(
    "model",
    [
        f"--xielu --query-scale-beta 0.3 --query-scale-interval 3 --recompute-activations {DOCUMENTS}",
        "--num-experts 4 --moe-router-enable-expert-bias",
    ],
)
def test_replays_match_one_process(gpus, model):
    case = Case(2, f"{model} {TP} 2 {SPLITS['seq2']}", precision="")
    outcomes = gpus.on_mesh(run_engine, case)
    assert [outcome.graphs for outcome in outcomes] == ["replayed"] * 2
    assert_near_one_process(case, outcomes)
