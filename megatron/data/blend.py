"""Megatron's order for a blend: each sample comes from the dataset that is furthest behind its weight.

Nothing is random, but each choice depends on all before it, so this is the one loop that numpy cannot do; numba
compiles it when it is long. We store each sample's dataset (a byte or two), and every dataset's count at intervals.
The counts at any sample, which a checkpoint needs too, are then one stored row plus the few choices since.
"""

from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from megatron.data.cache import Arrays, IndexCache

WORTH_COMPILING = 2_000_000  # comparisons; with fewer, plain Python finishes before numba has compiled


def _choose(weights: np.ndarray, counts: np.ndarray, first: int, choices: np.ndarray) -> None:
    for i in range(len(choices)):
        due = float(max(first + i, 1))
        best, most = 0, weights[0] * due - counts[0]
        for dataset in range(1, len(weights)):
            behind = weights[dataset] * due - counts[dataset]
            if behind > most:
                best, most = dataset, behind
        choices[i] = best
        counts[best] += 1.0


class Blend:
    """The order in which a weighted blend draws from its datasets.

    `weights` sum to 1, and must equal Megatron's to the bit: rounding breaks ties, and so changes the order.
    """

    def __init__(self, weights: np.ndarray, length: int, beside: str, cache: IndexCache) -> None:
        self._weights, self._length = weights, length
        self._interval = max(4096, 64 * len(weights))
        if len(weights) > 1:
            key: dict[str, object] = {"weights": weights.tolist(), "length": length}
            self._choices, table = cache.get(key, beside, length * len(weights), 2, self._build)
            self._table = table.reshape(-1, len(weights))

    def _build(self) -> Arrays:
        datasets = len(self._weights)
        choose: Callable[..., None] = _choose
        if self._length * datasets >= WORTH_COMPILING:
            import numba

            choose = numba.njit(_choose, nogil=True)
        choices = np.empty(self._length, np.min_scalar_type(datasets - 1))
        counts = np.zeros(datasets)
        table = np.empty((self._length // self._interval + 1, datasets), np.int64)
        with tqdm(total=self._length, desc="Blending", unit=" samples", unit_scale=True, delay=5, mininterval=5) as bar:
            for row in range(len(table)):
                table[row] = counts
                stretch = choices[row * self._interval : (row + 1) * self._interval]
                choose(self._weights, counts, row * self._interval, stretch)
                bar.update(len(stretch))
        return [choices, table.ravel()]

    def counts(self, samples: int) -> np.ndarray:
        """How many of the first `samples` samples each dataset gave."""
        if len(self._weights) == 1:
            return np.array([samples])
        row = samples // self._interval
        since = self._choices[row * self._interval : samples]
        return self._table[row] + np.bincount(since, minlength=len(self._weights))

    def __getitem__(self, sample: int) -> tuple[int, int]:
        """The dataset that gives this sample, and how many it gave before."""
        if len(self._weights) == 1:
            return 0, sample
        dataset, row = int(self._choices[sample]), sample // self._interval
        since = np.count_nonzero(self._choices[row * self._interval : sample] == dataset)
        return dataset, int(self._table[row, dataset]) + int(since)
