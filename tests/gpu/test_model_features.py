"""Random models, packed and padded examples, and a user's block, with the fused kernels and as CUDA graphs."""

from dataclasses import replace

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, Case, run_engine
from tests.model.test_own_code import REFUSED, refuse
from tests.parallel.exact import TP
from tests.parallel.test_any_combination import DRAWS, FIRST, assert_near_one_process, draw, fused_draw
from tests.trainer.test_packing import BIASED, BY_SEQUENCE, FEATURES, MOE


@pytest.mark.parametrize("seed", [seed for seed in range(FIRST, FIRST + 2 * DRAWS) if draw(seed).world <= 2])
def test_fused_draw(gpus, seed):
    case = replace(fused_draw(seed), micro_batches=2)
    assert_near_one_process(case, gpus.on_mesh(run_engine, case))


def test_what_depends_on_examples_and_padding_is_replayed(gpus):
    router = f"{MOE} {BY_SEQUENCE} {BIASED} --moe-expert-capacity-factor 0.7"
    case = Case(2, f"{TP} 2 {DOCUMENTS} {router} {FEATURES['LongRoPE']} --mtp-num-layers 1", precision="")
    outcomes = gpus.on_mesh(run_engine, case)
    assert [outcome.graphs for outcome in outcomes] == ["replayed"] * 2
    assert_near_one_process(case, outcomes)


def test_a_users_block_is_tried_on_the_device(gpus):
    name = "a faint shift"
    gpus.on_mesh(refuse, Case(1, REFUSED[name][1], precision="--bf16"), name)
