"""A tiny corpus with every kind of tokenizer that the launch scripts and examples name."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece
import tokenizers

from megatron.tools import preprocess_data

VOCABULARY = 384


@dataclass(frozen=True)
class Corpus:
    folder: Path

    @classmethod
    def make(cls, folder):
        lines = [line for line in " ".join(topics.values()).splitlines() if len(line) > 30][:1000]
        (folder / "text").mkdir()
        for part in range(3):
            text = "".join(json.dumps({"text": line}) + "\n" for line in lines[part::3])
            (folder / f"text/{part}.jsonl").write_text(text)
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator(lines, vocab_size=VOCABULARY, special_tokens=["<|endoftext|>"], show_progress=False)
        bpe.save_model(str(folder))
        (folder / "hf").mkdir()
        bpe.save(str(folder / "hf/tokenizer.json"))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_prefix=folder / "sp",
            vocab_size=VOCABULARY,
            model_type="bpe",
            minloglevel=2,
        )
        corpus = cls(folder)
        where = ["--input", str(folder / "text"), "--output-prefix", str(folder / "data")]
        preprocess_data.main([*where, "--workers", "1", "--append-eod", *corpus.tokenizer("GPT2BPETokenizer")])
        return corpus

    @property
    def data(self):
        """The tokenizers are of one size, so these ids suit them all."""
        return str(self.folder / "data_text_document")

    def tokenizer(self, kind):
        files = {
            "GPT2BPETokenizer": {"--vocab-file": "vocab.json", "--merge-file": "merges.txt"},
            "HuggingFaceTokenizer": {"--tokenizer-model": "hf"},
        }.get(kind, {"--tokenizer-model": "sp.model"})
        return [
            "--tokenizer-type",
            kind,
            *(word for name, file in files.items() for word in (name, str(self.folder / file))),
        ]


def assert_trained(metrics_file, steps=2):
    """Every step has a gradient, and a loss near that of a model that knows nothing."""
    rows = [row for row in map(json.loads, metrics_file.read_text().splitlines()) if "loss" in row]
    assert [row["iteration"] for row in rows] == list(range(1, steps + 1))
    assert all(abs(row["loss"] - math.log(VOCABULARY)) < 0.5 and 0 < row["grad_norm"] < math.inf for row in rows), rows
