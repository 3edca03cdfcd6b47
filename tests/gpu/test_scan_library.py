"""fla-core's scans, really compiled: a step with them reads nothing from the device, times nothing and is replayed."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from packaging.version import Version

JOB = """--bf16 --normalization RMSNorm --position-embedding-type rope --num-layers 2 --layer-mixers GM
    --hidden-size 256 --num-attention-heads 2 --linear-num-key-heads 2 --linear-num-value-heads 4 --mamba-num-groups 2
    --seq-length 512 --max-position-embeddings 512 --padded-vocab-size 256 --micro-batch-size 3 --global-batch-size 6
    --tensor-model-parallel-size 2 --reset-attention-mask"""


@pytest.mark.skipif(
    not find_spec("fla") or Version(version("triton")) < Version("3.7.1"),
    reason="it needs fla-core, and a Triton that fla-core takes on Hopper",
)
@pytest.mark.parametrize("flags", ["--input-split-dim seq", "--input-split-dim batch --cuda-graphs off"])
def test_all_tuning_is_done_at_start_up(flags):
    environment = os.environ | {"SIMGPU": "shapes", "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, __file__, *flags.split()]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=900)
    found = json.loads(printed.stdout.splitlines()[-1])
    assert {"chunk_bwd_kernel_dh", "chunk_gated_delta_rule_bwd_kernel_wy_dqkg"} <= set(found["at start-up"])
    assert found["in a step"] == []
    assert found["run as"] == ("eager" if "off" in flags else "graphs") and found["host waits"] == "0"


def main():
    """Each kernel gets its first choice twice, so that it is compiled once and still counts as tuned."""
    from triton.runtime.autotuner import Autotuner

    from benchmarks import launches
    from megatron.model import kernel_check
    from megatron.model.recurrent import library

    create, tuned, at_start_up = Autotuner.__init__, [], []

    def with_one_choice(self, function, names, choices, *args, **options):
        create(self, function, names, [choices[0]] * 2, *args, **options)
        self.cache_results, self.early_config_prune = False, None

    def timed(self, *args, **options):
        tuned.append(self.base_fn.__name__)
        return [1.0] * 3

    def check_without_values(kernels, config, device, rank):
        inputs = kernel_check.Inputs(kernel_check.Sizes(config, rank), device, torch.bfloat16, torch.bfloat16)
        list(library._scans(inputs, library._with_library(kernels)))
        at_start_up.extend(tuned)
        tuned.clear()

    Autotuner.__init__, Autotuner._bench, library.library_failure = with_one_choice, timed, check_without_values
    row = launches.measure(2, [*f"{launches.COMMON} {JOB}".split(), *sys.argv[1:]], 1, 0)
    print(json.dumps(dict(zip(launches.HEADER[1:], row)) | {"at start-up": at_start_up, "in a step": tuned}))


if __name__ == "__main__":
    main()
