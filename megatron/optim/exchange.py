"""Works out, once, which pieces of Muon's matrices travel between which ranks.

A *team* is the ranks that together hold one copy of a list of matrices: in a dense model, TP times ZeRO's shards. The
other copies are on the buckets' replicas. Ranks find their team by comparing digests of what they hold, so nothing here
knows an axis. A team and its replicas make the same deal (megatron/spec/muon.py), and a rank then tells only a matrix's
owner which pieces of it it has. So a rank's start-up grows with the ranks plus its tensors, not with their product.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from domino.group import Group
from megatron.config.layout import WEIGHT_CLASSES
from megatron.fused.reference import Span
from megatron.parallel.mesh import Mesh
from megatron.spec import muon
from megatron.spec.buckets import Slot


class Piece(NamedTuple):
    """This rank's rows of a rectangle."""

    slot: Slot
    span: Span


class Window(NamedTuple):
    """Says where a piece lies among its owner's batches."""

    batch: int
    matrix: int
    row: int
    rows: int
    column: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def of(self, batches: Sequence[Tensor]) -> Tensor:
        rows, columns = slice(self.row, self.row + self.rows), slice(self.column, self.column + self.columns)
        return batches[self.batch][self.matrix, rows, columns]


class Traffic(NamedTuple):
    """Pieces, in the order of the team's ranks at their other end."""

    spans: list[Span]  # this rank's
    span_counts: list[int]  # their elements, by owner
    windows: list[Window]  # those of the matrices that this rank owns
    window_counts: list[int]  # their elements, by holder


class Spread(NamedTuple):
    """This rank's pieces of the matrices that some replicas own."""

    spans: list[Span]
    shapes: list[tuple[int, int]]  # of each one's matrix
    own: slice | None  # where this replica's lie among their elements


@dataclass
class Round:
    team: Group
    replicas: Group
    shapes: list[tuple[int, int, int]]  # of the batches that this rank owns
    inward: Traffic | None  # one copy of each piece goes to the owner. None: this team has no work.
    outward: Traffic | None  # its update goes to every holder in the team
    spreads: list[Spread]


def plan(pieces: Sequence[Piece], mesh: Mesh, split_qkv: bool) -> list[list[Round]]:
    """Returns the rounds of each team that this rank is in.

    `pieces` includes those of no rows. Every rank must call it.
    """
    held = {kind: [piece for piece in pieces if piece.slot.rectangle.zero_class == kind] for kind in WEIGHT_CLASSES}
    digests = [_digest(held[kind], mesh.replicas[kind].rank) for kind in WEIGHT_CLASSES]
    everyones = _swap(mesh.world, [digests], mesh.device)
    lanes: dict[tuple[Group, Group], list[Piece]] = defaultdict(list)
    for index, kind in enumerate(WEIGHT_CLASSES):
        teams: dict[int, list[int]] = defaultdict(list)
        for rank, theirs in enumerate(everyones):
            teams[theirs[index] or -1 - rank].append(rank)  # a rank that holds none stays alone
        team = mesh._data_group(f"{kind}_matrices", [tuple(ranks) for ranks in teams.values()])
        if held[kind]:
            lanes[team, mesh.replicas[kind]] += held[kind]
    return [_rounds(own, team, replicas, mesh, split_qkv) for (team, replicas), own in lanes.items()]


def _digest(pieces: Sequence[Piece], replica: int) -> int:
    """Returns a positive hash of these pieces' names and their replica, or 0 for no pieces."""
    text = repr((replica, sorted({piece.slot.rectangle.name for piece in pieces})))
    return 1 + int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]) if pieces else 0


def _swap(group: Group, rows: list[list[int]], device: torch.device) -> list[list[int]]:
    """Every rank's rows, of which all have equally many."""
    return rows if group.size == 1 else group.all_gather(torch.tensor(rows, device=device)).wait().tolist()


def _post(team: Group, letters: list[list[list[int]]], width: int, device: torch.device) -> list[list[list[int]]]:
    """Sends rank r the rows `letters[r]`, and returns the rows from each rank."""
    if team.size == 1:
        return letters
    counts, ones = [len(letter) for letter in letters], [1] * team.size
    coming = team.all_to_all(torch.tensor(counts, device=device), ones, ones).wait().tolist()
    rows = torch.tensor([row for letter in letters for row in letter], dtype=torch.int64, device=device)
    received = iter(team.all_to_all(rows.view(-1, width), counts, coming).wait().tolist())
    return [list(islice(received, count)) for count in coming]


