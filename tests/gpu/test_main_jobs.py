"""Real text goes through preprocess_data.py. Jobs train on it, evaluate, save and resume, on their tuned path."""

import shlex
from dataclasses import replace

import pytest

from megatron.tools.selfcheck.compare import LLAMA
from tests.config.corpus import Corpus
from tests.gpu.harness import assert_same_curve
from tests.parallel.exact import EP, PP, TP

SMALL = """--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 2 --train-iters 4 --lr 3e-3 --split 90,5,5 --log-interval 1 --eval-iters 1 --eval-interval 2"""
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
JOBS = {
    # As in Domino's script, dropout has its default of 0.1, a step is one micro-batch, and the split is left to us.
    "Domino's GPT-3": f"""{TP} 2 --fp16 --initial-loss-scale 128 --global-batch-size 2 --lr-decay-style cosine
        --min-lr 1e-5 --weight-decay 1e-2 --lr-warmup-fraction .01 --clip-grad 1.0 --no-gradient-accumulation-fusion
        --seed 3407""",
    "pipeline": f"{PP} 2 {LLAMA} {NO_DROPOUT} --global-batch-size 6",
    "mixture": f"""{EP} 2 {LLAMA} {NO_DROPOUT} --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 48
        --moe-aux-loss-coeff 0.01 --global-batch-size 4 --input-split-dim seq --use-distributed-optimizer""",
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    corpus = Corpus.make(tmp_path_factory.mktemp("corpus"))
    return shlex.join(["--data-path", corpus.data, *corpus.tokenizer("GPT2BPETokenizer")])


@pytest.mark.parametrize("name", JOBS)
def test_a_resumed_job_as_graphs_gives_the_curve_of_an_unbroken_eager_one(gpus, text, tmp_path, name):
    job = f"{SMALL} {text} {JOBS[name]}"
    saving = f"{job} --save {tmp_path} --load {tmp_path} --save-interval 2"
    first, second = gpus.train(2, f"{saving} --exit-interval 2"), gpus.train(2, saving)
    for run in (first, second):
        assert run.replayed and "Fused kernels: Triton's agree" in run.output and "warning:" not in run.output
    assert "loss at 2" in first.curve and "loss at 2" not in second.curve
    whole = replace(second, rows=first.rows + second.rows)
    assert whole.curve["test_loss at 4"] < whole.curve["loss at 1"]

    assert_same_curve(whole, gpus.train(2, f"{job} {first.chosen_split} --cuda-graphs off"), 0)
    if NO_DROPOUT in job:
        assert_same_curve(whole, gpus.train_on_cpus(2, f"{job} --fused-kernels off"), 2e-5)
