"""Reads Megatron's token files: `PREFIX.bin` holds the ids end to end, and `PREFIX.idx` says where each sequence is.

    MMIDIDX   magic, version, type, N, D; i32 lengths[N]; i64 byte offsets[N]; i64 document bounds[D]
    TNTIDX    magic, version, type, width, N, sizes, D; i64 dims[N+1], element offsets[N+1], sizes, bounds[D]

Opening takes the same time at any size: it checks the header and both ends. `verify` checks what lies between, and
runs when a sample index is built. Tokens are read with `pread`, not through a map: a page fault on a slow file system
would hold the interpreter's lock, and with it the thread that feeds the GPU.
"""

import hashlib
import os
import struct
from bisect import bisect_right
from functools import cached_property
from pathlib import Path

import numpy as np

from megatron.atomic import drafts_in
from megatron.data.descriptors import Reader, check_limits, mapped, same_file
from megatron.errors import UserError

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
OLD_MAGIC = b"TNTIDX\0\0"
OLD_HEADER = struct.Struct("<8s6Q")
TOKEN_TYPES = {
    code: np.dtype(name) for code, name in enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], start=1)
}
STRIDE = 1 << 20  # index entries handled at a time, which bounds memory at any file size


def pair(prefix: str | Path) -> tuple[Path, Path]:
    """A prefix may hold dots, so the extensions are appended."""
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


