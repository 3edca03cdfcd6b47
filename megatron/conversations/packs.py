"""The samples of a run on conversations: packs of whole examples, in a new order for each epoch.

Examples are shuffled and packed once, a window of them at a time. A sample then follows from its number and the seed
alone, so a resume needs no state, and a longer run starts with the same samples.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from megatron.conversations.packing import packs_of, shuffled
from megatron.conversations.store import Store
from megatron.data.blend import Blend
from megatron.data.cache import Arrays, IndexCache
from megatron.data.collate import BOUNDS, IGNORED
from megatron.data.descriptors import mapped

WINDOW = 1 << 16  # examples that are packed together, at the least


@dataclass(frozen=True)
class Portion:
    """What --split gives one part of a dataset."""

    store: Store
    numbers: range


@dataclass(frozen=True)
class Example:
    ids: np.ndarray  # all but the last are inputs, and all but the first are labels
    trained: np.ndarray
    dataset: str
    number: int  # in that dataset, from 0


class Packs:
    """One epoch of these portions' examples. Each pack has a token to train, so every batch has one."""

    def __init__(self, portions: Sequence[Portion], seq_length: int, seed: int, cache: IndexCache) -> None:
        self.portions, self._seq_length, self._seed = portions, seq_length, seed
        self._firsts = np.cumsum([0, *(len(portion.numbers) for portion in portions)])
        self.examples = int(self._firsts[-1])
        self.identity = [(each.store.identity, each.numbers.start, each.numbers.stop) for each in portions]
        key: dict[str, object] = {"packs": self.identity, "seq_length": seq_length, "seed": seed, "window": WINDOW}
        self._members, self._bounds, counts = cache.get(key, str(portions[0].store.path), self.examples, 3, self._build)
        self.cut, self.untrained, self.tokens = counts.tolist()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, number: int) -> list[Example]:
        examples = []
        for member in self._members[self._bounds[number] : self._bounds[number + 1]].tolist():
            which = int(np.searchsorted(self._firsts, member, "right")) - 1
            store, place = self.portions[which].store, self.portions[which].numbers[member - self._firsts[which]]
            ids, trained = (array[: self._seq_length + 1] for array in store[place])
            examples.append(Example(ids, trained, store.name, place))
        return examples

    def _index_rows(self, members: np.ndarray) -> np.ndarray:
        which = np.searchsorted(self._firsts, members, "right") - 1
        rows = np.empty(len(members), self.portions[0].store.index.dtype)
        for number, portion in enumerate(self.portions):
            own = which == number
            rows[own] = portion.store.index[members[own] - self._firsts[number] + portion.numbers.start]
        return rows

    def _build(self) -> Arrays:
        size, cut, untrained, tokens, packed = self._seq_length, 0, 0, 0, 0
        windows = max(self.examples // WINDOW, 1)
        with tempfile.TemporaryFile() as members_file, tempfile.TemporaryFile() as bounds_file:
            bounds_file.write(np.int64(0).tobytes())
            for window in tqdm(range(windows), "Packing", unit=" windows", delay=5, mininterval=5):
                places = np.arange(self.examples * window // windows, self.examples * (window + 1) // windows)
                members = shuffled(places, self.examples, self._seed)
                rows = self._index_rows(members)
                kept = (rows["first"] > 0) & (rows["first"] <= size)
                lengths = np.minimum(rows["length"][kept] - 1, size)
                packs = list(packs_of(lengths.tolist(), size))
                members_file.write(members[kept][[index for pack in packs for index in pack]].tobytes())
                bounds_file.write((packed + np.cumsum([len(pack) for pack in packs], dtype=np.int64)).tobytes())
                cut += int((rows["length"][kept] > size + 1).sum())
                untrained, tokens = untrained + int((~kept).sum()), tokens + int(lengths.sum())
                packed += len(lengths)
            return [_numbers(members_file), _numbers(bounds_file), np.array([cut, untrained, tokens])]


def _numbers(file: BinaryIO) -> np.ndarray:
    file.flush()
    return np.frombuffer(mapped(file), np.int64) if file.tell() else np.empty(0, np.int64)


class PackedSamples:
    """`length` samples for the loader. Each source goes through its own epochs, and a blend draws among them."""

    def __init__(self, sources: Sequence[Packs], blend: Blend, length: int, seq_length: int, seed: int) -> None:
        self._sources, self._blend, self._length = sources, blend, length
        self._seq_length, self._seed = seq_length, seed

    def __len__(self) -> int:
        return self._length

    def examples(self, index: int) -> list[Example]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        which, drawn = self._blend[index]
        packs = self._sources[which]
        epoch, place = divmod(drawn, len(packs))
        return packs[int(shuffled(np.array([place]), len(packs), self._seed, which, epoch)[0])]

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Labels are shifted within each example, so none predicts the start of the next."""
        tokens, labels = np.zeros(self._seq_length, np.int64), np.full(self._seq_length, IGNORED)
        bounds = [0]
        for example in self.examples(index):
            start, end = bounds[-1], bounds[-1] + len(example.ids) - 1
            tokens[start:end] = example.ids[:-1]
            labels[start:end] = np.where(example.trained, example.ids, IGNORED)[1:]
            bounds.append(end)
        return {"tokens": tokens, "labels": labels, BOUNDS: np.array(bounds)}
