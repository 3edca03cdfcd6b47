"""Streams the records of input files in chunks of bounded size, each record with its line or row number.

JSON lines are handed on unparsed, so that the one reading process does little and the workers do the rest.
"""

import io
import json
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from tqdm import tqdm

from megatron.data.descriptors import ByteRange
from megatron.errors import UserError
from megatron.preprocess.inputs import InputFlags, Span, format_of, is_compressed

CHUNK = 1 << 18  # characters
JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:.*\}\s*')
NOT_BLANK = re.compile(r"[^ \t\n\ufeff]")


@dataclass(frozen=True)
class Parsed:
    value: Any


@dataclass(frozen=True)
class Broken:
    reason: str


Record = str | Parsed | Broken  # a string is a line of JSON
Row = tuple[int, Record, int]  # number, record, size
Chunk = list[Row]
Rows = Iterator[Row]


def object_of(record: Record) -> dict[str, Any]:
    """Returns the record's fields. A ValueError says what is wrong with it."""
    if isinstance(record, Broken):
        raise ValueError(record.reason)
    try:
        value = json.loads(record) if isinstance(record, str) else record.value
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg}, column {error.colno}); a line must be one whole object"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"a JSON object is needed, not {json.dumps(value)[:40]}")
    return value


def texts_of(record: Record, keys: Sequence[str]) -> list[list[str]]:
    """Each key's sequences: one for a string, several for a list. A ValueError says what is wrong with the record."""
    value, found = object_of(record), []
    for key in keys:
        if key not in value:
            raise ValueError(f"there is no key {key!r}, only {str(list(value))[:200]}; see --json-keys")
        texts = value[key] if isinstance(value[key], list) else [value[key]]
        for text in texts:
            if not isinstance(text, str):
                raise ValueError(
                    f"{key!r} must be a string or a list of strings, not {json.dumps(text, default=str)[:40]}"
                )
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"{key!r} holds half a character, {text[error.start]!a}") from None
        found.append(texts)
    return found


class BadLines:
    """Refuses the first bad record, or under `--skip-bad-lines` counts them all and names a few."""

    def __init__(self, flags: InputFlags) -> None:
        self.skip, self.count = flags.skip_bad_lines, 0

    def add(self, span: Span, number: int, reason: str) -> None:
        if not self.skip:
            raise UserError(f"{span.place(number)}: {reason}. Fix it, or pass --skip-bad-lines.")
        self.count += 1
        if self.count <= 5:
            tqdm.write(f"Skipped {span.place(number)}: {reason}.", file=sys.stderr)


def read_chunks(spans: Sequence[Span], flags: InputFlags) -> Generator[tuple[Span, Chunk], None, None]:
    """Shows progress by the bytes read from disk."""
    pace = 0.2 if sys.stderr.isatty() else 30
    with tqdm(total=sum(span.size for span in spans), unit="B", unit_scale=True, delay=2, mininterval=pace) as bar:
        for span in spans:
            done = bar.n
            with _reading(span, flags), open(span.path, "rb") as file:
                chunk: Chunk = []
                held = 0
                for number, record, size in _rows(file, span, flags):
                    if isinstance(record, Broken) and not flags.skip_bad_lines:
                        BadLines(flags).add(span, number, record.reason)  # raises at once: the document may never end
                    chunk.append((number, record, size))
                    held += size + 16
                    if held >= CHUNK:
                        yield span, chunk
                        chunk, held = [], 0
                        bar.update(max(0, done + file.tell() - span.start - bar.n) if file.seekable() else 0)
                yield span, chunk
            bar.update(done + span.size - bar.n)


