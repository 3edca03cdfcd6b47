"""What a layer knows besides its input: the micro-batch that all slices share, and its own slice of it."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from domino import Slice, Step
from domino.attention import AttentionMask
from domino.linear import Operand
from domino.offload import Offload
from domino.recompute import Rerun
from domino.scheduler import Meeting
from domino.slices import cut
from megatron.batch import Batch
from megatron.errors import UserError
from megatron.fused.reference import Dropout
from megatron.model.builder import ModelBuilder
from megatron.model.draws import Counters, Draws, Place
from megatron.model.residual_stream import ResidualStream
from megatron.parallel.initial import seed_from
from megatron.parallel.residual import Residual


@dataclass
class Shared:
    """One micro-batch in one stage. The dicts are by layer, and an entry lives only while slices pass through it."""

    batch: Batch
    seed: Tensor | None = None  # of hidden dropout, on the device; None outside training
    counters: Counters | None = None  # they seed PyTorch's generators; a CUDA graph has none
    draws: Draws = field(default_factory=Draws)  # of attention dropout
    auxiliary: dict[str, Any] = field(default_factory=dict)  # what each auxiliary loss keeps of it, by name
    carried: dict[tuple[str, int], Any] = field(default_factory=dict)  # what sequence slices leave for the next
    goes_on: bool = False  # more tokens will follow, as in sampling, so the last slice too leaves what they need
    meetings: dict[int, Meeting[Any, Any]] = field(default_factory=dict)
    offload: Offload | None = None  # if some of what it stores for backward moves to the host

    @property
    def training(self) -> bool:
        return self.seed is not None


class Carry(NamedTuple):
    """How a sublayer passes something on along the sequence, such as its keys and values. Gradients go back."""

    earlier: Any  # what the slice before has left, or None at the sequence's start
    wanted: bool  # whether a slice follows
    leave: Callable[[Any], None]


class Context:
    """One slice. Its tokens are counted row by row, and each CP rank holds a consecutive part of them."""

    def __init__(self, builder: ModelBuilder, shared: Shared, current: Slice) -> None:
        self._builder, self.shared, self.slice = builder, shared, current
        mesh, model = builder.mesh, builder.model
        held = cut(len(current.rows) * len(current.positions), mesh.cp.size)
        self.token_counts, self._own = [len(part) for part in held], held[mesh.cp.rank]
        self.residual = Residual(mesh.tp, builder.config.parallel, len(self._own), model.hidden_size)
        self.rope = cache(lambda tables: tables.of(shared.batch, current))
        self._visits: Counter[str] = Counter()  # a user's block may run a layer more than once
        self._draws: Counter[str] = Counter()
        self._masks: dict[int | None, AttentionMask] = {}
        self.training = shared.seed is not None
        self.module = ""  # the part of a layer that computes now, as --offload-modules names it, if it has a name

    def tokens_of(self, values: Tensor) -> Tensor:
        """This rank's tokens' entries of a [micro-batch, sequence] tensor."""
        return self.slice.of(values).reshape(-1)[self._own.start : self._own.stop]

    @cached_property
    def places(self) -> Tensor:
        """Each token's index in the flattened micro-batch."""
        tokens = self.shared.batch.tokens
        return self.tokens_of(torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape))

    @cached_property
    def since(self) -> Tensor | None:
        """Each of the slice's tokens' place in its document, [rows, length], or None without document masks."""
        if (starts := self.shared.batch.first_keys) is None:
            return None
        positions, device = self.slice.positions, self._builder.mesh.device
        return torch.arange(positions.start, positions.stop, device=device) - self.slice.of(starts).to(device)

    def mask(self, window: int | None) -> AttentionMask:
        """Returns the slice's mask, which all layers with this window share."""
        if window not in self._masks:
            batch, device = self.shared.batch, self._builder.mesh.device
            self._masks[window] = AttentionMask(self.slice, device, window, batch.first_keys, batch.limits)
        return self._masks[window]

    def carry(self, sublayer: str) -> Carry:
        """Links this slice with those before and after it. No other slice may have a turn before the link is left."""
        shared, positions = self.shared, self.slice.positions
        self._visits[sublayer] += 1
        visit = sublayer, self._visits[sublayer]
        earlier = shared.carried.pop(visit) if positions.start else None
        if shared.goes_on or positions.stop < shared.batch.tokens.shape[1]:
            return Carry(earlier, True, partial(shared.carried.__setitem__, visit))
        return Carry(earlier, False, lambda value: None)

    def rerun(self, wanted: bool, *, carrier: str | None = None, keeps_results: bool = True) -> Rerun:
        """Returns what recomputes a part of a sublayer, if that is `wanted`. A part that calls `carry` needs the same
        name as its `carrier`.
        """
        link = self._builder.mesh.link
        if carrier is None or not (wanted and torch.is_grad_enabled()):
            return Rerun(link, wanted, keeps_results=keeps_results)
        carry = self.carry(f"{carrier}.rerun")
        carry.leave(rerun := Rerun(link, wanted, carry.earlier, keeps_results=keeps_results))
        return rerun

    def stream(self, x: Tensor | ResidualStream) -> ResidualStream:
        return x if isinstance(x, ResidualStream) else ResidualStream(x, self._builder, self.residual)

    def operand(self, x: Tensor, every_token: bool = True) -> Step[Operand]:
        """A sublayer's input, from a tensor in the stream's layout that a user's block has passed."""
        if x.shape != self.residual.shape:
            raise UserError(
                f"A sublayer got shape {list(x.shape)} from your block. Pass it a tensor with the shape of the block's "
                f"input, {list(self.residual.shape)}."
            )
        return (yield from self.stream(x).normed(None, every_token))._replace(seed=self.adapter_seed)

    @cached_property
    def adapter_seed(self) -> Tensor | None:
        """The seed of LoRA's dropout in this slice, or None if nothing is dropped. Each adapter adds its own salt."""
        if self.shared.seed is None or not self._builder.config.lora.lora_dropout:
            return None
        return self.shared.seed ^ seed_from(*self._place("adapters", across_tp=True))

    def seed(self, site: str, *, across_tp: bool = False) -> int:
        """A generator's seed: the same in a rerun, and on TP ranks that hold the same activation; else different."""
        assert self.shared.counters is not None
        return seed_from(self.shared.counters, *self._place(site, across_tp))

    def attention_seed(self, site: str) -> torch.Generator | int:
        """Returns what one call of attention draws its dropout from. A rerun of the call draws the same."""
        shared, device = self.shared, self._builder.mesh.device
        if device.type == "meta":
            return 0
        self._draws[site] += 1
        # A CPU's generator has no offset. With documents, what a call uses up depends on the batch's limits.
        chained = device.type == "cuda" and shared.batch.first_keys is None
        place = self._place(site, across_tp=False)
        return shared.draws.generator(place, self._draws[site], shared.counters, device, chained=chained)

    def seeded(self, function: Callable[..., Any], site: str, *, across_tp: bool) -> Callable[..., Any]:
        """A user's function, whose random numbers then follow from `seed` in every call."""
        if self.shared.counters is None:
            return function
        seed, on_draw = self.seed(site, across_tp=across_tp), partial(self._builder.random_sites.add, site)
        return lambda *args: call_seeded(partial(function, *args), seed, self._builder.mesh.device, on_draw)

    def dropout_at(self, site: str) -> Dropout | None:
        """Hidden dropout's, for a tensor in the residual stream's layout. It repeats where `seed` does."""
        rate, seed = self._builder.model.hidden_dropout, self.shared.seed
        if seed is None or not rate:
            return None
        return Dropout(rate, seed, seed_from(*self._place(site, not self.residual.sharded)))

    def dropout(self, x: Tensor, site: str) -> Tensor:
        return self._builder.kernels.add(None, x, self.dropout_at(site))

    def _place(self, site: str, across_tp: bool) -> Place:
        mesh = self._builder.mesh
        return Place(site, self.slice.index, mesh.cp.rank, 0 if across_tp else mesh.tp.rank)


def call_seeded(
    function: Callable[[], Any], seed: int, device: torch.device, on_draw: Callable[[], None] = lambda: None
) -> Any:
    """Calls a user's function with PyTorch's, NumPy's and Python's global generators seeded, and then restores them."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])

    def positions() -> list[object]:
        _, key, *rest = np.random.get_state()
        states = [generator.get_state().numpy().tobytes() for generator in generators]
        return [*states, np.asarray(key).tobytes(), rest, random.getstate()]

    outside, numpy_state, python_state = (
        [each.get_state() for each in generators],
        np.random.get_state(),
        random.getstate(),
    )
    for generator in generators:
        generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    seeded = positions()
    try:
        return function()
    finally:
        if positions() != seeded:
            on_draw()
        for generator, state in zip(generators, outside):
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
