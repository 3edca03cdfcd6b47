"""Reads the tensors of a checkpoint of ours, by the `pieces.json` of each version of the format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint import files
from megatron.checkpoint.cuts import Cut
from megatron.checkpoint.files import OWN_DTYPES, checksum, reading
from megatron.checkpoint.pieces import ByRows, Damaged, Piece, Shape, Stored
from megatron.checkpoint.source import Tensors

INDEX = "pieces.json"


def file_of(rank: int | str) -> str:
    return f"rank_{int(rank):05d}.safetensors"


def key_of(kind: str, name: str, start: Shape) -> str:
    return f"{kind}/{name}@{','.join(map(str, start))}"


def check_size(path: Path, size: int) -> None:
    with reading(path):
        found = path.stat().st_size
    if found != size:
        raise Damaged(f"{path} is damaged: it has {found} bytes, and was written with {size}.")


class Index:
    """A rank works out the pieces that it needs from the runs, and touches only the files that hold them."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder, self._index, self.header = folder, index, cache(self._header)

    def tensors(self) -> Tensors:
        with reading(self.folder / INDEX):
            total = sum(size for size, _ in self._index["files"].values())
            cuts = [Cut.from_json(record, total) for record in self._index["cuts"]]
            return {
                kind: {name: self._stored(kind, name, cuts[number]) for name, number in named.items()}
                for kind, named in self._index["tensors"].items()
            }

    def check_files(self) -> None:
        with reading(self.folder / INDEX):
            for rank, (size, _) in self._index["files"].items():
                check_size(self.folder / file_of(rank), size)

    def _stored(self, kind: str, name: str, cut: Cut) -> Stored:
        dtype = OWN_DTYPES[cut.dtype]

        def over(first: int, stop: int) -> Iterator[Piece]:
            for run in cut.runs:
                for start, rank in run.over(first, stop):
                    blob = _Blob(self, rank, key_of(kind, name, start), run.size, dtype)
                    yield Piece(start, run.size, blob, read_into=blob)

        return Stored(cut.shape, dtype, ByRows(over, cut.shape[0]))

    def _header(self, rank: int) -> dict[str, tuple[int, str]]:
        """Each key's offset and checksum."""
        with reading(self.folder / INDEX):
            path, (size, wanted) = self.folder / file_of(rank), self._index["files"][str(rank)]
        check_size(path, size)
        with reading(path), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size, files.HEADER_BYTES) or checksum(text := file.read(length)) != wanted:
                raise Damaged(f"{path} is damaged, or is another checkpoint's: its header's checksum does not match.")
            header = json.loads(text)
            sums = header.pop("__metadata__")
            return {key: (8 + length + record["data_offsets"][0], sums[key]) for key, record in header.items()}


@dataclass(frozen=True)
class _Blob:
    """One stored piece. It equals any other of the same piece, so that `fill` reads that once."""

    source: Index
    rank: int
    key: str
    size: Shape
    dtype: torch.dtype

    def __call__(self, into: Tensor | None = None) -> Tensor:
        with reading(path := self.source.folder / file_of(self.rank)):
            offset, wanted = self.source.header(self.rank)[self.key]
        return _read(path, self.key, offset, self.size, self.dtype, wanted, into)


def listed_tensors(folder: Path, index: dict[str, Any], sizes: dict[str, int]) -> Tensors:
    """Reads the index of version 1, which lists every piece."""
    for name, size in sizes.items():
        check_size(folder / name, size)
    total, header = sum(sizes.values()), cache(files.read_header)

    def read(kind: str, name: str, dtype: torch.dtype, record: dict[str, Any], into: Tensor | None = None) -> Tensor:
        with reading(folder / INDEX):
            path, key, wanted = folder / record["file"], key_of(kind, name, record["start"]), record["xxh3_64"]
        with reading(path):
            return _read(path, key, header(path)[key][2], tuple(record["size"]), dtype, wanted, into)

    def stored(kind: str, name: str, tensor: dict[str, Any]) -> Stored:
        dtype = OWN_DTYPES[tensor["dtype"]]
        readers = [(record, partial(read, kind, name, dtype, record)) for record in tensor["pieces"]]
        pieces = [Piece(tuple(r["start"]), tuple(r["size"]), reader, read_into=reader) for r, reader in readers]
        return Stored(tuple(tensor["shape"]), dtype, pieces).checked(name, total)

    return {kind: {name: stored(kind, name, tensor) for name, tensor in named.items()} for kind, named in index.items()}


def _read(path: Path, key: str, at: int, size: Shape, dtype: torch.dtype, wanted: str, into: Tensor | None) -> Tensor:
    values = files.read_tensor(path, at, size, dtype, into)
    if checksum(files.bytes_of(values)) != wanted:
        raise Damaged(f"{path} is damaged: the checksum of {key} does not match.")
    return values
