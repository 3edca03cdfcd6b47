"""Where parameters lie in a bucket's flat buffers. megatron/parallel/buckets.py says what a bucket does.

Every rectangle is cut on its own, by whole rows, so a shard is always a rectangle of a weight, and ranks that repeat a
rectangle own the same rows of it. A rank's share is padded to the largest share, so that the collectives are even.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from megatron.spec.weights import Rectangle

ALIGNMENT = 64  # elements; GPU kernels are fastest on matrices that start at a multiple of 128 bytes
STAGING_BUFFERS = 3  # through which offloaded state passes the device: one arrives, one is updated and one leaves
STAGED = 2**23  # the most weights in one of them


class Slot(NamedTuple):
    rectangle: Rectangle
    whole: slice  # in the buffer of whole parameters
    share: slice  # in a rank's shard, with its padding
    rows: range  # the weight's rows that this rank owns; there may be none

    @property
    def owned(self) -> slice:
        """Returns `share` without the padding."""
        return slice(self.share.start, self.share.start + len(self.rows) * self.rectangle.width)


def stage_of(zero_stage: int, shards: int, frozen: bool) -> int:
    """Returns ZeRO's stage for a bucket, or 0 if it is not cut. Only stage 3 cuts frozen weights."""
    return 0 if shards == 1 or (frozen and zero_stage < 3) else zero_stage


def lay_out(parameters: Iterable[Sequence[Rectangle]], shards: int, rank: int) -> list[list[Slot]]:
    """Each parameter's slots, on rank `rank` of the `shards` that ZeRO cuts the bucket over."""
    found: list[list[Slot]] = []
    whole = share = 0
    for rectangles in parameters:
        whole += -whole % ALIGNMENT
        found.append([])
        for rectangle in rectangles:
            each, width = -(-len(rectangle.rows) // shards), rectangle.width
            share = share + -share % ALIGNMENT if shards > 1 else whole
            spans = slice(whole, whole + len(rectangle.rows) * width), slice(share, share + each * width)
            found[-1].append(Slot(rectangle, *spans, rectangle.rows[rank * each : (rank + 1) * each]))
            whole, share = spans[0].stop, spans[1].stop
    return found


def offloaded(shards: Sequence[int], fraction: float) -> int:
    """Returns how many of the first buckets keep their state on the host: the fewest that have `fraction` of it."""
    wanted = fraction * sum(shards)
    return sum(before < wanted for before in accumulate(shards[:-1], initial=0)) if shards else 0


def staging_size(on_host: int) -> int:
    """Returns the weights in a staging buffer. Few are still cut into 16 batches, so that their copies overlap."""
    size = min(STAGED, -(-on_host // 16))
    return size + -size % ALIGNMENT
