"""Ulysses: ranks hold parts of a slice's tokens, and trade them for heads around attention.

Going in, one all-to-all carries queries, keys and values: each rank gets all tokens of its query heads and of the
key-value heads that they read. A key-value head that several ranks read is sent to each. Coming out, one carries the
attention's output back. Head and token counts may be uneven or zero, and no padding is sent. A row of what is
sent is one head of one token, so that a block of 8-bit codes never mixes tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import domino
from domino import Group, Step
from domino.group import side_by_side
from domino.slices import share
from megatron.config.layout import kv_heads_of


class Ulysses:
    def __init__(self, cp: Group, heads: range, queries_per_kv: int | None, width: int, device: torch.device) -> None:
        """`heads` are the query heads of this rank's projection, counted over the whole model.

        Without `queries_per_kv`, each head's row holds its key and value too. `width` is that of a head's output.
        """
        self._cp, self._width = cp, width
        kv_heads = kv_heads_of(heads, queries_per_kv or 1)
        order: list[int] = []
        self._queries, self._all = [], []
        for rank in range(cp.size):
            part = share(len(heads), cp.size, rank)
            theirs = heads[part.start : part.stop]
            read = kv_heads_of(theirs, queries_per_kv) if queries_per_kv else ()
            keys = [len(heads) + head - kv_heads.start for head in read]
            order += [*part, *keys, *(key + len(kv_heads) for key in keys)]
            self._queries.append(len(part))
            self._all.append(len(part) + 2 * len(keys))
            if rank == cp.rank:
                self.heads = theirs
        self._order = torch.tensor(order, device=device)

    def to_heads(self, qkv: Tensor, tokens: Sequence[int]) -> Step[Tensor]:
        """[own tokens, all heads, width] to [all tokens, own heads, width]. `tokens` has every rank's count."""
        own, width = self._all[self._cp.rank], qkv.shape[2]
        send = [heads * len(qkv) for heads in self._all]
        widths = [count * width for count in tokens]
        by_head = qkv.transpose(0, 1).index_select(0, self._order).view(-1, width)
        arriving = domino.all_to_all(by_head, self._cp, send, [own * count for count in tokens])
        del qkv, by_head
        return side_by_side((yield from arriving).flatten(), own, widths).view(own, sum(tokens), width).transpose(0, 1)

    def to_tokens(self, out: Tensor, tokens: Sequence[int]) -> Step[Tensor]:
        """[all tokens, own heads x width] to [own tokens, all heads x width]."""
        own, widths = tokens[self._cp.rank], [heads * self._width for heads in self._queries]
        send, receive = [count * len(self.heads) for count in tokens], [own * heads for heads in self._queries]
        _count_mixing(self._cp, out)
        received = yield from domino.all_to_all(out.reshape(-1, self._width), self._cp, send, receive)
        return side_by_side(received.flatten(), own, widths)


class ChannelExchange:
    """The same trade for a sublayer whose heads differ in width. No codec rounds it, since a block would mix tokens."""

    def __init__(self, cp: Group, columns: Sequence[Tensor], outputs: Sequence[int]) -> None:
        """The arguments give, for each rank, the columns of the input that it needs, and how many columns of the output
        it makes.
        """
        self._cp, self._columns, self._outputs = cp, columns, outputs

    def to_heads(self, x: Tensor, tokens: Sequence[int]) -> Step[Tensor]:
        """[own tokens, all columns] to [all tokens, own columns]. `tokens` has every rank's count."""
        own, send = len(self._columns[self._cp.rank]), [len(x) * len(each) for each in self._columns]
        packed = torch.cat([x.index_select(1, each).flatten() for each in self._columns])
        arriving = domino.all_to_all(packed, self._cp.exact, send, [own * count for count in tokens])
        del x, packed
        return (yield from arriving).view(sum(tokens), own)

    def to_tokens(self, out: Tensor, tokens: Sequence[int]) -> Step[Tensor]:
        """[all tokens, own columns] to [own tokens, all columns]."""
        own = tokens[self._cp.rank]
        send, receive = [count * out.shape[1] for count in tokens], [own * width for width in self._outputs]
        _count_mixing(self._cp, out)
        return side_by_side(
            (yield from domino.all_to_all(out.flatten(), self._cp.exact, send, receive)), own, self._outputs
        )


def _count_mixing(cp: Group, out: Tensor) -> None:
    """Mixing tokens is all that lies between the two all-to-alls, and it hides a collective as a matmul does."""

    def count(_: Tensor | None = None) -> None:
        cp.link.clock += 1

    count()
    if out.requires_grad:
        out.register_hook(count)
