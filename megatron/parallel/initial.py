"""Initial values that depend on the seed and the logical name alone.

A logical matrix is drawn in tiles, each from a generator of its own, on the CPU and in fp32. A rank draws only the
tiles that touch its shard, and gets the numbers that one process would.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from megatron.parallel.shards import Shard
from megatron.spec.weights import Weight

_TILE_ROWS, _TILE_COLUMNS = 128, 512
_THREADS = 8  # drawing is slow, and a rank usually has about this many cores


def seed_from(*counters: object) -> int:
    """A seed for any tuple of numbers and names, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(counters).encode(), digest_size=8).digest(), "little") >> 1


def initialise(shards: Sequence[tuple[Shard, Weight]], seed: int) -> None:
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(lambda both: _fill(both[0], both[1], seed), shards))


def _fill(shard: Shard, weight: Weight, seed: int) -> None:
    if shard.tensor.is_meta:
        return
    if weight.quantile is not None:  # only small weights have one, so each rank draws the whole
        generator = torch.Generator().manual_seed(seed_from(seed, shard.name))
        shares = torch.rand(shard.shape, generator=generator, dtype=torch.float32, device="cpu")
        shard.write(shares[shard.index].clone().apply_(weight.quantile))
    elif isinstance(weight.fill, Tensor):
        shard.write(weight.fill[shard.index])
    elif weight.std == 0:
        shard.write(torch.tensor(weight.fill, dtype=torch.float64, device="cpu"))
    else:
        shard.write(_normal(shard, seed).mul_(weight.std))


def _normal(shard: Shard, seed: int) -> Tensor:
    if len(shard.shape) == 1:  # a vector is drawn as a matrix of one row
        return _normal(
            replace(shard, shape=(1, *shard.shape), start=(0, *shard.start), tensor=shard.tensor[None]), seed
        )[0]
    rows, columns = shard.index
    top, left = rows.start - rows.start % _TILE_ROWS, columns.start - columns.start % _TILE_COLUMNS
    generator = torch.Generator()

    def tile(row: int, column: int) -> Tensor:
        generator.manual_seed(seed_from(seed, shard.name, row, column))
        size = _TILE_ROWS, min(_TILE_COLUMNS, shard.shape[1] - column)
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")

    bands = [
        torch.cat([tile(row, column) for column in range(left, columns.stop, _TILE_COLUMNS)], 1)
        for row in range(top, rows.stop, _TILE_ROWS)
    ]
    return torch.cat(bands)[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