@contextmanager
def _reading(span: Span, flags: InputFlags) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except UnicodeError as error:
        if span.format == "parquet":
            raise UserError(
                f"{span.path} holds a string that is not UTF-8, as Parquet needs. Write it again."
            ) from None
        nul = error.args == ("NUL",)
        cause = " (it holds NUL bytes; if they are strays, remove them)" if nul else ""
        raise UserError(
            f"{span.path} is not {flags.encoding} text{cause}. "
            "Name its encoding with --encoding (such as utf-16, cp1252 "
            "or gb18030), or save it as UTF-8."
        ) from None
    except MemoryError:
        raise UserError(
            f"Memory ran out while {span.path} was read. Give the job more, or lower --max-document-chars."
        ) from None
    except Exception as error:  # each decompressor, and Arrow, has exceptions of its own
        raise UserError(f"Cannot read {span.path}: {error}. If it is damaged or cut short, copy it again.") from None


def _unpacked(file: io.BufferedReader, span: Span) -> Any:
    if span.stop is not None:
        return ByteRange(file, span.start, span.stop - span.start)
    if not is_compressed(span.path, file.peek()):
        return file
    try:
        from xopen import xopen

        return xopen(file, "rb", threads=0)
    except ImportError:
        raise UserError(f"{span.path} is compressed, which needs xopen: pip install 'xopen[zstd]'.") from None


def _rows(file: io.BufferedReader, span: Span, flags: InputFlags) -> Rows:
    if span.format == "parquet":
        yield from _parquet(file, span, flags)
        return
    with io.TextIOWrapper(_unpacked(file, span), flags.encoding) as text:
        if span.format == "text":
            yield from _plain(_lines(text, "", flags), span, flags)
        elif re.match(r"\ufeff?\s*\[\s*([{\]]|$)", head := text.read(4096)) and span.stop is None:
            yield from _array(text, head, span, flags)
        else:
            yield from _json_lines(_lines(text, head, flags), span, flags)


def _json_lines(lines: Iterator[tuple[int, str | None]], span: Span, flags: InputFlags) -> Rows:
    may_be_text = flags.input_format is None and format_of(span.path) is None and span.start == 0
    for number, line in lines:
        if line is None:
            yield number, _too_long(flags), 0
        elif may_be_text and line.strip() and not line.lstrip().startswith("{"):
            reason = (
                "this is no JSON object, and only .txt and .text files are taken for plain text. If this one is text, "
                "pass --input-format text, with --text-documents file to keep each file whole"
            )
            if not flags.skip_bad_lines:
                raise UserError(f"{span.place(number)}: {reason}. If it is JSON, fix the line.")
            yield number, Broken(reason), 0
        elif line.strip():
            yield number, line, len(line)
        may_be_text &= line is not None and not line.strip()


def _too_long(flags: InputFlags) -> Broken:
    return Broken(f"the document is over the limit of {flags.max_document_chars:,} characters (--max-document-chars)")


def _checked(text: str) -> str:
    # UTF-16 without a byte-order mark can be valid UTF-8, with a NUL beside every letter.
    if "\0" in text:
        raise UnicodeError("NUL")
    return text


def _lines(text: io.TextIOWrapper, head: str, flags: InputFlags) -> Iterator[tuple[int, str | None]]:
    """Numbered lines without their ends. A line past the limit is None, and is given up as soon as that is known."""
    limit, number = flags.max_document_chars, 0
    pending: list[str] = []
    held = 0
    while block := _checked(head or text.read(CHUNK)):
        head = ""
        *ended, rest = block.split("\n")
        for piece in ended:
            number += 1
            if held <= limit:
                # Files that were joined with `cat` have byte-order marks in the middle.
                yield number, "".join([*pending, piece]).removeprefix("\ufeff") if held + len(piece) <= limit else None
            pending, held = [], 0
        if held <= limit:
            pending.append(rest)
            held += len(rest)
            if held > limit:
                yield number + 1, None
    if 0 < held <= limit:
        yield number + 1, "".join(pending).removeprefix("\ufeff")


