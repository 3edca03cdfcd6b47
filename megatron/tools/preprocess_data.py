"""Tokenises text into OUTPUT-PREFIX_KEY_document.bin and .idx, for --data-path.

For a job array, run it once for each --part with the same --num-parts, then once without --part, which finishes any
part that is missing and merges them. A part that is already finished, from the same input and flags, is skipped.
"""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from megatron.atomic import tidy_on_termination, write_durably
from megatron.config import parse_sections
from megatron.config.data import TokenizerConfig
from megatron.config.flag import flag, option
from megatron.data.indexed import TokenFile
from megatron.data.tokenizers import Tokenizer, build_tokenizer
from megatron.errors import UserError
from megatron.preprocess.encoding import encode_chunks, usable_cores
from megatron.preprocess.inputs import InputFlags, Span, find_inputs, part_of
from megatron.preprocess.records import BadLines, read_chunks
from megatron.preprocess.writer import token_type, writing
from megatron.tools.merge_datasets import merge, part_name, print_counts


@dataclass(frozen=True, kw_only=True)
class PreprocessFlags:
    """Preprocessing"""

    output_prefix: str = flag(help="Start of the output files' names.")
    append_eod: bool = flag(False, "End each document with the end-of-document token.")
    workers: int | None = flag(None, "Processes that tokenise. Default: one for each core.", least=1, most=4096)
    num_parts: int | None = flag(None, "Cut the job into this many parts.", least=1, below=100_000)
    part: int | None = flag(None, "Do only this part, counted from 0.", least=0)
    partitions: int = flag(1, "Megatron's order: deal documents to this many piles, and join them.", least=1, most=4096)
    keep_sequential_samples: bool = flag(False, "With --partitions, keep the input's order.")


@dataclass(frozen=True, kw_only=True)
class MegatronFlags:
    """Other flags of Megatron's tool"""

    vocab: str | None = flag(None, "An old spelling of --vocab-file.")
    dataset_impl: str | None = flag(None, "Only mmap is written.")
    log_interval: int | None = flag(None, "No effect on the output.")
    chunk_size: int | None = flag(None, "No effect on the output.")
    split_sentences: bool = flag(False, "For BERT; refused.")
    keep_newlines: bool = flag(False, "For BERT; refused.")
    lang: str | None = flag(None, "For BERT; refused.")

    def problems(self) -> list[str]:
        bert = {"--split-sentences": self.split_sentences, "--keep-newlines": self.keep_newlines, "--lang": self.lang}
        found = [
            f"{name} belongs to sentence splitting, which is for BERT. GPT trains on whole documents; drop it."
            for name, given in bert.items()
            if given
        ]
        if self.dataset_impl not in (None, "mmap"):
            found.append(
                f"--dataset-impl {self.dataset_impl}: only mmap is written, which every release reads. Drop it."
            )
        return found


