"""Chooses the document limits for which CUDA graphs are captured.

A graph serves every batch within its limits, but each unused place in them costs a little time. So the limits follow
the data: they grow at once to the next powers of two when a batch exceeds them, and shrink when they have long been
far too large. Each change is a new capture, so all ranks make it together.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from domino.attention import DocumentLimits
from megatron.batch import Batch
from megatron.parallel.mesh import Mesh

PERIOD = 200  # steps between chances to shrink
WASTE = 4  # how many times too large the kernels' grids must have been for a whole period
# FlashAttention launches a thread block for each head, each document and each 128 positions of the longest, and most
# exit at once. At an estimated 10 ns each, this many take as long as the host needs for one slice of a layer, which is
# the most that a graph could save.
MOST_BLOCKS = 2**18


class DocumentPadding:
    def __init__(self, mesh: Mesh, heads: int) -> None:
        """`heads` are the model's query heads."""
        self._mesh, self._heads = mesh, math.ceil(heads / (mesh.tp.size * mesh.cp.size))
        self.limits: DocumentLimits | None = None
        self._needs: list[DocumentLimits] = []  # of this period's steps

    @property
    def too_costly(self) -> bool:
        """Says whether eager passes, which use each batch's own limits, would be faster."""
        if self.limits is None:
            return False
        return self._heads * self.limits.documents * math.ceil(self.limits.length / 128) > MOST_BLOCKS

    def update(self, batches: Sequence[Batch]) -> None:
        """Makes room for a step's batches on all ranks. Every rank must call it."""
        if batches[0].first_keys is None:
            return
        assert all(batch.limits for batch in batches), "Batch.to has moved them to the GPU"
        need = _largest([batch.limits for batch in batches if batch.limits])
        if self._mesh.dp.size > 1:
            numbers = torch.tensor(need, device=self._mesh.device)
            dist.all_reduce(numbers, dist.ReduceOp.MAX)
            need = DocumentLimits(*numbers.tolist())
        need = DocumentLimits(*(1 << (number - 1).bit_length() for number in need))
        self.limits = _largest([need, self.limits or need])
        self._needs.append(need)
        if len(self._needs) == PERIOD:
            enough, self._needs = _largest(self._needs), []
            if self.too_costly or WASTE * math.prod(enough) <= math.prod(self.limits):
                self.limits = enough

    def applied(self, batch: Batch) -> Batch:
        """Returns the batch with the graphs' limits in place of its own."""
        return replace(batch, limits=self.limits)


def _largest(limits: Sequence[DocumentLimits]) -> DocumentLimits:
    return DocumentLimits(*map(max, zip(*limits)))
