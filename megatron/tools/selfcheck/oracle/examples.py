"""Finds the examples that a batch's rows hold."""

from collections import defaultdict
from itertools import product

from megatron.batch import Batch


def examples_of(batch: Batch) -> list[tuple[int, list[int]]]:
    """Each example's row, and the positions of its tokens. Padding is in none."""
    rows, length = batch.tokens.shape
    starts = [[0] * length] * rows if batch.first_keys is None else batch.first_keys.tolist()
    padding = [[False] * length] * rows if batch.padding is None else batch.padding.tolist()
    found = defaultdict(list)
    for row, position in product(range(rows), range(length)):
        if not padding[row][position]:
            found[row, starts[row][position]].append(position)
    return [(row, positions) for (row, _), positions in found.items()]
