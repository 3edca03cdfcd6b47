"""Megatron's sample order for one range of sequences in one file.

The sequences are repeated for as many epochs as the request needs, shuffled, and joined into one stream. Window k is
the `seq_length + 1` tokens from position `k * seq_length`, and the windows are shuffled too. When the run would use
under 80% of the last epoch, that epoch is shuffled on its own, so that the earlier ones are seen in full.

The index holds the order of the sequences and, for each sample, its place in that order and its offset there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron.data.cache import Arrays, IndexCache
from megatron.data.indexed import STRIDE, TokenFile
from megatron.errors import UserError

MOST_ENTRIES = 20_000_000_000  # sequences and samples in one index: 100 trillion tokens at the usual lengths


class Epochs(NamedTuple):
    count: int
    separate: int | None  # the samples before the last epoch, if that is shuffled on its own
    samples: int

    @staticmethod
    def of(tokens: int, request: int | None, seq_length: int) -> "Epochs":
        """`tokens` is one epoch's. No request means one epoch."""
        count = 1 if request is None else max(1, -(-(request * seq_length + 1) // tokens))
        earlier = ((count - 1) * tokens - 1) // seq_length
        separate = request is not None and count > 1 and request - earlier < int(0.8 * ((tokens - 1) // seq_length))
        return Epochs(count, earlier if separate else None, (count * tokens - 1) // seq_length)


@dataclass(frozen=True)
class Piece:
    """The part of one sequence that lies in a sample."""

    sequence: int
    offset: int
    count: int


class Windows:
    def __init__(
        self, file: TokenFile, sequences: range, epochs: Epochs, seq_length: int, seed: int, cache: IndexCache
    ) -> None:
        self.file, self.seq_length = file, seq_length
        key: dict[str, object] = {
            # The identity samples the file; its size and time catch an edit between the samples.
            "file": [file.identity, file.index_stat.st_size, file.index_stat.st_mtime_ns],
            "sequences": [sequences.start, sequences.stop],
            "epochs": epochs,
            "seq_length": seq_length,
            "seed": seed,
        }
        work = epochs.count * len(sequences) + epochs.samples

        def build() -> Arrays:
            file.verify()
            try:
                if work > MOST_ENTRIES:
                    raise MemoryError
                return _build(file.lengths, sequences, epochs, seq_length, seed)
            except MemoryError:
                raise UserError(
                    f"The index for {epochs.samples:,} samples ({epochs.count:,} epochs) of {file.prefix} is too large "
                    "to build. Check --train-iters, --train-samples and --eval-iters, or give more data."
                ) from None

        self._order, self._places, self._offsets = cache.get(key, file.prefix, max(work, len(file)), 3, build)

    def __len__(self) -> int:
        return len(self._places)

    def pieces(self, sample: int) -> list[Piece]:
        place, offset = int(self._places[sample]), int(self._offsets[sample])
        pieces, missing = [], self.seq_length + 1
        while missing:
            sequence = int(self._order[place])
            if count := min(int(self.file.lengths[sequence]) - offset, missing):
                pieces.append(Piece(sequence, offset, count))
            place, offset, missing = place + 1, 0, missing - count
        return pieces


def _index_type(limit: int) -> type:
    return np.uint32 if limit < 2**32 else np.int64


def _shuffle(array: np.ndarray, cut: int | None, random: np.random.RandomState) -> np.ndarray:
    for part in [array] if cut is None else [array[:cut], array[cut:]]:
        random.shuffle(part)
    return array


def _build(lengths: np.ndarray, sequences: range, epochs: Epochs, seq_length: int, seed: int) -> Arrays:
    # The legacy generator, and these shuffles in this order, are what makes the order Megatron's.
    random = np.random.RandomState(seed)
    order = np.tile(np.arange(sequences.start, sequences.stop, dtype=_index_type(sequences.stop)), epochs.count)
    _shuffle(order, None if epochs.separate is None else len(order) - len(sequences), random)

    places: np.ndarray = np.empty(epochs.samples, _index_type(len(order)))
    offsets = np.empty(epochs.samples, np.uint32)
    position = 0
    for first in range(0, len(order), STRIDE):
        sizes = lengths[order[first : first + STRIDE]]
        ends = position + np.cumsum(sizes, dtype=np.int64)
        low, high = (min(-(-at // seq_length), epochs.samples) for at in (position, int(ends[-1])))
        for window in range(low, high, STRIDE):
            starts = np.arange(window, min(window + STRIDE, high), dtype=np.int64) * seq_length
            holders = np.searchsorted(ends, starts, side="right")
            places[window : window + len(starts)] = first + holders
            offsets[window : window + len(starts)] = starts - (ends[holders] - sizes[holders])
        position = int(ends[-1])

    shuffled = _shuffle(np.arange(epochs.samples, dtype=_index_type(epochs.samples)), epochs.separate, random)
    return [order, places[shuffled], offsets[shuffled]]
