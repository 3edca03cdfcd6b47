"""A bucket: parameters whose weights and gradients travel together. Data parallelism and ZeRO are this one mechanism.

Each bucket has a *shard* group, which cuts its state, and a *replica* group, which repeats it. Gradients are
reduce-scattered over the first and all-reduced over the second; updated weights are all-gathered over the first.

    stage  shard group  whole weights       whole gradients
    0      this rank    kept                kept
    1      the fsdp     kept                kept, reduced once a step
    2      axes         kept                only during the bucket's backward, reduced in each micro-batch
    3                   only while in use   as 2

A bucket of frozen weights has no gradients and no wider master. It never changes, so only stage 3 cuts it.
An offloaded bucket has its master on the host, and on the device a copy of it in the weights' type.
A *split* bucket keeps only its master's remainders (remainders.py). The rest is this rank's rows of the whole weights.
"""

from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from domino import private
from domino.compression import BLOCK
from domino.compression.codec import Codec
from domino.group import Group
from domino.pending import Pending, TwoSteps
from megatron.parallel.remainders import REMAINDER
from megatron.parallel.shards import Records
from megatron.spec.buckets import Slot, lay_out, stage_of

HostBuffer = Callable[[int, torch.dtype], Tensor]  # makes so many zeros on the host


class Bucket:
    def __init__(
        self,
        records: Records,
        shards: Group,
        replicas: Group,
        stage: int,
        grad_dtype: torch.dtype | None,
        host_buffer: HostBuffer | None = None,
        remainders: bool = False,
    ) -> None:
        """With no `grad_dtype` it keeps no gradients, and can only be evaluated. With `host_buffer` it is offloaded.

        With `remainders` it is split, if the device would otherwise keep both bf16 weights and their master.
        """
        self.shards, self.replicas, self._host_buffer = shards, replicas, host_buffer
        self.frozen = next(iter(records.values()))[0].frozen
        self.stage = stage_of(stage, shards.size, self.frozen)
        self.repeated_over = [replicas] if self.stage else [replicas, shards]
        grad_dtype = None if self.frozen else grad_dtype
        laid_out = lay_out(records.values(), *((shards.size, shards.rank) if self.stage else (1, 0)))
        self.slots = [slot for slots in laid_out for slot in slots]
        self._places = [
            (parameter, slice(slots[0].whole.start, slots[-1].whole.stop), (-1, *slots[0].rectangle.row_shape))
            for parameter, slots in zip(records, laid_out)
        ]
        whole_size, shard_size, like = self.slots[-1].whole.stop, self.slots[-1].share.stop, next(iter(records))
        self.weights = like.new_zeros(whole_size)
        for parameter, place, shape in self._places:
            parameter.data = self.weights[place].view(shape)
            parameter.grad_dtype = grad_dtype
        self.master_dtype = like.dtype if self.frozen else torch.promote_types(like.dtype, torch.float32)
        keeps_both = self.stage < 3 and not self.frozen and not self.offloaded
        self.split = remainders and keeps_both and like.dtype == torch.bfloat16
        shared = self.stage == 0 and self.master_dtype == like.dtype and not self.offloaded
        stored_dtype = REMAINDER if self.split else self.master_dtype
        self.master = self.weights if shared else self.new_state(shard_size, stored_dtype)
        self.copy: Tensor | None = None  # the master in the weights' type, which each update writes too
        if self.stage == 0 and not shared:
            self.copy = self.weights
        elif self.offloaded:
            self.copy = like.new_zeros(shard_size)
        # Stage 1 has no more use for the whole gradients once they are sent, so their sum comes back in their place.
        grads_size = max(whole_size, shard_size) if self.stage == 1 else shard_size
        self._kept_grads = like.new_zeros(grads_size if grad_dtype else 0, dtype=grad_dtype)
        self.grad_shard = self._kept_grads[:shard_size]

        self._grads: Tensor | None = None
        self._current = True  # the whole weights are in memory, and are the master's
        self._users: set[Hashable] = set()
        self._gathering: Pending | None = None
        self._scattering: Pending | None = None
        self._summing: Pending | None = None
        self._final = False
        self._codec: Codec | None = None
        self._free_weights()
        if self.stage < 2 and grad_dtype:
            self._attach(self._kept_grads)

    @property
    def params_held(self) -> int:
        """Parameter elements that this rank keeps between steps."""
        return sum(len(s.rows if self.stage == 3 else s.rectangle.rows) * s.rectangle.width for s in self.slots)

    @property
    def offloaded(self) -> bool:
        return self._host_buffer is not None

    def new_state(self, size: int, dtype: torch.dtype) -> Tensor:
        """Returns zeros in the memory that holds the master."""
        return self._host_buffer(size, dtype) if self._host_buffer else self.weights.new_zeros(size, dtype=dtype)

    def own_weights(self, slot: Slot) -> Tensor:
        """Returns a flat view of this rank's rows in the whole weights."""
        start = slot.whole.start + (slot.rows.start - slot.rectangle.rows.start) * slot.rectangle.width
        return self.weights[start : start + len(slot.rows) * slot.rectangle.width]

    def master_changed(self, copied: bool) -> None:
        if self.stage:
            self._current = False
        if self.copy is not None and not copied and not self.split:
            self.copy.copy_(self.master, non_blocking=True)

    def request(self, user: Hashable) -> None:
        """Starts to gather the whole weights, unless they are here. They stay until `user` releases them."""
        self._users.add(user)
        if not self._current and self._gathering is None:
            self._gathering = self.shards.all_gather(self._weight_shard())

    def _weight_shard(self) -> Tensor:
        """Returns this rank's shard in the weights' type."""
        if not self.split:
            return self.master.to(self.weights.dtype) if self.copy is None else self.copy
        shard = self.weights.new_zeros(len(self.master))
        private.foreach_copy_([shard[slot.owned] for slot in self.slots], list(map(self.own_weights, self.slots)))
        return shard

    def acquire(self, user: Hashable) -> None:
        self.request(user)
        if self._gathering is not None:
            gathered, self._gathering = self._gathering.wait(), None
            if self.stage == 3:
                self.weights.untyped_storage().resize_(self.weights.nbytes)
            for whole, shares in self._pairs(self.weights, gathered):
                whole.copy_(shares)
            self._current = True

    def release(self, user: Hashable) -> None:
        self._users.discard(user)
        if not self._users:
            self._free_weights()

    def _free_weights(self) -> None:
        # Resizing the storage keeps valid every view that autograd has saved.
        if self.stage == 3:
            self.weights.untyped_storage().resize_(0)
            self._current = False

    def zero_grads(self) -> None:
        self._kept_grads.zero_()

    def open_grads(self) -> None:
        """Gives every parameter a `.grad` that backward adds to in place."""
        if self._grads is None and not self.frozen:
            self._attach(self.grad_shard.new_zeros(len(self.weights)))

    def _attach(self, grads: Tensor | None) -> None:
        self._grads = grads
        for parameter, place, shape in self._places:
            parameter.grad = None if grads is None else grads[place].view(shape)

    def reduce(self, final: bool, codec: Codec | None) -> None:
        """Launches what a micro-batch's end calls for. `final` marks the step's last micro-batch."""
        self.settle()
        self._final, self._codec = final, codec
        if self.stage >= 2 or (self.stage == 1 and final):
            assert self._grads is not None
            each = len(self.grad_shard)
            padded = self.shards.size * (each + -each % BLOCK if codec else each)  # an odd length would not be rotated
            packed = self._grads.new_empty(padded) if padded == self._dense_size else self._grads.new_zeros(padded)
            for whole, shares in self._pairs(self._grads, packed):
                shares.copy_(whole)
            self._scattering = self.shards.with_codec(codec).reduce_scatter(packed)
            if self.stage >= 2:
                self._attach(None)
        elif final:
            self._summing = self.replicas.with_codec(codec).all_reduce(self.grad_shard)

    def settle(self) -> bool:
        """Waits for the step that holds buffers, and launches the next. Returns whether that one holds buffers too.

        The reduce-scatter of a step's last micro-batch is followed by the sum over replicas. An exact one is in place.
        """
        if self._scattering is not None:
            arrived = self._scattering.wait()[: len(self.grad_shard)]
            if self.stage == 1:
                self.grad_shard.copy_(arrived)
            else:
                self.grad_shard += arrived
            self._scattering = None
            if self._final:
                coded = self.replicas.with_codec(self._codec).coded(self.grad_shard)
                self._summing = (coded.all_reduce_rounding_once if coded else self.replicas.all_reduce)(self.grad_shard)
        elif isinstance(self._summing, TwoSteps):
            self._summing = self._summing.advance()
        elif self._codec:
            self.finish()
        return bool(self._codec and self._summing)

    def finish(self) -> None:
        if self._summing is not None:
            self._summing.wait()
            self._summing = None

    def abandon(self) -> None:
        self._gathering = self._scattering = self._summing = None
        self._users.clear()
        self._free_weights()
        if self.stage >= 2:
            self._attach(None)

    @property
    def _dense_size(self) -> int:
        return sum(slot.whole.stop - slot.whole.start for slot in self.slots)

    def _pairs(self, whole: Tensor, shards: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of whole parameters and of all ranks' shards end to end: one or two for each rectangle."""
        shards = shards.view(self.shards.size, -1)
        for slot in self.slots:
            values, shares = whole[slot.whole], shards[:, slot.share]
            each = shares.shape[1]
            full, rest = divmod(len(values), each)
            yield values[: full * each].view(full, each), shares[:full]
            if rest:
                yield values[full * each :], shares[full, :rest]
