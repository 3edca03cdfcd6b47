"""Public launch scripts of Megatron, Domino and Megatron-DeepSpeed, flag for flag."""

import json
import math

import pytest

from megatron.errors import UserError
from megatron.trainer.main import main
from tests.config.corpus import Corpus, assert_trained
from tests.config.jobs import launch_script, without
from tests.ranks import run_ranks

# Each script, with the flag that no release of Megatron takes, or that contradicts another.
SCRIPTS = {
    "domino_gpt3_13b": None,
    "domino_gpt3_6.7b": None,
    "domino_llama_13b": "--causal-lm",
    "domino_llama_7b": None,
    "megatron_gpt3_175b": "--global-batch-size",
    "megatron_llama3_8b": None,
    "megatron_mixtral_8x7b": None,
    "megds_gpt_125m_zero1": None,
    "megds_llama2": None,
    "slurm_bigscience_13b": "--codecarbon-dir",
    "slurm_llmjp_moe_8x1.8b": "--use-mpi",
    "slurm_swissai_llama3_8b": "--trigger-path",
}
AXES = ("--tensor-model-parallel-size", "--pipeline-model-parallel-size", "--expert-model-parallel-size")
# A flag keeps its place in the script, and only these get a smaller value.
SHRUNK = (
    "--num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --kv-channels 8 "
    "--num-query-groups 2 --num-key-value-heads 2 --seq-length 16 --max-position-embeddings 16 "
    "--micro-batch-size 2 --global-batch-size 8 --rampup-batch-size 4 4 4 --step-batch-size-schedule 0:4,64:8 "
    "--train-iters 2 --train-samples 16 --train-tokens 256 --lr-decay-iters 4 --lr-decay-samples 32 "
    "--lr-decay-tokens 512 --lr-warmup-iters 1 --lr-warmup-samples 4 --lr-warmup-tokens 64"
)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus.make(tmp_path_factory.mktemp("corpus"))


def test_no_script_is_left_out(reference):
    assert {path.stem for path in (reference / "launch-flags").iterdir()} == SCRIPTS.keys()


@pytest.mark.parametrize(("name", "exception"), SCRIPTS.items())
def test_dry_run(reference, name, exception, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, world = launch_script(reference / f"launch-flags/{name}.txt")
    words += ["--local_rank=0", "--dry-run", "--world-size", str(world)]
    if exception:
        with pytest.raises(UserError, match=rf"^[^\n]*{exception}[^\n]*$"):
            main(words)
    main(without(words, exception))
    plan = capsys.readouterr().out
    assert f"{world} ranks" in plan
    assert "Assumed" in plan
    assert "CUDA graphs: off" not in plan
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("megatron_llama3_8b", "megds_llama2") else pytest.mark.slow)
        for name in SCRIPTS
    ],
)
def test_shrunk_it_trains_two_steps(reference, name, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    words = without(launch_script(reference / f"launch-flags/{name}.txt")[0], SCRIPTS[name])

    def value(flag, default):
        return words[words.index(flag) + 1] if flag in words else default

    sizes = {axis: min(int(value(axis, 1)), 2) for axis in AXES}
    smaller = without(SHRUNK.split(), *(word for word in SHRUNK.split() if word not in words))
    smaller += [word for axis, size in sizes.items() for word in (axis, str(size))]
    smaller += corpus.tokenizer(value("--tokenizer-type", "GPT2BPETokenizer"))
    smaller += ["--eval-iters", str(min(int(value("--eval-iters", 1)), 1)), "--metrics-file", "metrics.jsonl"]
    smaller += ["--split", "90,8,2"] if value("--split", "") == "99990,8,2" else []
    smaller += ["--initial-loss-scale", "128"]  # from 2**32, fp16 would skip both steps
    precision = "fp16" if "--fp16" in words else "bf16"
    deepspeed = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, precision: {"enabled": True}}
    (tmp_path / "DS_CONFIG").write_text(json.dumps(deepspeed))

    words = [corpus.data if word == "DATA" else word for word in words]
    run_ranks(max(math.prod(sizes.values()), 2), main, words + smaller)
    assert_trained(tmp_path / "metrics.jsonl")
