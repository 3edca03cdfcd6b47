"""Megatron's `torch_dist` checkpoints: whole tensors in chunks, with layers and experts stacked on leading dims.

PyTorch's own loader unpickles `.metadata` without restriction and needs Megatron's classes, so the index is read here.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.files import reading
from megatron.checkpoint.megatron_lm.args import megatron_source, note_router_bias
from megatron.checkpoint.megatron_lm.names import ROUTER_BIAS, renamed, unfused
from megatron.checkpoint.pickles import read_archive, read_pickle
from megatron.checkpoint.pieces import Damaged, Piece, Shape, Stored
from megatron.checkpoint.source import Source, Tensors

METADATA = ".metadata"
OPTIMIZER = re.compile(r"(?:chained_\d+\.)?optimizer\.(?:state\.(\w+)\.(.+))?")
KINDS = {
    "exp_avg": "exp_avg",
    "exp_avg_sq": "exp_avg_sq",
    "momentum_buffer": "momentum",
    "fp32_param": "master",
    "param": "master",
}
Place = tuple[Path, int, int]  # a chunk's file, offset and length


def open_torch_dist(folder: Path) -> Source:
    metadata = read_pickle(folder / METADATA)
    with reading(folder / METADATA):
        places = {
            (index.fqn, tuple(vars(index).get("offset") or ())): (folder / at.relative_path, at.offset, at.length)
            for index, at in metadata.storage_data.items()
        }
    place = places.get(("common_state/shard_0_1", ()))
    common = read_archive(*place)[0] if place else read_archive(folder / "common.pt")
    stacked = cache(partial(_stacked, folder, metadata, places))
    source = megatron_source(folder, common, True, lambda: _index(folder, stacked(), source))

    def router_biases() -> Iterator[Stored]:
        yield from (stored for name, stored in stacked()["weight"].items() if name.endswith(ROUTER_BIAS))

    note_router_bias(source, router_biases())
    return source


def _stacked(folder: Path, metadata: Any, places: dict[tuple[str, Shape], Place]) -> Tensors:
    """Returns the stored tensors, by Megatron's names."""
    ends: dict[Path, int] = defaultdict(int)
    for path, offset, length in places.values():
        ends[path] = max(ends[path], offset + length)
    for path, end in ends.items():
        with reading(path):
            if path.stat().st_size < end:
                raise Damaged(f"{path} is cut short: it has {path.stat().st_size} bytes of {end}.")

    total = sum(ends.values())
    stacked: Tensors = defaultdict(dict)
    with reading(folder / METADATA):
        for name, entry in metadata.state_dict_metadata.items():
            kind, owner = "weight", name
            if state := OPTIMIZER.match(name):
                kind, owner = KINDS.get(state[1], ""), state[2]
            if not kind or not hasattr(entry, "chunks") or "_extra_state" in name:
                continue
            pieces = [
                Piece(c.offsets, c.sizes, partial(_chunk, places[name, c.offsets], c.sizes)) for c in entry.chunks
            ]
            properties = entry.properties
            dtype = properties.inert_state[0] if properties.inert_state else properties.dtype
            stacked[kind][owner] = Stored(entry.size, dtype, pieces).checked(name, total)
    return stacked


def _index(folder: Path, stacked: Tensors, source: Source) -> Tensors:
    tensors: Tensors = {}
    for kind, named in stacked.items():
        tensors[kind] = {}
        for name, stored in named.items():
            weight = stacked["weight"].get(name, stored)
            if len(stored.shape) == len(weight.shape) + 1:
                stored = _unflattened(stored, weight.shape)
            for single, part in _unstacked(name, stored):
                tensors[kind] |= unfused(renamed(single, source), [part], source)
    return tensors


def _chunk(place: Place, size: Shape) -> Tensor:
    stored = read_archive(*place)
    if not isinstance(stored, Stored) or math.prod(stored.shape) != math.prod(size):
        raise Damaged(f"{place[0]} is damaged: byte {place[1]} does not start a tensor of shape {list(size)}.")
    return next(iter(stored.pieces)).blob().reshape(size)


def _unstacked(name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
    if re.match(r"decoder\.layers\.\D", name):
        for layer, part in enumerate(stored.unstack()):
            yield from _unstacked(name.replace("layers.", f"layers.{layer}.", 1), part)
    elif ".experts.experts." in name:
        for expert, part in enumerate(stored.unstack()):
            yield name.replace(".experts.experts.", f".experts.{expert}."), part
    else:
        yield name, stored


def _unflattened(flat: Stored, shape: Shape) -> Stored:
    """Megatron Core 0.13's distributed optimizer cuts a tensor into a grid of cells, and stores each cell flat.

    The stored shape is the grid's, then the length of a cell. Data-parallel ranks each write a run of a cell.
    """
    cell = tuple(size // count for size, count in zip(shape, flat.shape))
    runs: dict[Shape, list[Piece]] = defaultdict(list)
    for piece in sorted(flat.pieces, key=lambda piece: piece.start):
        runs[piece.start[:-1]].append(piece)

    def read(parts: list[Piece]) -> Tensor:
        return torch.cat([part.blob().reshape(-1) for part in parts]).view(cell)

    whole = {at: parts for at, parts in runs.items() if sum(part.size[-1] for part in parts) == math.prod(cell)}
    pieces = [Piece(tuple(i * n for i, n in zip(at, cell)), cell, partial(read, parts)) for at, parts in whole.items()]
    return Stored(shape, flat.dtype, pieces)
