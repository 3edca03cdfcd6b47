"""The sizes of the experts' buffers inside CUDA graphs, which cannot ask how many tokens a router has sent.

Each layer has two limits: the tokens that one rank sends to another, and the choices that this rank's experts get.
They are the largest that the job has seen, and a margin. No token is ever dropped: a step that exceeds a limit on any
rank updates nothing, and runs again eagerly. The graphs are then captured again, with the limits that it showed.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from domino.tuner import slowest
from megatron.parallel.mesh import Mesh
from megatron.spec.experts import LEAST_MARGIN, with_margin

MOST_MARGIN = 0.5
SHORT_LIFE = 32  # steps. Graphs that overflow sooner have not paid for their capture.
LONGEST_PAUSE = 64  # eager steps after an overflow
REVIEW = 256  # steps between two looks at whether the limits could shrink
WORTH_SHRINKING = 1.15  # times the room that is needed


class DispatchLimits:
    """The fixed numbers of rows that the experts' buffers have inside CUDA graphs.

    Every method but `sizes` and `note` is called by all ranks together.
    """

    def __init__(self, mesh: Mesh, layers: int) -> None:
        self._mesh = mesh
        self.watching = False  # graphs may be captured, so eager passes note their counts too
        self.padding = False  # the passes that run now use the limits
        self.overflows = torch.zeros((), dtype=torch.int64, device=mesh.device)  # since `begin_replays`
        # By layer, both counts over the slice's tokens: since the last review, in the span before, and before replays.
        self._peaks, self._earlier, self._saved = torch.zeros(3, layers, 2, device=mesh.device).unbind()
        self._limits: list[list[float]] = []
        self._margin = self._fitted_margin = LEAST_MARGIN
        self._steps = self._fitted_at = self._eager_until = self._pause = 0

    def sizes(self, layer: int, tokens: int, choices_each: int) -> tuple[int, int]:
        """Returns a layer's limits for a slice in which a rank routes up to `tokens`.

        A token that arrives has chosen at most `choices_each` of this rank's experts.
        """
        sent, chosen = (with_margin(share * tokens, self._fitted_margin) for share in self._limits[layer])
        sent = min(sent, tokens)
        return sent, min(chosen, self._mesh.ep.size * sent * choices_each)

    def note(self, layer: int, tokens: int, sent: Tensor, chosen: Tensor) -> None:
        """Takes the most tokens that this rank sends to another, and the choices of its experts."""
        peaks = self._peaks[layer]
        torch.maximum(peaks, torch.stack([sent, chosen]) / max(tokens, 1), out=peaks)

    def fit(self) -> None:
        """Sets the limits from what has been seen."""
        self._limits, self._fitted_margin, self._fitted_at = self._needed(), self._margin, self._steps

    @contextmanager
    def padded(self) -> Iterator[None]:
        """Surrounds captures and their rehearsals, whose counts mean nothing."""
        peaks, self.padding = self._peaks.clone(), True
        try:
            yield
        finally:
            self.padding = False
            self._peaks.copy_(peaks)

    def begin_replays(self) -> None:
        self.overflows.zero_()
        self._saved.copy_(self._peaks)

    def overflowed(self) -> None:
        """While the routers change quickly, the margin and the number of eager steps before the next capture grow."""
        self._peaks.copy_(self._saved)  # the layers after an overflow have routed nonsense
        if self._steps - self._fitted_at < SHORT_LIFE and self._pause:
            self._margin, self._pause = min(2 * self._margin, MOST_MARGIN), min(2 * self._pause, LONGEST_PAUSE)
        else:
            self._pause = 1
        self._eager_until = self._steps + self._pause

    def resume(self) -> None:
        """Allows a capture at once. It is for passes outside a step, where the routers do not change."""
        self._eager_until = 0

    @property
    def unsettled(self) -> bool:
        """Says whether this step should run eagerly."""
        return self._steps < self._eager_until

    def end_step(self) -> bool:
        """Returns whether smaller limits would now be worth a capture."""
        self._steps += 1
        if self._steps % REVIEW or not self._limits:
            return False
        self._earlier.copy_(self._peaks)
        self._peaks.zero_()
        if self._steps - self._fitted_at >= REVIEW:
            self._margin = max(self._margin / 2, LEAST_MARGIN)
        held, needed = (map(math.fsum, zip(*limits)) for limits in (self._limits, self._needed()))
        spare = max(have / need if need else 1 for have, need in zip(held, needed))
        return slowest(spare * (1 + self._fitted_margin) / (1 + self._margin), self._mesh.device) > WORTH_SHRINKING

    def _needed(self) -> list[list[float]]:
        sent, chosen = torch.maximum(self._peaks, self._earlier).t().contiguous()
        dist.all_reduce(sent, dist.ReduceOp.MAX, self._mesh.ep.process_group)
        return torch.stack([sent, chosen], 1).tolist()