def _rounds(pieces: Sequence[Piece], team: Group, replicas: Group, mesh: Mesh, split_qkv: bool) -> list[Round]:
    dealt = muon.deal(muon.matrices((piece.slot.rectangle for piece in pieces), split_qkv), team.size, replicas.size)
    by_name: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_name[piece.slot.rectangle.name] += [piece] if piece.slot.rows else []
    repeating = {group.name for group in mesh.groups if group.rank}  # a lower rank of these has the same values

    letters: list[list[list[int]]] = [[] for _ in range(team.size)]
    ours: list[list[tuple[int, bool, Span]]] = [[] for _ in dealt]  # owner, whether this rank sends it, values
    spreads = []
    for number, work in enumerate(dealt):
        by_replica: dict[int, list[tuple[Span, tuple[int, int]]]] = defaultdict(list)
        for (replica, owner), batches in work.items():
            for piece, shape, window in _pieces_of(batches, by_name):
                by_replica[replica].append((piece.span, shape))
                if replica == replicas.rank:
                    sends = repeating.isdisjoint(piece.slot.rectangle.sums)
                    ours[number].append((owner, sends, piece.span))
                    letters[owner].append([number, sends, *window])
        spreads.append(list(_spreads(by_replica, replicas.rank)))

    theirs: list[list[tuple[int, bool, Window]]] = [[] for _ in dealt]
    for holder, letter in enumerate(_post(team, letters, 2 + len(Window._fields), mesh.device)):
        for number, sent, *place in letter:
            theirs[number].append((holder, bool(sent), Window(*place)))

    rounds = []
    for work, spans, windows, spread in zip(dealt, ours, theirs, spreads):
        own = work.get((replicas.rank, team.rank), [])
        arriving = sum(window.size for _, sent, window in windows if sent)
        assert arriving == sum(matrix.size for batch in own for matrix in batch), "a team holds each element once"
        busy = any(replica == replicas.rank for replica, _ in work)
        inward, outward = (_traffic(spans, windows, team.size, every) if busy else None for every in (False, True))
        rounds.append(Round(team, replicas, [(len(batch), *batch[0].shape) for batch in own], inward, outward, spread))
    return rounds


def _pieces_of(
    batches: muon.Batches, by_name: dict[str, list[Piece]]
) -> Iterator[tuple[Piece, tuple[int, int], Window]]:
    for number, batch in enumerate(batches):
        for index, matrix in enumerate(batch):
            for name, first in matrix.first_rows.items():
                for piece in by_name[name]:
                    rows, columns = piece.slot.rows, piece.slot.rectangle.columns or range(matrix.shape[1])
                    place = first + rows.start, len(rows), columns.start, len(columns)
                    yield piece, matrix.shape, Window(number, index, *place)


def _traffic(
    spans: list[tuple[int, bool, Span]], windows: list[tuple[int, bool, Window]], ranks: int, every: bool
) -> Traffic:
    """Returns the traffic of `every` piece, or of those that are sent to their owner."""
    traffic = Traffic([], [0] * ranks, [], [0] * ranks)
    for owner, sent, span in spans:
        if every or sent:
            traffic.spans.append(span)
            traffic.span_counts[owner] += len(span.master)
    for holder, sent, window in windows:
        if every or sent:
            traffic.windows.append(window)
            traffic.window_counts[holder] += window.size
    return traffic


def _spreads(by_replica: dict[int, list[tuple[Span, tuple[int, int]]]], rank: int) -> Iterator[Spread]:
    """Yields the spreads of these spans, of which there is usually one.

    With many replicas, a matrix on each is more than a buffer should hold.
    """
    replicas = list(by_replica)
    sizes = [sum(len(span.master) for span, _ in found) for found in by_replica.values()]
    for run in muon.runs(sizes, muon.ROUND_ELEMENTS):
        own = None
        if rank in replicas[run]:
            index = replicas.index(rank)
            own = slice(start := sum(sizes[run.start : index]), start + sizes[index])
        found = [each for replica in replicas[run] for each in by_replica[replica]]
        yield Spread([span for span, _ in found], [shape for _, shape in found], own)
