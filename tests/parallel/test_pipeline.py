"""Pipeline schedules against one process."""

import pytest

from megatron.tools.selfcheck.compare import DOCUMENTS, LLAMA, Case
from tests.parallel.exact import BOTH_SPLITS, CP, PP, TP, crossed

INTERLEAVED = "--num-layers-per-virtual-pipeline-stage 1"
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
]


@pytest.mark.parametrize(("world", "flags", "micro_batches", "split"), list(crossed(PIPELINES, BOTH_SPLITS)))
def test_pipelines(pool, world, flags, micro_batches, split):
    pool.assert_exact(Case(world, f"{flags} {BOTH_SPLITS[split]}", steps=1, micro_batches=micro_batches))
