"""Prints, as JSON, the builds of Triton's kernels that each job's step needs and its start-up check does not run.

usage: python -m tests.fused.builds "RANKS FLAGS"..., without TRITON_INTERPRET
"""

import json
import sys
from contextlib import suppress
from functools import cache
from unittest import mock

import torch
import torch.distributed as dist
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from benchmarks import job
from megatron.batch import Batch
from megatron.engine.step import Engine
from megatron.model import kernels
from megatron.model.kernel_check import Inputs, Sizes
from megatron.parallel.mesh import Mesh
from megatron.tools.selfcheck.compare import RATES

META = torch.device("meta")


@cache
def binder(kernel):
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))


def builds(work):
    """Each is what Triton's cache tells apart: a kernel, its arguments' types and constants, and its options."""
    found = set()

    def note(kernel, *arguments, grid, warmup, **options):
        found.add(f"{kernel.module}.{kernel.__name__}{binder(kernel)(*arguments, **options)[1:]}")

    with mock.patch.object(JITFunction, "run", note):
        work()
    return found


def step(config):
    ids = torch.zeros(config.run.micro_batch_size, config.model.seq_length, dtype=torch.int64, device=META)
    with mock.patch.object(kernels, "references", return_value=kernels.fused(config)):
        engine = Engine(config, Mesh(config, META), draw=False)
    with suppress(NotImplementedError):  # the step ends by reading its loss
        engine.step([Batch(ids, ids, ids.float(), ids)], 1, RATES)


def compare(ranks, *flags):
    config = job.configure(flags, int(ranks))
    job.start_alone(int(ranks))
    inputs = Inputs(Sizes(config), META, *[kernels.compute_dtype(config)] * 2)
    trained, checked = builds(lambda: step(config)), builds(lambda: list(inputs.results(kernels.fused(config))))
    dist.destroy_process_group()
    return {"trained": len(trained), "checked": len(checked), "unchecked": sorted(trained - checked)}


if __name__ == "__main__":
    print(json.dumps([compare(*each.split()) for each in sys.argv[1:]]))
