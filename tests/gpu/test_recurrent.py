"""Recurrent sublayers with the fused kernels, as CUDA graphs."""

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, Case, run_engine
from tests.parallel.exact import CP, SPLITS, TP
from tests.parallel.test_any_combination import assert_near_one_process
from tests.parallel.test_recurrent import ALL


@pytest.mark.parametrize(
    "layout",
    [
        f"{TP} 2 {SPLITS['seq2']} --seq-length 140 --max-position-embeddings 140 --micro-batch-size 1",
        f"{CP} 2 {SPLITS['seq2']} {DOCUMENTS} --recompute-granularity full",
    ],
)
def test_replays_match_one_process(gpus, layout):
    case = Case(2, f"{ALL} {layout}", precision="")
    outcomes = gpus.on_mesh(run_engine, case)
    assert [outcome.graphs for outcome in outcomes] == ["replayed"] * 2
    assert_near_one_process(case, outcomes)
