"""Finds the text files that `--input` names, and cuts them into parts for a job array.

The files, in order, count as one run of bytes, and each part takes an equal stretch. A plain file of lines is cut at
the next line end; any other goes whole to the part that holds its middle. Parts joined in order are the whole input.
"""

import codecs
import glob
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from megatron.config.flag import flag
from megatron.errors import UserError, explaining

Format = Literal["json", "text", "parquet"]
COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
SIGNATURES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ\0")  # how those begin
FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".json": "json",
    ".ndjson": "json",
    ".txt": "text",
    ".text": "text",
    ".parquet": "parquet",
}


@dataclass(frozen=True, kw_only=True)
class InputFlags:
    """Input"""

    input: tuple[str, ...] = flag(help="Files, globs or folders: JSON Lines, JSON arrays, text or Parquet; .gz, .zst.")
    json_keys: tuple[str, ...] = flag(("text",), "Keys, or Parquet columns, that hold the text.")
    input_format: Format | None = flag(None, "Default: by extension, and json for an unknown one.")
    text_documents: Literal["line", "paragraph", "file"] = flag("line", "What one document is in a plain text file.")
    encoding: str = flag("utf-8", "Encoding of the input files.")
    skip_bad_lines: bool = flag(False, "Skip and count lines that are broken, too long or without the key.")
    max_document_chars: int = flag(2**26, "Longest document, in characters as its file has them.", least=1, most=2**30)

    @property
    def utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")

    def problems(self) -> list[str]:
        found = []
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, ValueError):
            found.append(f"--encoding {self.encoding} is unknown. Use a name such as utf-16, cp1252 or gb18030.")
        if len(set(self.json_keys)) < len(self.json_keys):
            found.append("--json-keys names a key twice; give each once.")
        return found


@dataclass(frozen=True)
class Span:
    """A file, or the whole lines between two of its bytes."""

    path: Path
    format: Format
    size: int
    start: int = 0
    stop: int | None = None

    @cached_property
    def _lines_before(self) -> int:
        """Counts the lines before `start`. It reads all of them, so only an error message asks."""
        if self.start == 0:
            return 0
        with open(self.path, "rb") as file:
            return sum(file.read(min(1 << 20, self.start - at)).count(b"\n") for at in range(0, self.start, 1 << 20))

    def place(self, number: int) -> str:
        """Line `number` of the span, counted from 1, as people would look it up."""
        return f"{self.path}, {'row' if self.format == 'parquet' else 'line'} {self._lines_before + number}"


def is_compressed(path: Path, head: bytes) -> bool:
    """Says whether a file is compressed, going by its first bytes too: a pipe has no extension, and a download may have
    lost it.
    """
    return path.suffix.lower() in COMPRESSED or head.startswith(SIGNATURES)


def format_of(path: Path) -> Format | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return FORMATS.get(name.suffix.lower())


def _in_folder(folder: Path, wanted: Format | None) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Fix it, or name the files.")

    files = []
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(root, name) for name in names if not name.startswith(".")]
    files.sort(key=str)
    kinds = (wanted, None) if wanted else set(FORMATS.values())
    if others := [path for path in files if format_of(path) not in kinds]:
        print(f"Left out {len(others):,} other files in {folder}, such as {others[0].name}.", file=sys.stderr)
    return [path for path in files if format_of(path) in kinds]


def find_inputs(flags: InputFlags, origin: str = "--input") -> list[Span]:
    """Returns the inputs in the order given.

    A glob's matches and a folder's files are sorted as strings, as Megatron's merge does.
    """
    paths: dict[str, Path] = {}
    for word in flags.input:
        matches = [word] if os.path.lexists(word) else sorted(glob.glob(os.path.expanduser(word), recursive=True))
        if not matches:
            raise UserError(f"{origin} {word} matches no file or folder. Check the path, and quote one with spaces.")
        found: list[Path] = []
        for match in map(Path, matches):
            found += _in_folder(match, flags.input_format) if match.is_dir() else [match]
        if not found:
            known = " ".join(FORMATS)
            fix = "pass --input-format" if origin == "--input" else "give the files themselves"
            raise UserError(f"{origin} {word} holds no file ending in {known}. For other names, {fix}.")
        # By real path: a link such as `latest`, beside the folder that it names, would double that text.
        if again := [path for path in found if paths.setdefault(os.path.realpath(path), path) is not path]:
            print(f"{origin} reaches {again[0]} more than once; each file is read once.", file=sys.stderr)
    try:
        return [Span(p, flags.input_format or format_of(p) or "json", p.stat().st_size) for p in paths.values()]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check {origin}.") from None


def _has_lines(span: Span, flags: InputFlags) -> bool:
    """Says whether every newline byte of the file ends a document."""
    with open(span.path, "rb") as file:
        head = file.read(4096)
    if not flags.utf8 or is_compressed(span.path, head) or span.format == "parquet":
        return False
    if span.format == "text":
        return flags.text_documents == "line"
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def _line_start(span: Span, at: int) -> int:
    """The first byte from `at` on that begins a line."""
    if not 0 < at < span.size:
        return min(max(at, 0), span.size)
    with open(span.path, "rb") as file:
        file.seek(at - 1)
        while (piece := file.readline(1 << 20)) and not piece.endswith(b"\n"):
            pass
        return file.tell()


def part_of(spans: Sequence[Span], flags: InputFlags, part: int, parts: int) -> list[Span]:
    if odd := [span.path for span in spans if not span.path.is_file()]:
        raise UserError(f"--num-parts needs ordinary files, and {odd[0]} is not one. Save it to a file first.")
    total = sum(span.size for span in spans)
    low, high = total * part // parts, total * (part + 1) // parts
    owned, at = [], 0
    for span in spans:
        if at < high and at + span.size > low:
            with explaining(f"Cannot read {span.path}", "Check --input."):
                if _has_lines(span, flags):
                    start, stop = _line_start(span, low - at), _line_start(span, high - at)
                    owned += [Span(span.path, span.format, stop - start, start, stop)] if stop > start else []
                elif low <= at + span.size // 2 < high:
                    owned.append(span)
        at += span.size
    return owned
