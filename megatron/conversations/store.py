"""Tokenises a dataset once, into one file of a cache, and reads examples from there. Nothing is held in memory.

The file has all examples' tokens, then an index with a row for each example, and then a footer. A token is 32 bits,
whose highest says that it is trained. The file appears whole, so whoever misses it builds it, with no lock.
"""

import hashlib
import json
import os
import shutil
import struct
import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from megatron.atomic import creating, drafts_in, remove
from megatron.config.data import ChatConfig
from megatron.conversations.chat import Chat
from megatron.conversations.formats import conversation_of
from megatron.data.cache import user_cache
from megatron.data.descriptors import mapped
from megatron.errors import UserError, explaining
from megatron.preprocess.encoding import in_workers, usable_cores
from megatron.preprocess.inputs import InputFlags, Span, find_inputs
from megatron.preprocess.records import BadLines, Chunk, object_of, read_chunks

FORMAT = 1
FOLDER = ".conversation-cache"  # hidden, so that a glob or a folder of data does not include it
TRAINED = np.uint32(1 << 31)
# `first` is the place of the example's first trained token, or 0 if it has none.
INDEX = np.dtype([("start", "<i8"), ("length", "<i4"), ("first", "<i4"), ("checksum", "<u4")])
FOOTER = struct.Struct("<qqq16s")  # the tokens, the examples, the bad lines that were skipped, and the index's checksum
MOST_WORKERS = 32  # by default. One process reads the files, and cannot feed more.


class Encoded(NamedTuple):
    tokens: bytes
    rows: np.ndarray  # of the index, counted from the start of `tokens`
    bad: list[tuple[int, str]]  # line numbers and reasons


