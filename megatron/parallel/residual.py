"""How the residual stream lies on the TP group, and the collectives that lead into and out of a sublayer.

Activations are matrices of [tokens, hidden].

    sharding   each rank holds    into a sublayer      out of it
    none       everything         nothing              all-reduce
    sequence   some tokens        norm, all-gather     reduce-scatter
    hidden     some columns       all-gather, norm     reduce-scatter

An all-reduce is a gather and a scatter, so forward's bytes are the same in all three. A sharded stream is gathered
once more in backward, which is the price of storing only the shard. --keep-gathered-activations stores it whole.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

import domino
from domino import Group, Step
from domino.linear import Operand
from domino.pending import Pending
from domino.slices import cut
from megatron.config.parallel import ParallelConfig


class Residual:
    """The stream of one slice."""

    def __init__(self, tp: Group, flags: ParallelConfig, tokens: int, hidden: int) -> None:
        self._tp, self._keeps, sharding = tp, flags.keep_gathered_activations, flags.activation_sharding
        self.sharded = sharding != "none" and tp.size > 1
        self.unread = False  # while a branch runs whose result's values do not matter
        self._dim = int(sharding == "hidden")
        # Otherwise a norm's result is not stored, and backward runs the norm again. A norm needs whole rows, so a
        # stream that is cut by columns is gathered first.
        self.norms_first = not (flags.recomputes_norms or (self.sharded and self._dim == 1))
        self._parts = cut((tokens, hidden)[self._dim], tp.size)
        self._sizes = [len(part) for part in self._parts]
        shape = [tokens, hidden]
        if self.sharded:
            shape[self._dim] = self._sizes[tp.rank]
        self.shape, self._tokens = tuple(shape), cut(tokens, tp.size)

    def spread(self, x: Tensor, norm: Callable[[Tensor], Tensor] | None, every_token: bool = True) -> Step[Operand]:
        """The norm of the stream, whole on every rank, as the input of column-parallel matmuls.

        Without `every_token`, those of `own_tokens` will do.
        """
        if norm is not None and self.norms_first:
            x, norm = norm(x), None
        if not self.sharded or not (every_token or self._dim):
            return Operand(x, norm)
        on_shard, on_whole = (norm, None) if self._dim == 0 else (None, norm)
        whole = yield from domino.all_gather(on_shard(x) if on_shard else x, self._tp, self._sizes, self._dim)
        if self._keeps:
            return Operand(whole, on_whole)
        return Operand(whole, on_whole, x, partial(self._gather_again, on_shard))

    def _gather_again(self, norm: Callable[[Tensor], Tensor] | None, shard: Tensor) -> Pending:
        return self._tp.all_gather(norm(shard) if norm else shard, sizes=self._sizes, dim=self._dim)

    def collect(self, partial_sum: Tensor) -> Step[Tensor]:
        """Sums the output of a row-parallel matmul over the group, into the stream's layout."""
        if self.sharded:
            return domino.reduce_scatter(partial_sum, self._tp, self._sizes, self._dim, unread=self.unread)
        return domino.all_reduce(partial_sum, self._tp, overwrite=True, unread=self.unread)

    def apply(self, norm: Callable[[Tensor], Tensor], x: Tensor) -> Step[Tensor]:
        """The norm of a tensor in the stream's layout, in that layout."""
        if not (self.sharded and self._dim == 1):
            return norm(x)
        return self.own(norm((yield from domino.all_gather(x, self._tp, self._sizes, 1))))

    def own(self, whole: Tensor) -> Tensor:
        """This rank's part of a matrix that every rank holds."""
        return _narrowed(whole, self._dim, self._parts[self._tp.rank]) if self.sharded else whole

    def own_tokens(self, x: Tensor) -> Tensor:
        """This rank's part of the tokens, whatever the sharding."""
        return _narrowed(x, 0, self._tokens[self._tp.rank])

    def from_own_tokens(self, x: Tensor) -> Step[Tensor]:
        """Every rank's results for its own tokens, in the stream's layout."""
        if self.sharded and self._dim == 0:
            return x
        return self.own((yield from domino.all_gather(x, self._tp, [len(part) for part in self._tokens])))


def _narrowed(x: Tensor, dim: int, part: range) -> Tensor:
    """`x` is the whole, or that part already."""
    return x if x.shape[dim] == len(part) else x.narrow(dim, part.start, len(part))
