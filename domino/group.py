"""Asynchronous operations on a group of ranks, without autograd. Parts may be uneven, or empty."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from domino.compression.codec import Codec
from domino.compression.collectives import Coded
from domino.link import Link
from domino.pending import Pending

# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_SUM: Any = dist.AllreduceOptions()
_SUM.reduceOp, _SUM.asyncOp = dist.ReduceOp.SUM, True


def backend_of(process_group: dist.ProcessGroup | None = None) -> str:
    """Returns the name of the group's backend. Where it has one for each device, that is the GPU's."""
    name = str(dist.get_backend(process_group))
    if name != "undefined" and ":" not in name:
        return name
    by_device = dict(pair.split(":") for pair in dist.get_backend_config(process_group).split(","))
    return by_device.get("cuda") or next(iter(by_device.values()))


class Group:
    """A process group, or this rank alone (`None`), where every operation returns its input.

    With a `codec`, floating-point tensors travel in 8 bits, and arrive rounded.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        link: Link | None = None,
        name: str = "group",
        *,
        codec: Codec | Literal["int8"] | None = None,
    ) -> None:
        if not (codec in (None, "int8") or isinstance(codec, Codec)):
            raise ValueError(f"there is no codec {codec!r}: pass codec='int8', or None to send exact values")
        self.process_group, self.link, self.name = process_group, link or Link(), name
        self.codec = Codec() if isinstance(codec, str) else codec
        if process_group is None:
            self.ranks: tuple[int, ...] = (dist.get_rank() if dist.is_initialized() else 0,)
            self.rank, self._gloo = 0, False
        else:
            self.ranks = tuple(dist.get_process_group_ranks(process_group))
            self.rank, self._gloo = process_group.rank(), backend_of(process_group) == "gloo"
        self.size = len(self.ranks)

    @property
    def exact(self) -> Group:
        """The same group without a codec, for statistics and whatever else must not be rounded."""
        return self.with_codec(None)

    def with_codec(self, codec: Codec | None) -> Group:
        if codec is self.codec:
            return self
        other = copy.copy(self)
        other.codec = codec
        return other

    def coded(self, x: Tensor) -> Coded | None:
        """How `x` travels, if it does so as codes."""
        return Coded(self.exact, self.codec) if self.codec and self.size > 1 and x.is_floating_point() else None

    def all_reduce(self, x: Tensor) -> Pending:
        """Sums `x` over the group. A contiguous `x` is overwritten."""
        if self.process_group is None or self.size == 1:
            return Pending(x, self.link)
        x = x.contiguous()  # gloo would reduce the wrong elements of a strided view
        if self.codec and (coded := self.coded(x)):
            return coded.all_reduce(x, x)
        # The commonest launch goes straight to the group: `dist.all_reduce`'s checks cost more than the launch.
        launch = self.link.record("all_reduce", self.name, self.ranks, x.nbytes)
        return Pending(x, self.link, launch, None if self.link.muted else self.process_group.allreduce([x], _SUM))

    def all_gather(self, x: Tensor, sizes: Sequence[int] | None = None, dim: int = 0) -> Pending:
        """Joins every rank's `x` along `dim`, which is 0, or 1 for matrices. `sizes` are their lengths there."""
        if self.size == 1:
            return Pending(x, self.link)
        lengths = list(sizes or [x.shape[dim]] * self.size)
        if coded := self.coded(x):
            return coded.all_gather(x, lengths, dim)
        if dim == 1:
            rows = len(x)
            flat = self.all_gather(x.reshape(-1), [rows * length for length in lengths])
            return flat.then(lambda joined: side_by_side(joined, rows, lengths))
        x = x.contiguous()
        out = x.new_empty(sum(lengths), *x.shape[1:])
        if self.link.muted:
            _imitate(out, x)
        if min(lengths) == max(lengths):
            return self._start("all_gather", out.nbytes, out, _all_gather, out, x)
        copies, own = torch.cat([x] * self.size), [len(x)] * self.size
        return self._start("all_gather", out.nbytes, out, dist.all_to_all_single, out, copies, lengths, own)

    def reduce_scatter(self, x: Tensor, sizes: Sequence[int] | None = None, dim: int = 0) -> Pending:
        """Sums `x` over the group, and leaves each rank its part along `dim`: the transpose of `all_gather`."""
        if self.size == 1:
            return Pending(x, self.link)
        lengths = list(sizes or [x.shape[dim] // self.size] * self.size)
        if coded := self.coded(x):
            return coded.reduce_scatter(x, lengths, dim)
        own = lengths[self.rank]
        if dim == 1:
            rows = len(x)
            flat = self.reduce_scatter(one_after_another(x, lengths), [rows * length for length in lengths])
            return flat.then(lambda part: part.view(rows, own))
        x = x.contiguous()
        if self.link.muted:
            return self._start("reduce_scatter", x.nbytes, x.split(lengths)[self.rank].clone(), None)
        if min(lengths) == max(lengths) and not self._gloo:
            out = x.new_empty(own, *x.shape[1:])
            return self._start("reduce_scatter", x.nbytes, out, _reduce_scatter, out, x)
        # gloo's own reduce-scatter is an all-reduce, at twice the bytes.
        parts = x.new_empty(self.size, own, *x.shape[1:])
        arguments = parts.flatten(0, 1), x, [own] * self.size, lengths
        return self._start("reduce_scatter", x.nbytes, parts, dist.all_to_all_single, *arguments).then(_sum_parts)

    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Pending:
        """Sends `send[r]` rows of `x` to each rank r in turn, and joins the `receive[r]` rows that come from it."""
        if self.size == 1:
            return Pending(x, self.link)
        if coded := self.coded(x):
            return coded.all_to_all(x, send, receive)
        x = x.contiguous()
        out = x.new_empty(sum(receive), *x.shape[1:])
        if self.link.muted:
            _imitate(out, x.split(list(send))[self.rank])
        return self._start("all_to_all", x.nbytes, out, dist.all_to_all_single, out, x, list(receive), list(send))

    def send(self, x: Tensor, to: int) -> Pending:
        """Starts sending to the global rank `to`."""
        if coded := self.coded(x):
            return coded.send(x, to)
        x = x.contiguous()
        return self._launch("send", x.nbytes, x, lambda: self._transfer(dist.isend, x, to))

    def receive(self, into: Tensor, source: int) -> Pending:
        """Starts receiving from the global rank `source`."""
        if coded := self.coded(into):
            return coded.receive(into, source)
        if self.link.muted:
            into.zero_()
        return self._launch("receive", into.nbytes, into, lambda: self._transfer(dist.irecv, into, source))

    def _transfer(self, operation: Any, x: Tensor, peer: int) -> Any:
        """NCCL runs a batch on the group's own communicator, and makes another one for a send outside a batch.

        A group's first batch needs all its ranks, so only a pair can use one.
        """
        if self.size > 2 or x.is_meta:  # a batch asks for the back end of its device, and that one has none
            return operation(x, peer, self.process_group)
        (work,) = dist.batch_isend_irecv([dist.P2POp(operation, x, peer, self.process_group)])
        return work

    def _start(self, kind: str, size: int, result: Tensor, collective: Any, *arguments: Any) -> Pending:
        return self._launch(kind, size, result, lambda: collective(*arguments, group=self.process_group, async_op=True))

    def _launch(self, kind: str, size: int, result: Tensor, start: Callable[[], Any]) -> Pending:
        launch = self.link.record(kind, self.name, self.ranks, size)
        return Pending(result, self.link, launch, None if self.link.muted else start())


def side_by_side(flat: Tensor, rows: int, widths: Sequence[int]) -> Tensor:
    """Matrices of `rows` rows that lie one after another in `flat`, joined by their columns."""
    parts = flat.split([rows * width for width in widths])
    return torch.cat([part.view(rows, width) for part, width in zip(parts, widths)], 1)


def one_after_another(matrix: Tensor, widths: Sequence[int]) -> Tensor:
    """The reverse of `side_by_side`, in one copy."""
    flat = matrix.new_empty(matrix.numel())
    for part, columns in zip(flat.split([len(matrix) * width for width in widths]), matrix.split(list(widths), 1)):
        part.view(columns.shape).copy_(columns)
    return flat


def _sum_parts(parts: Tensor) -> Tensor:
    return parts[0] + parts[1] if len(parts) == 2 else parts.sum(0)


def _imitate(out: Tensor, x: Tensor) -> None:
    """Fills a muted result with copies of this rank's own part, so that later work meets ordinary numbers."""
    if len(x) == 0:
        out.zero_()
        return
    whole, rest = divmod(len(out), len(x))
    out[: whole * len(x)].unflatten(0, (whole, len(x))).copy_(x)  # one launch, as the collective would be
    if rest:
        out[-rest:].copy_(x[:rest])
