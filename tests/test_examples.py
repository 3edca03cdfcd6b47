"""The launch examples' plans at full size. test_install.py trains each of them, shrunk."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.config.jobs import ROOT

# The command, its machines, and the parameters that the model is known to have, in billions.
EXAMPLES = [
    ("gpt3.sh 125m", 1, 0.125),
    ("gpt3.sh 350m", 1, 0.356),
    ("gpt3.sh 760m", 1, 0.760),
    ("gpt3.sh 1.3b", 1, 1.316),
    ("gpt3.sh 2.7b", 1, 2.652),
    ("gpt3.sh 6.7b", 1, 6.658),
    ("gpt3.sh 13b", 1, 12.85),
    ("llama3.sh 8b", 1, 8.030),
    ("llama3.sh 70b", 8, 70.55),
    ("long_context.sh", 1, 8.030),
    ("sharding_2d.sh", 1, 13.02),
    ("mixture_of_experts.sh", 4, 46.70),
    ("deepseek_muon.sh", 2, 16.55),  # Moonlight's 15.96, and a layer of multi-token prediction
]


def run_example(command, **variables):
    script, *words = command.split()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)} | variables
    return subprocess.run([ROOT / "examples" / script, *words], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("command", "nodes", "billions"), EXAMPLES)
def test_an_example_is_the_model_that_it_names_fits_80_gb_gpus_and_runs_as_graphs(command, nodes, billions):
    done = run_example(f"{command} --dry-run", NNODES=str(nodes))
    assert done.returncode == 0, done.stderr
    parameters = int(re.search(r"([\d,]+) parameters", done.stdout)[1].replace(",", ""))
    assert parameters == pytest.approx(billions * 1e9, rel=0.003)
    assert float(re.search(r"peak +([\d.]+) GiB", done.stdout)[1]) < 70
    assert "CUDA graphs: off" not in done.stdout


def test_llama_3_8b_fits_four_rtx_4090():
    plan = run_example("small_gpus.sh --dry-run --gpu 4090").stdout
    assert "8,030,261,248 parameters" in plan and "4 ranks" in plan and "4,096 tokens" in plan
    assert "the job fits a GPU's 24 GiB" in plan and "CUDA graphs: off" not in plan
    assert "master weights and moments 22.44 GiB" in plan  # a quarter of 12 bytes a parameter


def test_qwen3_30b_a3b_plans_under_72_gib_on_four_h100():
    qwen = """--num-layers 48 --hidden-size 2048 --num-query-groups 4 --kv-channels 128 --qk-layernorm --num-experts 128
        --moe-router-topk 8 --moe-ffn-hidden-size 768 --vocab-size 151936 --expert-model-parallel-size 4
        --tensor-model-parallel-size 1 --seq-length 4096 --optimizer-cpu-offload
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"""
    plan = run_example(f"llama3.sh 8b {qwen} --dry-run", GPUS_PER_NODE="4").stdout
    assert "30,532,122,624 parameters" in plan
    assert float(re.search(r"peak +([\d.]+) GiB", plan)[1]) < 72


@pytest.mark.parametrize(
    "command", ["gpt3.sh 7b", "llama3.sh", "continue_from_hf.sh --bf16 x", "prepare_data.sbatch", "finetune_chat.sh x"]
)
def test_a_wrong_call_gets_the_usage(command):
    done = run_example(command)
    assert done.returncode == 2
    assert done.stderr.startswith("usage:")
