"""Puts whole examples into packs of --seq-length tokens, and shuffles without a table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

ROUNDS = 8


def shuffled(places: np.ndarray, count: int, *seed: int) -> np.ndarray:
    """Returns what stands at these places in a permutation of `count` numbers, with no memory for the others.

    A Feistel network permutes the numbers of an even bit length, and a result that is too large goes through it again.
    """
    half = np.uint64(max((count - 1).bit_length() + 1, 4) // 2)
    low = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(xxhash.xxh64_intdigest(repr(seed).encode(), turn)) for turn in range(ROUNDS)]
    values, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & low
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


def packs_of(lengths: Sequence[int], size: int) -> Iterator[list[int]]:
    """Yields packs, as indices into `lengths`, which lie from 1 to `size`.

    A pack starts with the longest example that is left. It is closed with one or two that fill it exactly. Until
    those exist, it takes an equal share of its room, among as many examples as would fit on average. That keeps an
    exact end within reach also where the examples have similar lengths, and first fit leaves gaps.
    """
    waiting = defaultdict(list)
    for index, length in enumerate(lengths):
        waiting[length].append(index)
    # Sets of the lengths that are left, as bits: bit n in the first, and bit size - n in the second.
    left, mirrored = sum(1 << length for length in waiting), sum(1 << size - length for length in waiting)

    count, total = len(lengths), sum(lengths)  # of the examples that are left

    def longest(limit: int) -> int:
        return max((left & (2 << max(limit, 0)) - 1).bit_length() - 1, 0)

    def next_length(room: int) -> int:
        if left >> room & 1:
            return room
        if (
            pairs := left & (mirrored >> size - room) & (2 << room // 2) - 1
        ):  # the most equal pair spares short examples
            return pairs.bit_length() - 1
        shares = max(round(room * count / max(total, 1)), 1)
        return longest(room // shares) or longest(room)

    while left:
        pack, room, length = [], size, longest(size)
        while length:
            pack.append(waiting[length].pop())
            room, count, total = room - length, count - 1, total - length
            if not waiting[length]:
                left, mirrored = left ^ 1 << length, mirrored ^ 1 << size - length
            length = next_length(room)
        yield pack