class Store:
    """The examples of one path in the data flags: a file, a glob or a folder."""

    def __init__(self, name: str, origin: str, chat: Chat, flags: ChatConfig, cache_folder: str | None) -> None:
        """`origin` is the flag that gave `name`."""
        self.name, self._chat, self._flags = name, chat, flags
        inputs = InputFlags(
            input=(name,),
            json_keys=(),
            encoding=flags.encoding,
            skip_bad_lines=flags.skip_bad_lines,
            max_document_chars=flags.max_document_chars,
        )
        if problems := inputs.problems():
            raise UserError(problems[0])
        if os.path.isfile(f"{name}.idx") and not os.path.exists(name):
            raise UserError(f"{origin} {name} is tokenised text, and --sft reads conversations. Name their file.")
        spans = [
            replace(span, format="json") if span.format == "text" else span for span in find_inputs(inputs, origin)
        ]
        if odd := [span.path for span in spans if not span.path.is_file()]:
            raise UserError(f"{origin} {odd[0]} is no ordinary file, and every rank must read it. Save it to a file.")

        entry = self._entry_name(spans)
        folders = [Path(cache_folder)] if cache_folder else [spans[0].path.parent / FOLDER, user_cache() / FOLDER]
        if any(self._open(folder / entry) for folder in folders):
            return
        path = next((folder for folder in folders if _can_write(folder)), folders[0]) / entry
        with explaining(f"Cannot keep the tokens of {name} in {path.parent}", "Name a folder with --data-cache-path."):
            try:
                with creating(path) as draft, open(draft, "wb", opener=_private) as file:
                    self._write(file, spans, replace(inputs, input_format="json"), path.parent)
            except FileNotFoundError:
                if not path.exists():  # or else another job has finished first, and removed our draft
                    raise
        remove(drafts_in(path.parent).get(entry, ()))
        if not self._open(path):
            raise UserError(f"{path} could not be read back. Check its disk, or pass another --data-cache-path.")

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns an example's ids, and for each whether it is trained."""
        start, length, _, checksum = self.index[number].tolist()
        tokens = self._tokens[start : start + length]
        if xxhash.xxh32_intdigest(tokens.tobytes()) != checksum:
            raise UserError(f"The cached tokens of {self.name} are damaged. Remove {self.path}, and start again.")
        return (tokens & ~TRAINED).astype(np.int64), tokens >= TRAINED

    def _entry_name(self, spans: Sequence[Span]) -> str:
        """A copy can keep a file's size and its time of modification, but not its time of change."""
        stats = [(os.path.realpath(span.path), span.path.stat()) for span in spans]
        files = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
        reading = self._flags.encoding, self._flags.skip_bad_lines, self._flags.max_document_chars
        key = json.dumps([FORMAT, os.getuid(), files, reading, self._chat.identity])
        return hashlib.sha256(key.encode()).hexdigest()[:32] + ".tokens"

    def _open(self, path: Path) -> bool:
        """Says whether the entry is there and whole. A damaged one is removed."""
        try:
            with open(path, "rb") as file:
                view = mapped(file) if path.stat().st_size >= FOOTER.size else memoryview(b"")
        except OSError:
            return False
        with suppress(struct.error):
            tokens, examples, self.skipped, checksum = FOOTER.unpack(view[-FOOTER.size :])
            index = view[4 * tokens : -FOOTER.size]
            if len(index) == examples * INDEX.itemsize and xxhash.xxh3_128_digest(index) == checksum:
                self._tokens, self.index = np.frombuffer(view, "<u4", tokens), np.frombuffer(index, INDEX)
                self.path, self.identity = path, checksum.hex()
                return True
        remove([path])
        return False

    def _write(self, file: BinaryIO, spans: Sequence[Span], inputs: InputFlags, folder: Path) -> None:
        bad, checksum, tokens, examples = BadLines(inputs), xxhash.xxh3_128(), 0, 0
        print(f"Tokenising {self.name} into {folder}", file=sys.stderr, flush=True)
        with (
            tempfile.TemporaryFile(dir=folder) as index,
            closing(read_chunks(spans, inputs)) as chunks,
            closing(self._encoded(chunks)) as results,
        ):
            for span, encoded in results:
                for number, reason in encoded.bad:
                    bad.add(span, number, reason)
                encoded.rows["start"] += tokens
                file.write(encoded.tokens)
                index.write(rows := encoded.rows.tobytes())
                checksum.update(rows)
                tokens, examples = tokens + len(encoded.tokens) // 4, examples + len(encoded.rows)
            if not examples:
                skipped = f", only {bad.count:,} bad lines" if bad.count else ""
                raise UserError(f"{self.name} holds no conversation{skipped}. Check the file.")
            index.seek(0)
            shutil.copyfileobj(index, file)
        file.write(FOOTER.pack(tokens, examples, bad.count, checksum.digest()))

    def _encoded(self, chunks: Iterator[tuple[Span, Chunk]]) -> Generator[tuple[Span, Encoded], None, None]:
        """Workers are forked, as a DataLoader's are: a spawned one would run the user's training script again."""
        global _workers_chat
        _workers_chat = self._chat
        workers, first = self._flags.workers or min(usable_cores(), MOST_WORKERS), list(islice(chunks, 2))
        if workers > 1 and len(first) > 1:
            yield from in_workers(chain(first, chunks), _encode, workers, "fork")
        else:
            yield from ((span, _encode(chunk)) for span, chunk in chain(first, chunks))


_workers_chat: Chat  # which they inherit, since a compiled template cannot be pickled


def _encode(chunk: Chunk) -> Encoded:
    chat, tokens, rows, bad = _workers_chat, bytearray(), [], []
    for number, record, _ in chunk:
        try:
            whole = conversation_of(object_of(record))
            conversations = whole.cut_at_system_messages() if chat.settings.megatron_format else [whole]
            examples = [chat.example(conversation) for conversation in conversations]
        except ValueError as error:
            bad.append((number, str(error)))
            continue
        for ids, trained in examples:
            content = np.where(trained, ids | TRAINED, ids).astype("<u4").tobytes()
            first = trained.argmax() if trained.any() else 0
            rows.append((len(tokens) // 4, len(ids), first, xxhash.xxh32_intdigest(content)))
            tokens += content
    return Encoded(bytes(tokens), np.array(rows, INDEX), bad)


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def _private(path: str, flags: int) -> int:
    """The tokens can be read as text again, so only their owner may read them."""
    return os.open(path, flags, 0o600)
