"""Packed conversations, whose bounds and trained tokens differ in every micro-batch, are replayed as graphs."""

import pytest

from tests.conversations.helpers import random_talks, write_lines, write_tokenizer
from tests.gpu.harness import JOB
from tests.parallel.exact import BOTH_SPLITS, TP


@pytest.mark.parametrize("lora", ["", "--lora-rank 8"])
def test_a_job_on_conversations_gives_the_curve_of_cpus(gpus, tmp_path, lora):
    tokenizer, data = write_tokenizer(tmp_path / "tokenizer"), write_lines(tmp_path / "a.jsonl", random_talks(40))
    flags = f"""{JOB.replace("--mock-data", "")} --sft --data-path {data} --split 8,2,0 {TP} 2 {BOTH_SPLITS["seq"]}
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model {tokenizer} --bf16
        --seq-length 48 --max-position-embeddings 48 {lora}"""
    run = gpus.assert_matches_cpus(2, flags, 1e-2)
    assert run.replayed and "Fused kernels: Triton's agree" in run.output
