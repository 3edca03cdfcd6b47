"""Trains a tokenizer on the same inputs as preprocess_data.py takes, and prints the flags that use it.

SentencePiece is set up as Llama's is, so that text survives a round trip: no normalisation, whitespace kept, and
bytes for unknown characters. GPT2BPETokenizer and HuggingFaceTokenizer both give a byte-level BPE.
"""

import io
import json
import os
import random
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron.atomic import replacing, tidy_on_termination
from megatron.config import parse_sections
from megatron.config.flag import flag
from megatron.data.byte_level import cut_by
from megatron.data.tokenizers import END_OF_TEXT
from megatron.errors import UserError, explaining
from megatron.preprocess.inputs import InputFlags, find_inputs
from megatron.preprocess.records import BadLines, read_chunks, texts_of

PASSAGE = 2048  # characters
BYTE_LEVEL_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
TrainedType = Literal[
    "SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer", "GPT2BPETokenizer", "HuggingFaceTokenizer"
]


@dataclass(frozen=True, kw_only=True)
class TrainFlags:
    """Training a tokenizer"""

    output_prefix: str = flag(help="SentencePiece goes to PREFIX.model, byte-level BPE to the folder PREFIX.")
    vocab_size: int = flag(help="Ids, with the 256 bytes and the special tokens.", least=260, most=2**21)
    tokenizer_type: TrainedType = flag("SentencePieceTokenizer", "Kind of tokenizer.")
    model_type: Literal["bpe", "unigram"] = flag("bpe", "SentencePiece's algorithm.")
    max_passages: int = flag(500_000, f"Train on a random sample of this many {PASSAGE}-character passages.", least=1)
    seed: int = flag(1234, "Fixes that sample.", least=0)

    @property
    def byte_level(self) -> bool:
        return self.tokenizer_type in ("GPT2BPETokenizer", "HuggingFaceTokenizer")

    @property
    def outputs(self) -> list[Path]:
        if self.byte_level:
            return [Path(self.output_prefix, name) for name in BYTE_LEVEL_FILES]
        return [Path(f"{self.output_prefix}.model")]

    def problems(self) -> list[str]:
        if self.byte_level and self.model_type != "bpe":
            return [f"--model-type {self.model_type} needs --tokenizer-type SentencePieceTokenizer."]
        return []


def _passages(text: str) -> Iterator[str]:
    """Cuts the text into passages, before a space where there is one, so that words stay whole."""
    start = 0
    while start < len(text):
        stop = start + PASSAGE
        if stop < len(text) and (space := text.rfind(" ", start + 1, stop)) > 0:
            stop = space
        yield text[start:stop]
        start = stop


def _sample(inputs: InputFlags, flags: TrainFlags) -> list[str]:
    """Reservoir sampling: every passage of the input is equally likely to be kept, and memory is bounded."""
    chance, bad = random.Random(flags.seed), BadLines(inputs)
    kept: list[str] = []
    documents = seen = 0
    for span, chunk in read_chunks(find_inputs(inputs), inputs):
        for number, record, _ in chunk:
            try:
                texts = [text for key in texts_of(record, inputs.json_keys) for text in key]
            except ValueError as error:
                bad.add(span, number, str(error))
                continue
            documents += 1
            for passage in (passage for text in texts for passage in _passages(text)):
                seen += 1
                if len(kept) < flags.max_passages:
                    kept.append(passage)
                elif (place := chance.randrange(seen)) < len(kept):
                    kept[place] = passage
    if not any(map(str.strip, kept)):
        raise UserError(f"--input {inputs.input[0]} gave no text. Check the files, --json-keys and --input-format.")
    skipped = f"; skipped {bad.count:,} bad lines" if inputs.skip_bad_lines else ""
    print(f"Training on {len(kept):,} of {seen:,} passages from {documents:,} documents{skipped}.", file=sys.stderr)
    return kept


def _too_large(flags: TrainFlags, most: int) -> UserError:
    return UserError(f"This text gives only {most} tokens, not --vocab-size {flags.vocab_size}. Lower it, or add text.")


def _sentencepiece(passages: list[str], flags: TrainFlags) -> list[bytes]:
    import sentencepiece

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for passage in passages for line in passage.split("\n") if line),
            model_writer=model,
            model_type=flags.model_type,
            vocab_size=flags.vocab_size,
            max_sentence_length=4 * PASSAGE,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            raise _too_large(flags, int(most[1])) from None
        if least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(f"This text's characters alone need --vocab-size {least[1]}. Raise it.") from None
        raise UserError(f"SentencePiece could not train on this text: {error}") from None
    return [model.getvalue()]


def _byte_level(passages: list[str], flags: TrainFlags) -> list[bytes]:
    from tokenizers import models, pre_tokenizers, trainers

    model = cut_by(None, models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=flags.vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stderr.isatty(),
    )
    model.train_from_iterator(passages, trainer, len(passages))
    if model.get_vocab_size() < flags.vocab_size:
        raise _too_large(flags, model.get_vocab_size())
    learned = json.loads(model.to_str())["model"]
    texts = {
        "tokenizer.json": model.to_str(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}),
        "vocab.json": json.dumps(learned["vocab"]),
        "merges.txt": "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in learned["merges"]),
    }
    return [texts[name].encode() for name in BYTE_LEVEL_FILES]


def _refuse_to_overwrite(flags: TrainFlags) -> None:
    if taken := [path for path in flags.outputs if os.path.lexists(path)]:
        raise UserError(
            f"{taken[0]} exists, and data or models that were made with it are useless without it. Choose another "
            "--output-prefix, or remove it first."
        )


def main(argv: Sequence[str] | None = None) -> None:
    inputs, flags = parse_sections(argv, InputFlags, TrainFlags, about=__doc__)
    _refuse_to_overwrite(flags)
    contents = (_byte_level if flags.byte_level else _sentencepiece)(_sample(inputs, flags), flags)
    _refuse_to_overwrite(flags)  # training may have taken hours
    prefix = flags.output_prefix
    with (
        explaining(f"Cannot write --output-prefix {prefix}", "Name a writable place."),
        tidy_on_termination(),
        replacing(*flags.outputs) as drafts,
    ):
        for draft, content in zip(drafts, contents):
            draft.write_bytes(content)
    if flags.tokenizer_type == "GPT2BPETokenizer":
        words = ["--vocab-file", str(Path(prefix, "vocab.json")), "--merge-file", str(Path(prefix, "merges.txt"))]
    else:
        words = ["--tokenizer-model", prefix if flags.byte_level else f"{prefix}.model"]
    print(shlex.join(["--tokenizer-type", flags.tokenizer_type, *words]))
