"""With every feature, padded or packed examples give what the examples give alone: each loss term and gradient."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron.data.collate import Collator
from megatron.data.samples import Sample
from megatron.data.tokenizers import build_tokenizer
from megatron.data.windows import Excerpt
from megatron.errors import UserError
from megatron.tools.selfcheck.compare import FAMILIES, LATENT, LLAMA, RATES, Case, build_engine, copies
from tests.parallel.exact import SPLITS, Pool, assemble

LENGTH, PAD, EOD = 16, 65, 66
JOB = f"--seq-length {LENGTH} --tokenizer-type NullTokenizer --vocab-size 67 --null-tokenizer-pad-id {PAD}"
PACKED = "--dataloader-inter-document-masking"
MOE = f"{LLAMA} --num-experts 4 --moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.1"
BY_SEQUENCE = "--moe-router-load-balancing-type seq_aux_loss"
BIASED = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
FEATURES = {
    "learned positions": "--softmax-type off-by-one --attention-output-gate",
    **FAMILIES,
    "LongRoPE": """--position-embedding-type longrope --rotary-scaling-factor 4 --rotary-percent 0.5
        --longrope-short-factor 1.1 1.3 --longrope-long-factor 2 5 --original-max-position-embeddings 4""",
    "scaled queries": "--position-embedding-type rope --query-scale-beta 0.3 --query-scale-interval 2",
    "aux_loss": f"{MOE} --moe-shared-expert-intermediate-size 9 --moe-shared-expert-gate",
    "seq_aux_loss": f"{MOE} {BY_SEQUENCE} {BIASED} --moe-router-num-groups 2 --moe-router-group-topk 1",
    "capacity": f"{MOE} {BIASED} --moe-expert-capacity-factor 0.6",
    "predictions": f"{MOE} {LATENT} {BY_SEQUENCE} --mtp-num-layers 2",
    "per token": f"{MOE} {BY_SEQUENCE} --mtp-num-layers 1 --calculate-per-token-loss",
}


@pytest.fixture(scope="module")
def pool():
    with Pool() as pool:
        yield pool


def collate(config, items, own_positions=True):
    tokenizer, length = build_tokenizer(config.tokenizer), config.model.seq_length
    own_positions = own_positions and bool(config.model.rope_kind)
    return Collator(config.data, length, tokenizer, tokenizer.size, own_positions)(items, ["it"] * len(items))


def row(examples, length, fill=(PAD, PAD), left=0, bounds=False):
    """One sample. Each example's first token has no loss, like a prompt."""
    tokens = [fill[0]] * left + [token for ids in examples for token in ids[:-1]]
    labels = [fill[1]] * left + [label for ids in examples for label in (-100, *ids[2:])]
    item = {
        "tokens": tokens + [fill[0]] * (length - len(tokens)),
        "labels": labels + [fill[1]] * (length - len(tokens)),
    }
    ends = left + np.cumsum([len(ids) - 1 for ids in examples])
    return item | {"cu_seqlens": [0, *ends.tolist()]} if bounds else item


def outcome(case, mesh, flags, micro_batches, own_positions=True):
    """Everything that one step shows or leaves behind."""
    case = replace(case, flags=f"{case.flags} {flags}")
    engine = build_engine(case, mesh)
    result = engine.step([collate(case.config, items, own_positions) for items in micro_batches], 0, RATES)
    biases = [shard for shard in engine.state()["weight"] if not shard.trained]
    numbers = {"loss": result.loss, **result.extra, **result.figures}
    return numbers, assemble(copies([*engine.gradients(), *biases]))


def compare_all_ways(case, mesh):
    rng = random.Random(case.flags)
    examples = [[rng.randrange(PAD) for _ in range(length + 1)] for length in rng.sample([3, 4, 6], 3)]

    def same(expected, flags, *micro_batches, own_positions=True):
        found = outcome(case, mesh, flags, micro_batches, own_positions)
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12, msg=lambda text: f"{flags}: {text}")

    first = examples[:1]
    length = len(first[0]) - 1
    alone = outcome(case, mesh, f"--seq-length {length}", [[row(first, length)]])
    same(alone, "", [row(first, LENGTH)])
    same(alone, SPLITS["seq3"], [row(first, LENGTH, fill=(EOD, -100))])
    same(alone, "--eod-mask-loss", [row(first, LENGTH, fill=(EOD, EOD))])
    same(alone, PACKED, [row(first, LENGTH, fill=(1, 1), bounds=True)])
    same(alone, PACKED, [row(first, LENGTH, left=3, bounds=True)])

    # One micro-batch is what the routers and the mean pool over, so the examples apart are the rows of one.
    apart = outcome(case, mesh, SPLITS["batch2"], [[row([ids], LENGTH) for ids in examples]])
    same(apart, f"{PACKED} {SPLITS['seq3']}", [row(examples, LENGTH, bounds=True)])
    two_rows = [row(examples[:1], LENGTH, bounds=True), row(examples[1:], LENGTH, bounds=True)]
    same(apart, PACKED, two_rows, own_positions=False)  # as from files, where RoPE counts from the row's start

    if "num-experts" not in case.flags or BY_SEQUENCE in case.flags:
        numbers, _ = outcome(case, mesh, "", [[row([ids], LENGTH)] for ids in examples])
        torch.testing.assert_close(numbers, apart[0], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("feature", FEATURES)
def test_padded_and_packed_examples_give_what_they_give_alone(pool, feature):
    pool.run(compare_all_ways, Case(1, f"{JOB} {FEATURES[feature]}"))


def test_padding_on_the_left_is_refused_where_tokens_would_attend_to_it():
    with pytest.raises(UserError, match="padded on the left"):
        collate(Case(1, JOB).config, [row([[1, 2, 3]], LENGTH, left=2)])


def test_a_files_text_has_no_padding_whatever_its_masks():
    ids = np.array([5, 6, 7, EOD] * 4 + [8])
    sample = Sample(ids, [Excerpt(0, 0, 5), Excerpt(1, 0, 12)], None, 0)
    for flags in ("--eod-mask-loss", "--eod-mask-loss --reset-attention-mask", PACKED):
        assert not collate(Case(1, f"{JOB} {flags}").config, [sample]).padding.any()