@dataclass(frozen=True)
class Job:
    flags: PreprocessFlags
    inputs: InputFlags
    config: TokenizerConfig
    tokenizer: Tokenizer

    @property
    def outputs(self) -> list[str]:
        return [f"{self.flags.output_prefix}_{key}_document" for key in self.inputs.json_keys]

    @property
    def piles(self) -> int:
        return 1 if self.flags.keep_sequential_samples else self.flags.partitions

    def tokenise(self, spans: Sequence[Span], prefixes: Sequence[str], may_be_empty: bool = False) -> int:
        """Writes one pair for each key, and returns how many lines were skipped."""
        bad = BadLines(self.inputs)
        workers = self.flags.workers or usable_cores()
        chunks = read_chunks(spans, self.inputs)
        results = encode_chunks(
            chunks, self.tokenizer, self.config, self.inputs.json_keys, self.flags.append_eod, workers
        )
        with writing(prefixes, token_type(self.tokenizer.size)) as writers, closing(chunks), closing(results):
            for span, encoded in results:
                for number, reason in encoded.bad:
                    bad.add(span, number, reason)
                for writer, arrays in zip(writers, encoded.keys):
                    writer.add(*arrays)
            if not may_be_empty:
                self._require_tokens([writer.tokens for writer in writers], bad.count)
        return bad.count

    def _require_tokens(self, tokens: list[int], skipped: int) -> None:
        if not any(tokens):
            raise UserError(
                f"--input {self.inputs.input[0]} gave no tokens{f' ({skipped:,} bad lines)' if skipped else ''}, so "
                "nothing was written. Check the files, --json-keys and --input-format."
            )

    def whole(self, spans: Sequence[Span]) -> int:
        if self.piles == 1:
            return self.tokenise(spans, self.outputs)
        Path(self.outputs[0]).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=Path(self.outputs[0]).parent) as folder:
            in_order = [os.path.join(folder, str(i)) for i in range(len(self.outputs))]
            skipped = self.tokenise(spans, in_order)
            for prefix, output in zip(in_order, self.outputs):
                merge([prefix], output, piles=self.piles)
        return skipped

    def part_prefixes(self, part: int, parts: int) -> list[str]:
        return [os.path.join(f"{output}.parts", part_name(part, parts)) for output in self.outputs]

    def part(self, spans: Sequence[Span], part: int, parts: int) -> int:
        """Does one part, unless its `.done` file shows that it was made from the same input, tokenizer and flags."""
        own, prefixes = part_of(spans, self.inputs, part, parts), self.part_prefixes(part, parts)
        # Paths may be spelt differently from run to run, so files are identified by name, size, time or content.
        tokenizer = replace(self.config, vocab_file=None, merge_file=None, tokenizer_model=None)
        settings = [
            [(span.path.name, span.start, span.size, span.path.stat().st_mtime_ns) for span in own],
            [hashlib.sha256(path.read_bytes()).hexdigest() for path in self.tokenizer.files],
            asdict(tokenizer),
            {name: value for name, value in asdict(self.inputs).items() if name not in ("input", "skip_bad_lines")},
            self.flags.append_eod,
        ]
        job = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        receipt = Path(f"{prefixes[0]}.done")
        try:
            done = json.loads(receipt.read_text())
            same = done["job"] == job and done["files"] == [TokenFile(prefix).identity for prefix in prefixes]
            if same and (self.inputs.skip_bad_lines or not done["skipped"]):
                print(f"Part {part} is already finished.", file=sys.stderr)
                return done["skipped"]
        except (OSError, ValueError, KeyError, TypeError):
            pass  # no receipt, or a damaged part: do it again
        receipt.unlink(missing_ok=True)
        skipped = self.tokenise(own, prefixes, may_be_empty=True)
        files = [TokenFile(prefix).identity for prefix in prefixes]
        write_durably(receipt, json.dumps({"job": job, "files": files, "skipped": skipped}).encode())
        return skipped

    def all_parts(self, spans: Sequence[Span], parts: int) -> int:
        skipped = sum(self.part(spans, part, parts) for part in range(parts))
        by_key = list(zip(*(self.part_prefixes(part, parts) for part in range(parts))))
        self._require_tokens([len(TokenFile(prefix)) for prefixes in by_key for prefix in prefixes], skipped)
        for prefixes, output in zip(by_key, self.outputs):
            merge(prefixes, output, piles=self.piles)
        return skipped


def main(argv: Sequence[str] | None = None) -> None:
    sections = (InputFlags, PreprocessFlags, TokenizerConfig, MegatronFlags)
    inputs, flags, config, old = parse_sections(argv, *sections, about=__doc__, abbreviations=True)
    part, parts = flags.part, flags.num_parts or 0
    if part is not None and part >= parts:
        raise UserError(f"--part {part} needs a --num-parts above it: parts count from 0.")
    if slashed := [key for key in inputs.json_keys if os.sep in key]:
        raise UserError(f"--json-keys {slashed[0]} cannot be part of a file's name. Rename that key in the input.")
    idle = {"log_interval": old.log_interval, "chunk_size": old.chunk_size, "vocab": config.vocab_file and old.vocab}
    config = replace(config, vocab_file=config.vocab_file or old.vocab)
    if unused := [*filter(idle.get, idle), *config.unread]:
        print(f"Ignored, with no effect on the output: {' '.join(map(option, unused))}", file=sys.stderr)
    spans = find_inputs(inputs)
    job = Job(flags, inputs, config, build_tokenizer(config))
    try:
        with tidy_on_termination():
            if part is not None:
                skipped, written = job.part(spans, part, parts), job.part_prefixes(part, parts)
            else:
                skipped, written = job.all_parts(spans, parts) if parts else job.whole(spans), job.outputs
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}. Check --output-prefix.") from None
    for prefix in written:
        print_counts(prefix)
    if inputs.skip_bad_lines:
        print(f"Skipped {skipped:,} bad lines.")
