"""A group's collectives, with codes on the link. Every rank decodes the same bytes, its own too, so replicas agree.

A gather, scatter, all-to-all or send rounds a value once. A sum over all ranks rounds twice however many they are:
they exchange codes, each adds its part in fp32, and they gather the codes of those sums. Two ranks send no more by
gathering each other's whole tensor, so they do that, in one step and with one rounding.

The last dimension of a tensor is a token's values. A vector is one token, of which each rank's part is coded alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from domino.compression import BLOCK, coded_width
from domino.compression.codec import Codec
from domino.pending import Pending, TwoSteps

if TYPE_CHECKING:
    from domino.group import Group

VECTOR_ROW = 8 * BLOCK  # a summed vector is cut into rows of this length, and padded to as many for each rank


class Coded:
    def __init__(self, exact: Group, codec: Codec) -> None:
        self._group, self._codec, self._ranks = exact, codec, exact.size

    @property
    def sums_in_two_steps(self) -> bool:
        return self._ranks > 2

    def all_reduce(self, x: Tensor, out: Tensor) -> Pending:
        group, codec = self._group, self._codec
        rows, width = _rows_to_sum(x)
        if not self.sums_in_two_steps:
            both = group.all_gather(codec.encode(x, rows, width).unsqueeze(0))
            return both.then(lambda terms: codec.decode(terms, width, out))

        def gather(terms: Tensor) -> Pending:
            sums = group.all_gather(codec.add(terms, width))
            return sums.then(lambda codes: codec.decode(codes.unsqueeze(0), width, out))

        return TwoSteps(self._exchange(x, rows, width), gather)

    def all_reduce_rounding_once(self, x: Tensor) -> Pending:
        """Sums terms that have been rounded on their way here. The sums are gathered as they are, into `x`."""
        if self._ranks == 2:
            return self.all_reduce(x, x)
        rows, width = _rows_to_sum(x)

        def gather(terms: Tensor) -> Pending:
            sums = self._group.all_gather(self._codec.decode(terms, width, x.new_empty(terms.shape[1] * width)))
            return sums.then(lambda whole: x.copy_(whole[: x.numel()].view(x.shape)))

        return TwoSteps(self._exchange(x, rows, width), gather)

    def all_gather(self, x: Tensor, lengths: list[int], dim: int) -> Pending:
        if dim < x.dim() - 1:
            return self._decoded(self._group.all_gather(self._encode(x), lengths), x)
        sizes = self._bytes(x, lengths)
        return self._joined(self._group.all_gather(self._encode(x).flatten(), sizes), x, lengths)

    def reduce_scatter(self, x: Tensor, lengths: list[int], dim: int) -> Pending:
        group, ranks, own = self._group, self._ranks, lengths[self._group.rank]
        out = x.new_empty(*x.shape[:dim], own, *x.shape[dim + 1 :])
        if dim < x.dim() - 1:
            terms = group.all_to_all(self._encode(x), lengths, [own] * ranks)
        else:
            sizes = self._bytes(x, lengths)
            terms = group.all_to_all(self._encode_parts(x, lengths), sizes, [sizes[group.rank]] * ranks)
        return self._summed(terms, ranks, out)

    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Pending:
        if x.dim() > 1:
            return self._decoded(self._group.all_to_all(self._encode(x), send, receive), x)
        codes = self._group.all_to_all(self._encode_parts(x, send), self._bytes(x, send), self._bytes(x, receive))
        return self._joined(codes, x, receive)

    def send(self, x: Tensor, to: int) -> Pending:
        return self._group.send(self._encode(x), to)

    def receive(self, into: Tensor, source: int) -> Pending:
        codes = into.new_empty(*into.shape[:-1], coded_width(into.shape[-1]), dtype=torch.int8)
        return self._summed(self._group.receive(codes, source), 1, into)

    def _exchange(self, x: Tensor, rows: int, width: int) -> Pending:
        """Gives every rank's codes of this rank's rows. Rows of zeros make the shares even."""
        each = [-(-rows // self._ranks)] * self._ranks
        terms = self._group.all_to_all(self._codec.encode(x, sum(each), width), each, each)
        return terms.then(lambda codes: codes.view(self._ranks, each[0], coded_width(width)))

    def _encode(self, x: Tensor) -> Tensor:
        codes = self._codec.encode(x, _rows(x), x.shape[-1])
        return codes.view(*x.shape[:-1], codes.shape[1])

    def _encode_parts(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Each rank's columns, one after another."""
        if x.dim() == 1 and min(widths) == max(widths):
            return self._encode(x.reshape(len(widths), widths[0])).flatten()
        return torch.cat([self._encode(part).flatten() for part in x.split(list(widths), -1)])

    def _bytes(self, x: Tensor, widths: Sequence[int]) -> list[int]:
        return [_rows(x) * coded_width(width) for width in widths]

    def _decode(self, codes: Tensor, terms: int, out: Tensor) -> Tensor:
        width = out.shape[-1]
        return self._codec.decode(codes.view(terms, _rows(out), coded_width(width)), width, out)

    # What waits for the codes holds no reference to the tensor that they were made from.

    def _summed(self, arriving: Pending, terms: int, out: Tensor) -> Pending:
        return arriving.then(lambda codes: self._decode(codes, terms, out))

    def _decoded(self, arriving: Pending, like: Tensor) -> Pending:
        rest, dtype = like.shape[1:], like.dtype
        return arriving.then(lambda codes: self._decode(codes, 1, codes.new_empty(len(codes), *rest, dtype=dtype)))

    def _joined(self, arriving: Pending, like: Tensor, widths: Sequence[int]) -> Pending:
        leading, dtype, sizes = like.shape[:-1], like.dtype, self._bytes(like, widths)

        def join(codes: Tensor) -> Tensor:
            outs = (codes.new_empty(*leading, width, dtype=dtype) for width in widths)
            return torch.cat([self._decode(part, 1, out) for part, out in zip(codes.split(sizes), outs)], -1)

        return arriving.then(join)


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _rows_to_sum(x: Tensor) -> tuple[int, int]:
    if x.dim() > 1:
        return _rows(x), x.shape[-1]
    width = max(1, min(x.numel(), VECTOR_ROW))
    return -(-x.numel() // width), width
