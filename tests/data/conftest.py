import json
from pydoc_data.topics import topics

import pytest

from megatron.tools import train_tokenizer


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with topics.jsonl, a SentencePiece `pieces.model` and a byte-level BPE in `bpe/`."""
    folder = tmp_path_factory.mktemp("trained")
    text = folder / "topics.jsonl"
    text.write_text("".join(json.dumps({"text": topic}) + "\n" for topic in topics.values()))
    for name, kind in (("pieces", "SentencePieceTokenizer"), ("bpe", "GPT2BPETokenizer")):
        flags = ["--input", text, "--output-prefix", folder / name, "--vocab-size", 500, "--tokenizer-type", kind]
        train_tokenizer.main([*map(str, flags), "--max-passages", "60"])
    return folder
