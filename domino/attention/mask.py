"""Which keys the queries of one slice may see, in the forms that attention kernels take.

Causality, a sliding window and document boundaries together leave each query one run of keys: from some first
position up to itself. So one integer per query describes the whole mask. Everything here is worked out from those
integers once per slice and micro-batch, and nothing is read back from the device.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from domino.attention.documents import DocumentLimits, Documents, list_documents
from domino.slices import Slice


class Tile(NamedTuple):
    """A run of keys, inside one block, that a band of queries attends to."""

    block: int
    keys: slice  # counted from the start of the block
    positions: range  # the same keys, counted from the start of the sequence
    causal: bool  # the keys are the queries' own positions, and causality is all that hides any
    masked: bool  # a window or a document's start runs through the tile


class Band(NamedTuple):
    """Consecutive queries and their tiles. The first tile is the diagonal, where every query sees a key."""

    queries: slice  # counted from the start of the slice
    tiles: list[Tile]


class AttentionMask:
    """The attention mask of one slice, shared by all layers.

    A query sees itself and at most `window` keys before it. `first_keys` covers the whole micro-batch,
    [rows, positions], and gives the position at which each token's document starts. It is read on the host, unless
    `limits` are given. Then it lies on the device, and the work that is launched depends only on the limits, as a
    CUDA graph requires.
    """

    def __init__(
        self,
        piece: Slice,
        device: torch.device | str,
        window: int | None = None,
        first_keys: Tensor | None = None,
        limits: DocumentLimits | None = None,
    ) -> None:
        if first_keys is not None and limits is None and not first_keys.is_cpu:
            raise ValueError(f"first_keys is on {first_keys.device}: keep it on the host, or pass its DocumentLimits")
        if window is not None and window < 0:
            raise ValueError(f"a window holds 0 or more earlier keys, not {window}; pass None for no window")
        self.positions = piece.positions
        self.device = torch.device(device)
        # A mask that hides nothing is dropped, which opens the way to the faster kernels.
        self.window = window if window is not None and window < self.positions.stop - 1 else None
        starts = None if first_keys is None else piece.of(first_keys).long()
        self._starts = starts if starts is not None and (limits is not None or starts.any()) else None
        self.has_documents = self._starts is not None
        self._limits = limits if self.has_documents else None
        self._on_host = self.has_documents and limits is None
        self.plain = self.window is None and not self.has_documents
        self._bands: dict[tuple[tuple[int, ...], int | None, bool], list[Band]] = {}

    def bands(self, lengths: tuple[int, ...], edge: int | None, dropout: bool = False) -> list[Band]:
        """Returns tiles of at most `edge` x `edge` that cover all that is visible in key blocks of these lengths.

        With `dropout`, the limits leave out no tile: each draws its mask after the one before, and the masks must not
        depend on the limits.
        """
        call = lengths, edge, dropout
        if call not in self._bands:
            blocks = [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
            step = edge or self.positions.stop
            runs = [self.positions[i : i + step] for i in range(0, len(self.positions), step)]
            reach = self.positions.stop if self._limits is None or dropout else self._limits.length - 1
            self._bands[call] = [self._band(run, blocks, step, reach) for run in runs]
        return self._bands[call]

    def _band(self, own: range, blocks: Sequence[range], step: int, reach: int) -> Band:
        """Tiles whose keys all lie more than `reach` positions before these queries are left out."""
        queries = _within(own, self.positions)
        if self._on_host:
            earliest, latest = map(int, self._first[:, queries].aminmax())
        else:
            earliest, latest = (0 if self.window is None else max(at - self.window, 0) for at in (own[0], own[-1]))
        if self._limits is not None:
            latest = own.stop  # a document may start anywhere
        masked = latest > own.start
        tiles = [Tile(len(blocks) - 1, _within(own, blocks[-1]), own, causal=not masked, masked=masked)]
        for index, block in enumerate(blocks):
            visible = range(max(block.start, earliest), min(block.stop, own.start))
            for i in range(0, len(visible), step):
                run = visible[i : i + step]
                if run[-1] >= own.start - reach:
                    tiles.append(Tile(index, _within(run, block), run, causal=False, masked=run.start < latest))
        return Band(queries, tiles)

    def bias(self, band: Band, tile: Tile, dtype: torch.dtype) -> Tensor:
        """What to add to a masked tile's scores: [rows or 1, 1, queries, keys], 0 if visible and -inf if not.

        It is built anew for each use: kept, the tiles' masks would add up to length x length.
        """
        own, count = self.positions[band.queries], len(tile.positions)
        queries = torch.arange(own.start, own.stop, device=self.device)[:, None]
        # CUDA kernels want each row of a bias to start on a 16-byte boundary.
        keys = torch.arange(tile.positions.start, tile.positions.stop + -count % 16, device=self.device)
        hidden = (keys < self._first_on_device[:, None, band.queries, None]) | (keys > queries)
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[..., :count]

    def blind(self, band: Band, tile: Tile) -> Tensor:
        """The queries that see no key of a masked tile: [rows or 1, queries]."""
        return self._first_on_device[:, band.queries] >= tile.positions.stop

    @cached_property
    def documents(self) -> Documents:
        assert self._starts is not None
        if self._limits is not None:
            return list_documents(self._starts, self.positions, self._limits)
        limits = DocumentLimits.of(self._starts, self.positions.start)
        return list_documents(self._upload(self._starts), self.positions, limits)

    @cached_property
    def _first(self) -> Tensor:
        """The first position that each query sees: [rows or 1, queries]. It lies where `first_keys` does."""
        device = "cpu" if self._on_host else self.device
        own = torch.arange(self.positions.start, self.positions.stop, device=device)[None]
        first = torch.zeros_like(own) if self.window is None else (own - self.window).clamp(min=0)
        return first if self._starts is None else torch.maximum(first, self._starts)

    @cached_property
    def _first_on_device(self) -> Tensor:
        return self._upload(self._first) if self._on_host else self._first

    def _upload(self, tensor: Tensor) -> Tensor:
        # A copy from pageable memory would make the host wait for the stream.
        source = tensor.contiguous().pin_memory() if self.device.type == "cuda" else tensor
        return source.to(self.device, non_blocking=True)


def _within(run: range, whole: range) -> slice:
    return slice(run.start - whole.start, run.stop - whole.start)
