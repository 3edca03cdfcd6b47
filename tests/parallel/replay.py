"""Replays every rank's launches under NCCL's rules, to find deadlocks that gloo forgives.

Each rank has one queue. Its head is a collective or a batch of sends and receives, and ends only when every peer
has reached the matching operation. Operations match by their order on a group (and, for a send, between its two
ranks), never by a tag.
"""

from collections import Counter, defaultdict
from typing import NamedTuple


class Operation(NamedTuple):
    group: str
    kind: str  # "send" for both ends of a transfer
    ranks: tuple[int, ...]  # the group's, or (source, destination)


def replay(logs: list[list[list[Operation]]]) -> None:
    """`logs[rank]` lists that rank's launches, each a batch of operations. Raises AssertionError unless all end."""
    queues = [_numbered(log) for log in logs]
    reached = defaultdict(set)
    heads = [0] * len(logs)
    moved = True
    while moved:
        moved = False
        for rank, queue in enumerate(queues):
            while heads[rank] < len(queue):
                batch = queue[heads[rank]]
                moved |= any(rank not in reached[entry] for entry in batch)
                for entry in batch:
                    reached[entry].add(rank)
                if any(reached[operation, number] != set(operation.ranks) for operation, number in batch):
                    break
                heads[rank] += 1
    stuck = {rank: queue[heads[rank]] for rank, queue in enumerate(queues) if heads[rank] < len(queue)}
    assert not stuck, f"deadlock under NCCL's rules; each rank waits in: {stuck}"


def _numbered(log):
    counts = Counter()

    def number(operation):
        counts[operation.group, operation.ranks] += 1
        return operation, counts[operation.group, operation.ranks]

    return [[number(operation) for operation in batch] for batch in log]
