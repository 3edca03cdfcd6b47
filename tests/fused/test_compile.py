"""The kernels compile for Ampere, Hopper and Blackwell, with no GPU or driver."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_parts import jobs
from megatron.tools.selfcheck.compare import DOCUMENTS, LLAMA
from tests.fused.ahead_of_time import narrow_offsets

ROOT = Path(__file__).parents[2]
WIRE = "benchmarks.gpu_parts.wire._hold"
WIDE = "--hidden-size 1024 --kv-channels 128 --ffn-hidden-size 4096 --padded-vocab-size 16384"
EVERYTHING = f"""{WIDE} --bf16 --swiglu --position-embedding-type rope --qk-layernorm --hidden-dropout 0.1
    --fp8-format hybrid"""
LATENT = f"""{EVERYTHING} --multi-latent-attention --glu-linear-offset 1 --activation-func-clamp-value 7"""
EXPERTS = f"{EVERYTHING} --num-experts 128 --moe-router-topk 8 --moe-router-pre-softmax"
RECURRENT = f"{WIDE} {LLAMA} {DOCUMENTS} --bf16 --layer-mixers GM --mamba-num-groups 2"
GROUPS = "--moe-router-num-groups 8 --moe-router-group-topk 4 --moe-router-enable-expert-bias"
OTHERS = [
    f"{WIDE} {LLAMA} --bf16 --num-experts 256 --moe-router-topk 8 --moe-router-score-function sigmoid {GROUPS}",
    f"{WIDE} --fp16 --num-experts 8",
    "--num-experts 3",
    f"{WIDE} --fp16 --quick-geglu --activation-func-clamp-value 7",
    f"{WIDE} --bf16 --geglu --position-embedding-type yarn",
    f"{WIDE} {LLAMA} --bf16",
    "--fp16 --fp32-residual-connection --apply-layernorm-1p --qk-layernorm --kv-channels 10",
    "--squared-relu --position-embedding-type rope --rotary-interleaved --rotary-percent 0.5",
    f"--bf16 --no-bias-gelu-fusion --qk-layernorm --normalization RMSNorm {WIDE} --hidden-size 16384",
]


def compiling(module, *jobs):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *jobs]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def builds(*jobs):
    found = compiling("tests.fused.ahead_of_time", *jobs)
    assert [build for build in found if build["narrow"] or not build["bytes"]] == []
    return found


def test_every_kernel_compiles_with_wide_loads_and_64_bit_offsets():
    found, launched = builds(EXPERTS, LATENT, RECURRENT), {WIRE}
    for path in ROOT.glob("[dm]*/fused/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        launched |= {f"{module}.{name}" for name in re.findall(r"(?:launch|_run)\(\s*(_\w+),", path.read_text())}
    assert len(launched) >= 10
    for capability in (80, 90, 100):
        assert {each["kernel"] for each in found if each["capability"] == capability and each["wide loads"]} == launched
    assert [each["shared"] for each in found if each["kernel"] == WIRE and each["capability"] == 90] == [80 * 1024]


@pytest.mark.slow
def test_their_other_branches_compile_too():
    assert len(builds(*OTHERS)) > 100


def test_start_up_checks_every_build_that_a_step_runs():
    fp8 = "--fp8-format hybrid"
    steps = [
        f"8 {jobs.LLAMA_8B} {jobs.TP} 8",
        f"8 {jobs.LLAMA_8B} {jobs.TP} 8 --sequence-parallel {fp8}",
        f"8 {jobs.GPT_7B} {jobs.TP} 4 --hidden-dropout 0.1 --use-distributed-optimizer",
        f"8 {jobs.DEEPSEEK_SHORT} {jobs.TP} 8",
        f"1 {jobs.QWEN_MOE_SHORT} {fp8}",
    ]
    for found in compiling("tests.fused.builds", *(f"{each} --num-layers 2" for each in steps)):
        assert found["unchecked"] == [] and found["trained"] >= 8


def test_a_narrow_offset_would_be_seen():
    assert narrow_offsets("%0 = tt.get_program_id x : i32\n%1 = arith.muli %0, %c4096_i32 : i32")
    assert narrow_offsets("tt.func public @kernel(%X: !tt.ptr<f32>, %rows: i32)")
