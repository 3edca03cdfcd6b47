"""Our format. docs/checkpoints.md defines it; a change to what is written needs a new version (versions.py).

    checkpoint.json          version, run id, flags, progress, any adapters' base, and the other files' checksums
    pieces.json              how each logical tensor is cut among the files (cuts.py), and their headers' checksums
    rank_00000.safetensors   the pieces that one rank wrote, with their checksums in its header
    tokenizer/               the tokenizer's files

Nothing in it depends on the layout but where the pieces are cut.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron.atomic import write_durably
from megatron.checkpoint import cuts, files, indexes, tokenizer_files, versions
from megatron.checkpoint.cuts import Cut, Cuts, Run
from megatron.checkpoint.files import DTYPE_NAMES, PIECE_BYTES, Entry, checksum, reading
from megatron.checkpoint.indexes import INDEX, file_of, key_of
from megatron.checkpoint.pieces import Damaged, Shape, row_blocks
from megatron.checkpoint.source import Base, Source, Tensors, with_tuples
from megatron.parallel.shards import Shard

FORMAT = "megatron-domino"
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Outgoing:
    """A piece on its way to disk."""

    kind: str
    name: str
    shape: Shape  # of the logical tensor
    start: Shape
    entry: Entry


@dataclass(frozen=True)
class Written:
    """Some ranks' files: all that the rank which writes the manifest needs to know."""

    files: dict[int, tuple[int, str]]  # by rank, the size and the header's checksum
    cuts: Cuts

    @staticmethod
    def merged(parts: Sequence["Written"]) -> "Written":
        every = {rank: file for part in parts for rank, file in part.files.items()}
        return Written(every, cuts.merged(item for part in parts for item in part.cuts.items()))


@dataclass(frozen=True, kw_only=True)
class Description:
    """Everything in a checkpoint but its tensors."""

    run_id: str
    flags: dict[str, Any]
    progress: dict[str, Any] | None
    counters: dict[str, Any]
    data: dict[str, Any] | None
    tokenizer: Mapping[str, bytes]
    base: Base | None = None  # has the frozen weights, if the checkpoint leaves them out


def pieces_of_shards(state: Mapping[str, Iterable[Shard]]) -> list[Outgoing]:
    """What this rank writes: its primary shards, cut into blocks of rows."""
    out = []
    for kind, shards in state.items():
        for shard in (shard for shard in shards if shard.primary):
            for (first, *_), size in row_blocks(tuple(shard.tensor.shape), shard.dtype, PIECE_BYTES):
                start, rows = (shard.start[0] + first, *shard.start[1:]), slice(first, first + size[0])
                entry = Entry(key_of(kind, shard.name, start), size, shard.dtype, partial(shard.read, rows))
                out.append(Outgoing(kind, shard.name, shard.shape, start, entry))
    return out


def pieces_of_stored(tensors: Tensors) -> list[Outgoing]:
    """Another checkpoint's tensors, to be read one at a time as they are written."""
    out = []
    held: dict[tuple[str, str], Tensor] = {}

    def block(kind: str, name: str, start: Shape, size: Shape) -> Tensor:
        if (kind, name) not in held:
            held.clear()
            held[kind, name] = tensors[kind][name].read()
        return held[kind, name].narrow(0, start[0], size[0])

    for kind, named in tensors.items():
        for name, stored in named.items():
            for start, size in row_blocks(stored.shape, stored.dtype, PIECE_BYTES):
                entry = Entry(key_of(kind, name, start), size, stored.dtype, partial(block, kind, name, start, size))
                out.append(Outgoing(kind, name, stored.shape, start, entry))
    return out


def write_rank(folder: Path, rank: int, pieces: Sequence[Outgoing]) -> Written:
    path = folder / file_of(rank)
    header = files.write_tensors(path, [piece.entry for piece in pieces], checksums=True)
    parts = (
        ((p.kind, p.name), Cut(p.shape, DTYPE_NAMES[p.entry.dtype], (Run(p.start, p.entry.shape, rank),)))
        for p in pieces
    )
    return Written({rank: (path.stat().st_size, checksum(header))}, cuts.merged(parts))


def write_manifest(folder: Path, written: Sequence[Written], description: Description) -> None:
    """Completes a folder that holds every rank's file."""
    whole, numbers = Written.merged(written), dict[Cut, int]()
    tensors: dict[str, dict[str, int]] = {}
    for (kind, name), cut in whole.cuts.items():
        tensors.setdefault(kind, {})[name] = numbers.setdefault(cut, len(numbers))
    by_rank = {str(rank): file for rank, file in whole.files.items()}
    index = _canonical({"tensors": tensors, "cuts": [cut.to_json() for cut in numbers], "files": by_rank})
    write_durably(folder / INDEX, index)
    tokenizer_files.write(folder / tokenizer_files.FOLDER, description.tokenizer)
    manifest = {
        "format": FORMAT,
        **versions.version_keys(description.flags),
        "run_id": description.run_id,
        "progress": description.progress,
        "counters": description.counters,
        "data": description.data,
        "flags": description.flags,
        "tokenizer_xxh3_64": {name: checksum(content) for name, content in description.tokenizer.items()},
        "pieces_xxh3_64": checksum(index),
    }
    if description.base:
        manifest["base"] = description.base._asdict()
    manifest = json.loads(json.dumps(manifest))  # as a reader will see it: every key is a string
    manifest["xxh3_64"] = checksum(_canonical(manifest))
    write_durably(folder / MANIFEST, json.dumps(manifest, indent=1).encode() + b"\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = files.read_json(path)
    if manifest.get("format") != FORMAT or not isinstance(manifest.get("version"), int):
        raise Damaged(f"{path} is damaged: it does not start with our format's name and version.")
    versions.check_version(path, manifest["version"])
    if manifest.pop("xxh3_64", None) != checksum(_canonical(manifest)):
        raise Damaged(f"{path} is damaged or was edited: its checksum does not match.")
    return manifest


def open_native(folder: Path) -> Source:
    manifest = read_manifest(folder)
    versions.check_needs(folder / MANIFEST, manifest)
    index = partial(_read_index, folder, manifest)
    listed = manifest["version"] == 1

    def tensors() -> Tensors:
        if listed:
            return indexes.listed_tensors(folder, index(), manifest["files"])
        return indexes.Index(folder, index()).tensors()

    return Source(
        path=folder,
        format="native",
        flags=tokenizer_files.relocated(with_tuples(manifest["flags"]), folder / tokenizer_files.FOLDER),
        index=tensors,
        check_files=lambda: None if listed else indexes.Index(folder, index()).check_files(),
        fingerprint=manifest["pieces_xxh3_64"],
        progress=manifest["progress"],
        counters=manifest["counters"],
        data=manifest["data"],
        run_id=manifest["run_id"],
        tokenizer_name=manifest["flags"].get("tokenizer_model"),
        base=Base(**manifest["base"]) if "base" in manifest else None,
    )


def _read_index(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    for name, wanted in manifest["tokenizer_xxh3_64"].items():
        with reading(path := folder / tokenizer_files.FOLDER / name):
            content = path.read_bytes()
        if checksum(content) != wanted:
            raise Damaged(f"{path} is damaged: its checksum does not match.")
    index = files.read_json(folder / INDEX)
    if checksum(_canonical(index)) != manifest["pieces_xxh3_64"]:
        raise Damaged(f"{folder / INDEX} is damaged: its checksum does not match.")
    return index


def _canonical(value: Any) -> bytes:
    """Checksums cover values, not spacing, so a copy with other line ends still opens."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
