"""AdamW, SGD and Muon on this rank's master weights.

`torch.optim` is not used, because its state is made lazily and by parameter. Here each moment is one flat buffer for
each bucket, in the layout of its shard less the weights that lack that moment. So the same shard records describe
weights and optimizer state.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from domino import private
from megatron.config import Config
from megatron.fused.reference import AdamSettings, AdamW, Span, copy_masters, scale_grads, whole_masters
from megatron.optim.exchange import Piece
from megatron.optim.muon import Muon
from megatron.optim.offload import HostSpan, Offload
from megatron.parallel.buckets import Bucket
from megatron.parallel.shards import Shard
from megatron.parallel.store import Store
from megatron.spec.buckets import Slot, staging_size
from megatron.spec.muon import extents, is_matrix

Call = tuple[bool, bool, Bucket | None]  # decoupled rate, weight decay, and a bucket that must go alone


@dataclass(frozen=True)
class Rates:
    lr: float
    decoupled_lr: float | None = None  # of the token embedding and the output layer; None: the same as `lr`
    weight_decay: float = 0.0


def _moment_dtype(name: str, config: Config, wide: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if name in config.optimizer.narrow_moments else wide


class _Moments:
    """A bucket's, at zero."""

    def __init__(self, bucket: Bucket, config: Config) -> None:
        sizes: Counter[str] = Counter()
        self._starts: dict[int, dict[str, int]] = {}  # by where the slot starts in the shard
        for slot, extent in extents(bucket.slots):
            names = config.moments(is_matrix(slot.rectangle))
            self._starts[slot.share.start] = {name: sizes[name] for name in names}
            sizes.update(dict.fromkeys(names, extent))
        wide = bucket.master_dtype
        self._buffers = {
            name: bucket.new_state(size, _moment_dtype(name, config, wide)) for name, size in sizes.items()
        }

    def of(self, first: Slot, last: Slot) -> dict[str, Tensor]:
        """Flat views, from one slot to the end of another's own rows. All between them must have the same moments."""
        size, starts = last.owned.stop - first.share.start, self._starts[first.share.start]
        return {name: self._buffers[name][start : start + size] for name, start in starts.items()}


class Optimizer:
    def __init__(self, config: Config, store: Store, adamw: AdamW, joins_spans: bool) -> None:
        """Every rank must make one.

        With `joins_spans`, neighbouring weights of a kind, and the zeros between, make one span.
        """
        self._config, self._store = config.optimizer, store
        self._kernel = adamw if self._config.method != "sgd" else self._sgd
        self.steps = 0  # successful updates
        self._calls: dict[Call, list[Span]] = {}
        self._prefetched: Iterator[tuple[Call, list[Span]]] | None = None
        self._kinds = dict.fromkeys(config.moments(False) + config.moments(True))
        self._moments: list[dict[str, Tensor]] = []  # of each of the store's slots
        pieces: list[Piece] = []

        def kind(bucket: Bucket, slot: Slot) -> tuple[bool, bool, bool, Slot | None]:
            muon = config.uses_muon and is_matrix(slot.rectangle)
            decays = slot.rectangle.role in ("matrix", "table", "filter")
            scattered = bucket.split and bucket.stage > 0  # other ranks' rows lie between this rank's weights
            alone = None if joins_spans and not muon and not scattered else slot
            return muon, slot.rectangle.vocabulary, decays, alone

        for bucket in store.buckets:
            moments = _Moments(bucket, config)
            self._moments += [moments.of(slot, slot) for slot in bucket.slots if slot.rows]
            for (muon, decoupled, decays, _), run in groupby(bucket.slots, partial(kind, bucket)):
                slots = list(run)
                owned = [slot for slot in slots if slot.rows] or slots[:1]
                part = slice(owned[0].share.start, owned[-1].owned.stop)
                copy = None if bucket.copy is None else bucket.copy[part]
                if bucket.split and copy is None:
                    copy = bucket.own_weights(owned[0])
                state = tuple(moments.of(owned[0], owned[-1]).values())
                span = (HostSpan if bucket.offloaded else Span)(
                    bucket.master[part], bucket.grad_shard[part], state, copy
                )
                if muon:
                    pieces.append(Piece(slots[0], span))
                elif len(span.master):
                    # bf16 gradients may be widened for the kernel, so they go one bucket at a time.
                    alone = bucket if bucket.grad_shard.dtype != bucket.master_dtype else None
                    self._calls.setdefault((decoupled, decays, alone), []).append(span)
        wide = torch.promote_types(store.every_bucket[0].master_dtype, torch.float32)
        on_host = sum(len(bucket.master) for bucket in store.buckets if bucket.offloaded)
        dtypes = [wide, *(_moment_dtype(name, config, wide) for name in config.moments(False))]
        staged = 0 if config.run.skip_train else staging_size(on_host)
        self._offload = Offload(store.host, store.mesh.device, staged, dtypes)
        self._muon = Muon(self._config, pieces, store.mesh, wide, self._offload) if config.uses_muon else None

    def prefetch(self) -> None:
        """Starts to fetch the offloaded state that the coming update takes first."""
        if self._prefetched is None:
            self._prefetched = self._offload.on_device(self._calls.items())

    def finish(self) -> None:
        """Waits for offloaded state to get home. Call it between steps, before the state is read or written."""
        self._prefetched = None  # a step that raised may have left it
        self._offload.finish()

    def state(self) -> dict[str, list[Shard]]:
        self.finish()
        found: dict[str, list[Shard]] = {name: [] for name in self._kinds}
        for shard, moments in zip(self._store.shards(lambda bucket: bucket.master), self._moments, strict=True):
            for name, values in moments.items():
                found[name].append(replace(shard, tensor=values.view_as(shard.tensor)))
        return found

    def update(self, rates: Rates, factor: Tensor, skip: Tensor) -> bool:
        """Steps along the gradients times `factor`, and returns whether the stored gradients now include it.

        Where `skip`, an fp32 scalar on the device, is 1, nothing changes. The caller then counts `steps`.
        """
        config, scaled = self._config, False
        if self._muon:
            if self._store.buckets:  # a pipeline's stage may train nothing
                private.foreach_mul_([bucket.grad_shard for bucket in self._store.buckets], factor)
            factor = torch.ones_like(factor)
        calls, self._prefetched = self._prefetched or self._offload.on_device(self._calls.items()), None
        for (decoupled, decays, _), spans in calls:
            lr = rates.decoupled_lr if decoupled and rates.decoupled_lr is not None else rates.lr
            decay = rates.weight_decay if decays else 0.0
            settings = AdamSettings(self.steps + 1, lr, config.adam_beta1, config.adam_beta2, decay, config.adam_eps)
            scaled = self._kernel(spans, settings, factor, skip)
        if self._muon:
            self._muon.update(rates.lr, rates.weight_decay, skip)
        self._store.master_changed(copied=True)
        return scaled or self._muon is not None

    def _sgd(self, spans: list[Span], settings: AdamSettings, factor: Tensor, skip: Tensor) -> bool:
        momentum = self._config.sgd_momentum
        for batch in whole_masters(spans):
            private.fused_sgd_(
                [span.master for span in batch],
                scale_grads(batch, factor),
                [span.moments[0] for span in batch] if momentum else [],
                weight_decay=settings.weight_decay,
                momentum=momentum,
                lr=settings.lr,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
                found_inf=skip,
            )
            copy_masters(batch)
        return True
