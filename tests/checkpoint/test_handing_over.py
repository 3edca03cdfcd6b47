"""Slips at the end of a run that would give another model, or another score, in silence."""

import json

import pytest
import sentencepiece

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.hf.config import config_from_flags
from megatron.checkpoint.tokenizer_files import named_size
from megatron.config.data import TokenizerConfig
from megatron.data.tokenizers import build_tokenizer
from megatron.errors import UserError
from megatron.tools.convert_checkpoint import main as convert
from tests.checkpoint.runs import GPT, LLAMA_STYLE, keeping, train, words
from tests.config.test_effects import DENSE, LLAMA

MODEL = f"{GPT} {LLAMA_STYLE}"


def test_sentencepiece_agrees_with_its_export_and_counts_the_tokens_beside_it(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog"] * 9),
        model_prefix=str(tmp_path / "tokenizer"),
        vocab_size=40,
        model_type="bpe",
        minloglevel=2,
    )
    pieces = TokenizerConfig(tokenizer_type="Llama2Tokenizer", tokenizer_model=str(tmp_path / "tokenizer.model"))
    train(MODEL, *keeping(tmp_path / "run"))
    flags = "--tokenizer-type Llama2Tokenizer --tokenizer-model", pieces.tokenizer_model
    convert(words("--load", tmp_path / "run", "--save", tmp_path / "hf", "--to hf", *flags))
    ours, theirs = build_tokenizer(pieces), build_tokenizer(open_checkpoint(str(tmp_path / "hf")).tokenizer)
    assert all(ours.agrees(theirs, token) for token in range(40))
    assert not ours.agrees(build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=40)), 2)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<a>": 40, "<b>": 41}))
    assert named_size(pieces) == 42


def test_other_flags_and_a_missing_iteration_are_named(tmp_path):
    train(MODEL, *keeping(tmp_path / "a"))
    with pytest.raises(UserError, match="--rotary-base"):
        train(MODEL, "--load", tmp_path / "a", "--skip-train --eval-iters 1 --rotary-base 77")
    with pytest.raises(UserError, match="naming an iteration needs one"):
        train(MODEL, "--load", tmp_path / "a/iter_0000003")


@pytest.mark.parametrize(("came_as", "goes_as"), [("mistral", "mistral"), ("gpt2", "llama"), (None, "llama")])
def test_a_model_keeps_its_family_where_that_computes_it(came_as, goes_as):
    assert config_from_flags(LLAMA, DENSE, prefer=came_as)["model_type"] == goes_as
