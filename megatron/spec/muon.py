"""Which matrices Muon works on, and which rank orthogonalises each, when. megatron/optim/muon.py does the work."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from megatron.spec.buckets import Slot
from megatron.spec.weights import Weight

ROUND_ELEMENTS = 2**26  # bounds each buffer of a round, unless one matrix is larger
ROUNDS = 4  # that a smaller job is still cut into, so that most of its traffic overlaps


class Matrix(NamedTuple):
    """Weights, one below the other."""

    shape: tuple[int, int]
    first_rows: dict[str, int]  # by the weight's name

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def flops(self) -> int:
        """Returns the FLOPs of one step of the iteration."""
        short, long = sorted(self.shape)
        return 2 * short**2 * (2 * long + short)


Batches = list[list[Matrix]]  # one rank's work in one round. A batch has one shape.


def is_matrix(weight: Weight) -> bool:
    """Says whether Muon takes it. As in Megatron, it takes routers and learned positions too."""
    return weight.role in ("matrix", "table") and len(weight.shape) == 2 and not weight.vocabulary


def extents(slots: Sequence[Slot]) -> Iterator[tuple[Slot, int]]:
    """Each slot of a bucket, with the elements that it takes in a moment's buffer: its share, and the gap after it."""
    stops = [*(slot.share.start for slot in slots[1:]), slots[-1].share.stop]
    return ((slot, stop - slot.share.start) for slot, stop in zip(slots, stops))


def matrices(weights: Iterable[Weight], split_qkv: bool) -> list[Matrix]:
    """The costliest first, in an order that depends on neither the layout nor that of `weights`."""
    members: dict[str, dict[str, Weight]] = {}
    for weight in filter(is_matrix, weights):
        apart = not weight.part_of or (split_qkv and weight.part_of.endswith(".qkv"))
        members.setdefault(weight.name if apart else weight.part_of, {})[weight.name] = weight
    found = []
    for _, named in sorted(members.items()):
        rows, first_rows = 0, {}
        for name, weight in sorted(named.items()):
            first_rows[name], rows = rows, rows + weight.shape[0]
        found.append(Matrix((rows, weight.shape[1]), first_rows))
    return sorted(found, key=lambda matrix: (-matrix.flops, matrix.shape))


def round_elements(total: int, team: int, replicas: int) -> int:
    """What a rank orthogonalises in a round, of `total` elements. A round's updates come back from every replica."""
    workers = team * replicas
    return min(ROUND_ELEMENTS // replicas, total if workers == 1 else -(-total // (workers * ROUNDS)))


def deal(ordered: Sequence[Matrix], team: int, replicas: int) -> list[dict[tuple[int, int], Batches]]:
    """Returns, for each round, the work of each (replica, rank of its team).

    A matrix goes to the rank with the fewest FLOPs.
    """
    limit = round_elements(sum(matrix.size for matrix in ordered), team, replicas)
    # Ties go to the next replica before the next rank of a team, which spreads few matrices over many teams.
    loads = [(0, worker) for worker in range(min(team * replicas, len(ordered)))]
    hands: dict[tuple[int, int], list[Matrix]] = {}
    for matrix in ordered:
        workload, worker = loads[0]
        heapq.heapreplace(loads, (workload + matrix.flops, worker))
        hands.setdefault((worker % replicas, worker // replicas), []).append(matrix)
    rounds: list[dict[tuple[int, int], Batches]] = []
    for place, hand in sorted(hands.items()):
        for number, run in enumerate(runs([matrix.size for matrix in hand], limit)):
            if number == len(rounds):
                rounds.append({})
            rounds[number][place] = [[*batch] for _, batch in groupby(hand[run], lambda matrix: matrix.shape)]
    return rounds


def runs(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Cuts a list into the fewest runs that each add up to `limit` at most, or have one entry."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > limit:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))
