"""Describes a slice's documents to kernels that take cumulative lengths, in tensors whose sizes are fixed.

The bounds are worked out on the device, and are padded with empty documents. So a CUDA graph can be replayed for any
batch within the limits that it was captured for.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class DocumentLimits(NamedTuple):
    """Upper limits, which set the kernels' grids and workspaces. Larger ones cost time, and change no result."""

    documents: int  # in all rows together
    length: int  # of one document

    @staticmethod
    def of(first_keys: Tensor, start: int = 0) -> "DocumentLimits":
        """Returns the tightest limits for a host tensor [rows, positions], whose first column is position `start`."""
        rows, length = first_keys.shape
        ends = torch.arange(start + 1, start + length + 1, device="cpu")
        return DocumentLimits(rows + int(first_keys.diff().count_nonzero()), int((ends - first_keys).max()))


class Documents(NamedTuple):
    """The slice as a list of documents, packed row after row."""

    query_bounds: Tensor  # int32 [documents + 1]
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    skipped_keys: int  # positions at the start of each row that no document of the slice can reach


def list_documents(first_keys: Tensor, positions: range, limits: DocumentLimits) -> Documents:
    """Lists the documents of the slice at `positions`, whose queries have these `first_keys`. It reads no tensor.

    In a later slice of a sequence, a row's first document may have begun earlier, and then has more keys than
    queries. The keys before that document are listed as one that has no queries, whose gradients the kernels zero.
    A document's place in the list does not depend on the limits, and so neither does its dropout mask.
    """
    (rows, length), device = first_keys.shape, first_keys.device
    count = min(limits.documents, rows * length)
    steps = torch.ones_like(first_keys, memory_format=torch.contiguous_format)
    steps[:, 1:] = first_keys[:, 1:] != first_keys[:, :-1]
    if positions.start:
        steps[:, 0].fill_(2)
        count += rows
    of_queries = steps.flatten().cumsum(0)  # each query's document, counted from 1
    numbers = torch.arange(count + 1, device=device)
    query_bounds = key_bounds = torch.searchsorted(of_queries, numbers, right=True, out_int32=True)

    skipped = max(positions.start - limits.length + 1, 0)
    if skipped < positions.start:
        of_own_keys = of_queries.view(rows, length)
        unseen = torch.arange(skipped, positions.start, device=device) < first_keys[:, :1]
        of_keys = torch.cat([of_own_keys[:, :1] - unseen.long(), of_own_keys], 1)
        key_bounds = torch.searchsorted(of_keys.flatten(), numbers, right=True, out_int32=True)
    return Documents(query_bounds, key_bounds, min(limits.length, length), min(limits.length, positions.stop), skipped)
