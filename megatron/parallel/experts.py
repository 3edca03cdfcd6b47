"""Expert parallelism: tokens travel to the ranks that hold their experts, and back.

Per layer and slice there are two all-to-alls of [tokens, hidden], in which a token goes to a rank once, however many
of its experts lie there. A group of their own carries an all-gather of counts, and each token's choices and weights.
An expert may get no tokens, and a rank may send none.

In an eager pass the host must read the counts before it can launch the first all-to-all. On a GPU it does so once it
has queued the next slice's work, and on a side stream that waits only for the router. So the GPU's queue stays full,
and the all-to-all still starts under that work. A CPU has no queue, and reads at once. A CUDA graph reads nothing:
there every rank sends every other a fixed number of rows (megatron/parallel/dispatch_limits.py).
"""

import os
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from domino import Group, Step
from domino.collectives import Timing, overlapped
from domino.link import Link
from domino.pending import Pending, Unsent
from megatron.parallel.mesh import Mesh

Pack = Callable[[Tensor, int], Tensor]  # lists the tokens by rank, in so many rows
Unpack = Callable[[Tensor], Tensor]  # sums each token's rows


class Sizes(NamedTuple):
    send: list[int]  # rows, by rank
    receive: list[int]
    choices: int  # of this rank's experts, by all ranks' tokens


class TokenDispatch:
    """One slice's way through one layer's experts, in buffers of sizes that the host knows."""

    sizes: Sizes

    def __init__(self, mesh: Mesh, tokens: int, pack: Pack, unpack: Unpack, sizes: Sizes | None) -> None:
        self._ep, self._tokens, self._pack, self._unpack = mesh.ep, tokens, pack, unpack
        if sizes is not None:
            self.sizes = sizes

    def there(self, x: Tensor, group: Group) -> Step[Tensor]:
        """The tokens travel on the EP group, and their few choices and weights on another."""
        timing = Timing() if group is self._ep else Timing(duration=0)
        return overlapped(
            x, group, partial(self._start, group=group), partial(self._return, group=group), timing=timing
        )

    def back(self, rows: Tensor, unread: bool = False) -> Step[Tensor]:
        def there(rows: Tensor) -> Pending:
            if unread:
                return Unsent(rows.new_zeros(self._tokens, rows.shape[1]), self._ep.link)
            return self._return(rows, self._ep)

        return overlapped(rows, self._ep, there, lambda x: self._send(x, self._ep))

    def _start(self, x: Tensor, group: Group) -> Pending:
        return self._send(x, group)

    def _send(self, x: Tensor, group: Group) -> Pending:
        send, receive, _ = self.sizes
        return group.all_to_all(self._pack(x, sum(send)), send, receive)

    def _return(self, rows: Tensor, group: Group) -> Pending:
        return group.all_to_all(rows, self.sizes.receive, self.sizes.send).then(self._unpack)


class CountedDispatch(TokenDispatch):
    """Sends no padding, since the host reads every rank's counts."""

    def __init__(self, mesh: Mesh, tokens: int, pack: Pack, unpack: Unpack, counts: Tensor, own: range) -> None:
        """`counts` has the tokens for each rank, and then the choices of each expert, of which this rank has `own`."""
        super().__init__(mesh, tokens, pack, unpack, None)
        self._own = slice(mesh.ep.size + own.start, mesh.ep.size + own.stop)
        self._counting = mesh.ep_counts.all_gather(counts[None])

    @cached_property
    def sizes(self) -> Sizes:  # type: ignore[override]
        table, ranks, rank = self._counting.wait(), self._ep.size, self._ep.rank
        read = torch.cat([table[rank, :ranks], table[:, rank], table[:, self._own].sum()[None]]).tolist()
        return Sizes(read[:ranks], read[ranks:-1], read[-1])

    def arrived(self) -> Tensor:
        """Returns the number of choices of each of this rank's experts, on the device."""
        return self._counting.wait()[:, self._own].sum(0)

    def _start(self, x: Tensor, group: Group) -> Pending:
        if side := side_stream(x.device):
            return DeferredCollective(lambda: self._send(x, group), side, group.link)
        return self._send(x, group)


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Returns a stream for deferred collectives, or None on a CPU.

    It is None also on a GPU with one hardware queue, where a late launch would start behind all that came before.
    """
    queues = device.type == "cuda" and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") != "1"
    return torch.cuda.Stream(device, priority=-1) if queues else None


class DeferredCollective(Pending):
    """A collective that is launched just before the next one, or before its own wait.

    On the device it follows only what came before it.

    NCCL starts collectives in the order of their launch, even those of different groups. Behind a later one, this
    would wait for that one's input, which is the work that should hide it.
    """

    def __init__(self, start: Callable[[], Pending], side: torch.cuda.Stream, link: Link) -> None:
        self._start, self._side, self._link = start, side, link  # `start` keeps its input alive
        self._ready = torch.cuda.current_stream().record_event()
        self._pending: Pending | None = None
        link.hold(self._begin)

    def _begin(self) -> None:
        main = torch.cuda.current_stream()
        self._side.wait_event(self._ready)
        with torch.cuda.stream(self._side):
            self._pending = self._start().hand_over(main)

    def wait(self) -> Tensor:
        if self._pending is None:
            self._link.launch_held()
        assert self._pending is not None
        return self._pending.wait()