def _plain(lines: Iterator[tuple[int, str | None]], span: Span, flags: InputFlags) -> Rows:
    """Documents of plain text. Blank lines at a document's ends are not part of it."""
    if len(flags.json_keys) > 1:
        raise UserError(f"{span.path} is plain text, which has no keys. Give --json-keys one name at most.")
    limit, unit = flags.max_document_chars, flags.text_documents
    held: list[str] = []
    first = size = 0
    may_be_json = flags.input_format is None and span.start == 0

    def document() -> Rows:
        if held and size <= limit + 1:
            while not held[-1].strip():
                held.pop()
            yield first, Parsed({flags.json_keys[0]: "\n".join(held)}), size

    for number, line in lines:
        blank = line is not None and not line.strip()
        if may_be_json and line and JSON_OBJECT.fullmatch(line):
            raise UserError(f"{span.path} is named like plain text but begins like JSON. Pass --input-format.")
        may_be_json &= blank
        if size <= limit + 1 and (size or not blank) and not (blank and unit == "paragraph"):
            first = first if size else number
            held.append(line or "")
            size += limit + 2 if line is None else len(line) + 1
            if size > limit + 1:
                yield first, _too_long(flags), 0
        if unit == "line" or (unit == "paragraph" and blank):
            yield from document()
            held, size = [], 0
    yield from document()


def _array(text: io.TextIOWrapper, head: str, span: Span, flags: InputFlags) -> Rows:
    """The items of one JSON array, holding one at a time. After a syntax error there is no next item to skip to."""
    decoder = json.JSONDecoder()
    buffer, at, line = _checked(head), 0, 1

    def refill() -> bool:
        nonlocal buffer, at
        more = _checked(text.read(max(CHUNK, len(buffer) - at)))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    def advance(to: int) -> None:
        nonlocal at, line
        at, line = to, line + buffer.count("\n", at, to)

    def peek() -> str:
        while not (match := NOT_BLANK.search(buffer, at)):
            advance(len(buffer))
            if not refill():
                return ""
        advance(match.start())
        return match.group()

    def refusal(reason: str) -> UserError:
        return UserError(f"{span.place(line)}: {reason}. Fix it; a broken JSON array cannot be read past the fault.")

    separator = peek()
    while separator != "]":
        advance(at + 1)
        if peek() == "]" and separator == "[":
            break
        while True:
            try:
                value, end = decoder.raw_decode(buffer, at)
                break
            except RecursionError:
                raise refusal("the JSON is nested too deeply") from None
            except json.JSONDecodeError as error:
                cut_short, offset = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16, error.pos - at
                if cut_short and len(buffer) - at > flags.max_document_chars:
                    raise refusal(_too_long(flags).reason) from None
                if not cut_short or not refill():
                    advance(at + offset)
                    raise refusal(f"not valid JSON ({error.msg})") from None
        yield line, Parsed(value) if end - at <= flags.max_document_chars else _too_long(flags), end - at
        advance(end)
        if (separator := peek()) not in (",", "]"):
            raise refusal("the array lacks a comma or its closing bracket")
    advance(at + 1)
    if peek():
        raise refusal("there is more text after the array")


def _parquet(file: BinaryIO, span: Span, flags: InputFlags) -> Rows:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{span.path} needs pyarrow: pip install 'megatron-domino[parquet]'.") from None

    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns = table.schema_arrow.names
    if missing := [key for key in flags.json_keys if key not in columns]:
        raise UserError(f"{span.path} has no column {missing[0]!r}, only {columns}. Name one with --json-keys.")
    number = 0
    for batch in table.iter_batches(128, columns=list(flags.json_keys) or None, use_threads=False):
        for row in batch.to_pylist():
            number += 1
            row, size = {key: _without_null_fields(value) for key, value in row.items()}, _characters(row)
            yield number, Parsed(row) if size <= flags.max_document_chars else _too_long(flags), size


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _without_null_fields(value: Any) -> Any:
    """Parquet gives each of a column's objects every field that any of them has, as a null."""
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    return [_without_null_fields(item) for item in value] if isinstance(value, list) else value
