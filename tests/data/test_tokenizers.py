import base64
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from megatron.config.data import TokenizerConfig
from megatron.data.tokenizers import build_tokenizer
from megatron.errors import UserError
from megatron.tools import train_tokenizer
from tests.data.helpers import words

TEXT = "  def f(x):\n\n\treturn  'naïve 日本語 🙂' 12345 "


def build(kind, **fields):
    paths = {name: str(value) for name, value in fields.items() if isinstance(value, Path)}
    return build_tokenizer(TokenizerConfig(tokenizer_type=kind, **(fields | paths)))


@pytest.mark.parametrize("kind", ["SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"])
def test_sentencepiece(trained, kind):
    ours = build(kind, tokenizer_model=trained / "pieces.model")
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(trained / "pieces.model"))
    assert (ours.size, ours.eod, ours.pad) == (500, theirs.eos_id(), None)
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert ours.decode([*ours.encode(TEXT), 511]) == TEXT


def test_byte_level_bpe_in_all_its_forms(trained):
    from transformers import AutoTokenizer

    folder, text = trained / "bpe", f"{TEXT}<|endoftext|>after"
    theirs = AutoTokenizer.from_pretrained(folder)
    Path("bare").mkdir(), Path("old").mkdir()
    shutil.copy(folder / "tokenizer.json", "bare/mine.json")
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):  # as Windows saves them
        Path("old", name).write_text((folder / name).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    for ours in (
        build("GPT2BPETokenizer", vocab_file=folder / "vocab.json", merge_file=folder / "merges.txt"),
        build("GPT2BPETokenizer", vocab_file="old/vocab.json", merge_file="old/merges.txt"),
        *(build("HuggingFaceTokenizer", tokenizer_model=source) for source in (folder, "bare/mine.json", "old")),
    ):
        assert (ours.size, ours.eod, ours.pad) == (500, theirs.eos_token_id, None)
        assert ours.encode(text) == theirs.encode(text) and ours.eod in ours.encode(text)
        assert ours.decode(ours.encode(text)) == text


def test_hugging_face_bos_padding_and_saved_truncation(trained):
    model = tokenizers.Tokenizer.from_file(str(trained / "bpe/tokenizer.json"))
    plain = model.encode(TEXT).ids
    model.add_special_tokens(["<s>", "</s>", "<pad>"])
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 500)])
    model.enable_truncation(4)
    model.save("tokenizer.json")
    with pytest.raises(UserError, match="which token ends a document"):
        build("HuggingFaceTokenizer", tokenizer_model=".")
    Path("tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}, "pad_token": "<pad>"}')
    ours = build("HuggingFaceTokenizer", tokenizer_model=".")
    assert (ours.size, ours.eod, ours.pad, ours.encode(TEXT)) == (503, 501, 502, [500, *plain])
    Path("tokenizer_config.json").write_text('{"eos_token": "</s>", "pad_token": "</s>"}')
    ours = build("HuggingFaceTokenizer", tokenizer_model=".", tokenizer_hf_no_include_special_tokens=True)
    assert (ours.pad, ours.encode(TEXT)) == (None, plain)


def test_a_half_cached_hub_tokenizer_does_not_guess_its_end_of_document(trained, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    repository, commit = Path("hub/models--some--model"), "0" * 40
    for folder in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    shutil.copy(trained / "bpe/tokenizer.json", repository / "snapshots" / commit)
    with pytest.raises(UserError, match=r"did not give its tokenizer_config\.json"):
        build("HuggingFaceTokenizer", tokenizer_model="some/model")
    (repository / ".no_exist" / commit / "tokenizer_config.json").touch()
    assert build("HuggingFaceTokenizer", tokenizer_model="some/model").size == 500


@pytest.mark.parametrize(("pattern", "joined"), [("v1", [1257]), ("v2", [1097, 1066])])
def test_tiktoken(pattern, joined):
    pytest.importorskip("tiktoken")
    pieces = [bytes([i]) for i in range(256)] + [b"ab", b"aB"]
    entries = [{"rank": i, "token_bytes": base64.b64encode(piece).decode()} for i, piece in enumerate(pieces)]
    Path("ranks.json").write_text(json.dumps(entries))
    ours = build("TikTokenizer", tokenizer_model="ranks.json", tiktoken_pattern=pattern)
    assert (ours.size, ours.eod, ours.pad) == (1258, 2, 4)
    assert ours.encode("ab</s>aB") == [1256, 2, *joined]  # only v2 cuts words where the case changes
    assert ours.decode(ours.encode(TEXT)) == TEXT
    cut = build("TikTokenizer", tokenizer_model="ranks.json", tiktoken_pattern=pattern, vocab_size=1256)
    assert cut.encode("ab") == [1097, 1098]


def test_null_tokenizer_of_now_and_of_2023():
    now, then = build("NullTokenizer", vocab_size=10), build("NullTokenizer", vocab_size=10, null_tokenizer_eod_id=10)
    assert (now.size, now.eod, then.size, then.eod) == (10, 9, 11, 10)
    assert now.encode("3 0 9") == [3, 0, 9] and now.decode([3, 0]) == "3 0"


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("GPT2BPETokenizer", {}, "needs --vocab-file"),
        ("NullTokenizer", {}, "needs --vocab-size"),
        ("Llama2Tokenizer", {"tokenizer_model": "nowhere"}, "--tokenizer-model nowhere: there is no such file"),
        ("Llama2Tokenizer", {"tokenizer_model": "junk"}, "junk is not a SentencePiece model"),
        ("GPT2BPETokenizer", {"vocab_file": "junk", "merge_file": "junk"}, "is not a GPT-2 vocabulary"),
        ("HuggingFaceTokenizer", {"tokenizer_model": "junk"}, "junk is not a Hugging Face tokenizer"),
        ("HuggingFaceTokenizer", {"tokenizer_model": "."}, "has no tokenizer.json"),
        ("HuggingFaceTokenizer", {"tokenizer_model": "/no/such/folder"}, "is no folder or file"),
    ],
)
def test_refusals(kind, fields, message):
    Path("junk").write_text("junk")
    with pytest.raises(UserError, match=message):
        build(kind, **fields)


@pytest.mark.parametrize("kind", ["SentencePieceTokenizer", "GPT2BPETokenizer"])
def test_training_on_too_little_text(kind):
    Path("tiny.txt").write_text("one two three\n")
    with pytest.raises(UserError, match=r"gives only \d+ tokens, not --vocab-size 5000"):
        train_tokenizer.main(words(f"--input tiny.txt --output-prefix t --vocab-size 5000 --tokenizer-type {kind}"))
    assert [path.name for path in Path().iterdir()] == ["tiny.txt"]