class TokenFile:
    """One `.bin`/`.idx` pair. `len` counts sequences; document d is sequences `bounds[d]` up to `bounds[d + 1]`."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = str(prefix)
        tokens, index = pair(prefix)
        try:
            with open(index, "rb") as file:
                self.index_stat = os.fstat(file.fileno())
                if self.index_stat.st_size < HEADER.size:
                    raise self._damaged("is shorter than a header")
                self._parse(mapped(file))
            self._tokens = Reader(tokens)
            if not same_file(self.index_stat, index.stat()):
                raise UserError(f"{index} was replaced while it was being opened. Start again.")
        except OSError as error:
            check_limits(error)
            raise UserError(
                f"Cannot read {error.filename or index}: {error.strerror}. {_advice(self.prefix)}"
            ) from None

        if len(self.bounds) == 0 or self.bounds[0] != 0 or self.bounds[-1] != len(self) or self.start(0) != 0:
            raise self._damaged("does not begin and end where its header says")
        expected, size = self.start(len(self)) * self.dtype.itemsize, self._tokens.stat.st_size
        if size != expected:
            cause = "is truncated" if size < expected else "belongs to another index"
            raise UserError(
                f"{tokens} {cause}: it has {size:,} bytes, and {index} describes {expected:,}. "
                "Copy both files again, or rerun preprocess_data.py."
            )
        self._end = self.start(len(self)) * self._unit  # the offset that would follow the last

    def _parse(self, view: memoryview) -> None:
        if view[: len(MAGIC)] == MAGIC:
            _, version, code, count, bounds = HEADER.unpack_from(view)
            lengths_at, length_type = HEADER.size, "<i4"
            offsets_at, bounds_at = HEADER.size + 4 * count, HEADER.size + 12 * count
            in_bytes = True
        elif view[: len(OLD_MAGIC)] == OLD_MAGIC and len(view) >= OLD_HEADER.size:
            _, version, code, _, count, sizes, bounds = OLD_HEADER.unpack_from(view)
            if sizes != count:
                raise self._damaged("holds items of several dimensions, not token sequences")
            offsets_at = OLD_HEADER.size + 8 * (count + 1)
            lengths_at, length_type = offsets_at + 8 * (count + 1), "<i8"
            bounds_at = lengths_at + 8 * count
            in_bytes = False
        else:
            raise self._damaged("is not a Megatron index")
        if version != 1 or code not in TOKEN_TYPES:
            raise self._damaged(f"has version {version} and token type {code}; we know version 1 and types 1 to 8")
        end = bounds_at + 8 * bounds
        if len(view) < end:
            raise self._damaged(f"is truncated: it has {len(view):,} bytes, and its header describes {end:,}")
        self.dtype = TOKEN_TYPES[code]
        self._unit = self.dtype.itemsize if in_bytes else 1
        self._offsets = np.frombuffer(view, "<i8", count, offsets_at)
        self.lengths = np.frombuffer(view, length_type, count, lengths_at)
        self.bounds = np.frombuffer(view, "<i8", bounds, bounds_at)
        self.modes = np.frombuffer(view, "i1", count, end) if len(view) == end + count else None

    def _damaged(self, what: str) -> UserError:
        return UserError(f"{self.prefix}.idx {what}. Copy it again, or rerun preprocess_data.py.")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        return self.read(self.start(sequence), self.length(sequence))

    @property
    def documents(self) -> int:
        return len(self.bounds) - 1

    def document_of(self, sequence: int) -> int:
        """Finds a sequence's document without `searchsorted`, which would copy the whole unaligned array."""
        return bisect_right(self.bounds, sequence) - 1

    def start(self, sequence: int) -> int:
        """The tokens before this sequence. `start(len(file))` is all of them."""
        if sequence < len(self):
            return int(self._offsets[sequence]) // self._unit
        return self.start(len(self) - 1) + int(self.lengths[-1]) if len(self) else 0

    def length(self, sequence: int) -> int:
        """Returns a sequence's length.

        It is checked against the offsets, since damage may have come after a cached sample index was built.
        """
        start, length = self._offsets.item(sequence), self.lengths.item(sequence)
        stop = self._offsets.item(sequence + 1) if sequence + 1 < self.lengths.size else self._end
        if not 0 <= start <= start + length * self._unit == stop <= self._end:
            raise self._damaged(f"is damaged: the length and offset of sequence {sequence} disagree")
        return length

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns `count` tokens from token `start` on, in the file's own type."""
        width = self.dtype.itemsize
        try:
            data = self._tokens.read(start * width, count * width)
        except OSError as error:
            check_limits(error)
            raise UserError(f"Cannot read {self.prefix}.bin: {error.strerror}. Check its file system.") from None
        if len(data) != count * width:
            raise UserError(f"{self.prefix}.bin became shorter while it was in use. Copy it again and restart.")
        tokens = np.frombuffer(data, self.dtype)
        if self.dtype.kind == "f" and not (np.isfinite(tokens) & (tokens == np.floor(tokens))).all():
            raise UserError(f"{self.prefix}.bin holds numbers that are not token ids. Rerun preprocess_data.py.")
        return tokens

    def verify(self) -> None:
        """Each sequence must start where the one before it ends, and the document bounds must not go back."""
        if self._fault:
            raise self._damaged(self._fault)

    @cached_property
    def _fault(self) -> str | None:
        for first in range(0, len(self), STRIDE):
            lengths = self.lengths[first : first + STRIDE].astype(np.int64)
            steps = np.diff(self._offsets[first : first + STRIDE + 1])
            wrong = lengths < 0
            wrong[: len(steps)] |= steps != lengths[: len(steps)] * self._unit
            if wrong.any():
                return f"is damaged: the length and offset of sequence {first + int(wrong.argmax())} disagree"
        for first in range(0, self.documents, STRIDE):
            bounds = self.bounds[first : first + STRIDE + 1]
            if (bounds[1:] < bounds[:-1]).any():
                return "is damaged: its document bounds are out of order"
        return None

    @property
    def probe(self) -> np.ndarray:
        """Sixteen evenly spaced stretches of tokens, the first and the last included; all of a small file."""
        total, stretch, places = self.start(len(self)), 1024, 16
        if total <= stretch * places:
            return self.read(0, total).astype(np.int64)
        starts = [(total - stretch) * place // (places - 1) for place in range(places)]
        return np.concatenate([self.read(start, stretch) for start in starts]).astype(np.int64)

    @cached_property
    def identity(self) -> str:
        """Names the content, from its counts and a sample, so it survives a move, a copy or another layout."""
        starts = [self.start(len(self) * place // 16) for place in range(17)]
        return hashlib.sha256(repr((len(self), starts)).encode() + self.probe.tobytes()).hexdigest()[:20]


def _advice(prefix: str) -> str:
    path = Path(prefix)
    if pair(prefix)[1].name in drafts_in(path.parent):
        return "A job is still writing this pair, or was killed before it had finished. Wait for it, or run it again."
    try:
        if path.is_dir():
            near = sorted(path.glob("*.idx"))
        else:
            stem = path.stem if path.suffix in (".bin", ".idx", ".json", ".jsonl") else path.name
            near = sorted(other for other in path.parent.glob("*.idx") if other.name.startswith(stem))
    except OSError:
        near = []
    guesses = [str(other)[:-4] for other in near if str(other)[:-4] != prefix]
    rule = "A data path names a .bin and an .idx file from preprocess_data.py, without the extension."
    return f"{rule} Did you mean {guesses[0]}?" if guesses else rule
