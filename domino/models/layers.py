"""What stands in for the `forward` of a layer that is cut over the ranks.

A column linear holds some outputs and sends nothing. A row linear holds some inputs, and its outputs are summed. An
embedding holds some of the vocabulary, and is summed too. Backward communicates at the same places.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from domino.collectives import all_gather, all_reduce
from domino.group import Group
from domino.models.parts import chunk_sizes
from domino.models.tasks import current, draw_alike, draw_apart, wait
from domino.private import in_backward
from domino.slices import cut

if TYPE_CHECKING:
    from domino.models.binding import Binding
    from domino.models.layout import Layout

Compute = Callable[[Tensor], Tensor]
Local = Callable[["Binding", Tensor], Tensor]  # `Cut.compute`, alone or inside an adapter


@dataclass(eq=False)
class Cut:
    """`name`'s parameters are cut into `units` equal blocks, such as heads, of which ranks may hold unequal counts.

    `replicated` says that the activation on the cut side is whole on every rank all the same.
    """

    name: str
    module: Any
    group: Group
    units: int
    replicated: bool = False

    dims: ClassVar[dict[str, int]]  # the parameters that are cut, and along what
    factor: ClassVar[str | None] = None  # the factor of a LoRA adapter that is cut as the weight is
    kind: ClassVar[type[nn.Module]] = nn.Linear

    def __post_init__(self) -> None:
        length, ranks = self.module.weight.shape[self.dims["weight"]], self.group.size
        counts = chunk_sizes(self.units, ranks)
        if 0 in counts:
            counts = [len(part) for part in cut(self.units, ranks)]
        self.sizes = [count * (length // self.units) for count in counts]
        self.start, self.size = sum(self.sizes[: self.group.rank]), self.sizes[self.group.rank]
        self.needs_recut = self.sizes != chunk_sizes(length, ranks)
        self.places = [(self.module, key) for key in self.dims if getattr(self.module, key) is not None]
        self._in_adapter = False

    def install(self, layout: Layout) -> None:
        self.layout, self.module.forward = layout, self

    def __call__(self, input: Tensor, adapter: Compute | None = None) -> Tensor:
        """An `adapter` calls this layer in turn, and adds to its output before any collective."""
        binding = self.layout.binding
        if binding is None or (current() is None and not in_backward()):
            raise ValueError(f"{self.name} is cut over the ranks: call the model that was parallelized, not its parts")
        if self._in_adapter:
            return self.compute(binding, input)
        compute = self.compute if adapter is None else partial(self._adapted, adapter)
        if self in binding.gathered:
            return self.forward(compute, binding, input, self.group.exact, True)
        group = self.group if self.group.codec is None or torch.is_grad_enabled() else self.group.exact
        return self.forward(compute, binding, input, group, self.replicated)

    def _adapted(self, adapter: Compute, binding: Binding, x: Tensor) -> Tensor:
        self._seed_adapter(x.device)
        self._in_adapter = True
        try:
            return adapter(x)
        finally:
            self._in_adapter = False

    def _seed_adapter(self, device: torch.device) -> None:
        """Seeds the dropout on the adapter's input, which every rank holds."""
        draw_alike(device)

    def compute(self, binding: Binding, x: Tensor) -> Tensor:
        """Does the layer's work on this rank's part of its weights."""
        raise NotImplementedError

    def forward(self, compute: Local, binding: Binding, x: Tensor, group: Group, replicated: bool) -> Tensor:
        raise NotImplementedError

    def __reduce__(self) -> NoReturn:
        raise ValueError(
            "a parallel model cannot be copied or pickled, nor can its cut layers, as for PEFT's modules_to_save: "
            "copy before parallelize, or use domino.full_state_dict"
        )


class Column(Cut):
    dims: ClassVar = {"weight": 0, "bias": 0}
    factor = "lora_B"

    def compute(self, binding: Binding, x: Tensor) -> Tensor:
        return binding.linear(self, x, len(self.places) > 1)

    def forward(self, compute: Local, binding: Binding, x: Tensor, group: Group, replicated: bool) -> Tensor:
        out = compute(binding, x)
        if not replicated:
            draw_apart(x.device, group.rank)
            return out
        return wait(all_gather(out.reshape(-1, self.size), group, self.sizes, 1), x.device).view(*x.shape[:-1], -1)


class Row(Cut):
    dims: ClassVar = {"weight": 1}
    factor = "lora_A"

    def _seed_adapter(self, device: torch.device) -> None:
        draw_apart(device, self.group.rank)

    def compute(self, binding: Binding, x: Tensor) -> Tensor:
        return binding.linear(self, x, False)

    def forward(self, compute: Local, binding: Binding, x: Tensor, group: Group, replicated: bool) -> Tensor:
        if x.shape[-1] != (width := sum(self.sizes) if replicated else self.size):
            raise ValueError(
                f"the row linear {self.name} got {x.shape[-1]} inputs in place of {width}: they must come from column "
                "linears, through work that treats each of their outputs, or each head, alone"
            )
        own = x.narrow(-1, self.start, self.size) if replicated else x
        out = wait(all_reduce(compute(binding, own), group, overwrite=True), x.device)
        bias = vars(self.module).get("bias")
        return out if bias is None else out + bias.to(out.dtype)


class Vocabulary(Cut):
    dims: ClassVar = {"weight": 0}
    kind = nn.Embedding

    def compute(self, binding: Binding, x: Tensor) -> Tensor:
        binding.bind_cut(self)
        table, padding = self.module, self.module.padding_idx
        held = padding is not None and self.start <= padding < self.start + self.size
        vars(table)["padding_idx"] = padding - self.start if held else None
        try:
            return type(table).forward(table, x)  # a subclass may scale the rows
        finally:
            vars(table)["padding_idx"] = padding

    def forward(self, compute: Local, binding: Binding, x: Tensor, group: Group, replicated: bool) -> Tensor:
        own, elsewhere = locate(x, self.start, self.size)
        rows = compute(binding, own).masked_fill(elsewhere.unsqueeze(-1), 0)
        return wait(all_reduce(rows, group, overwrite=True), x.device)


def locate(ids: Tensor, start: int, size: int) -> tuple[Tensor, Tensor]:
    """Each id's place among the `size` from `start` on, or any place if it is elsewhere, and which are elsewhere."""
    shifted = ids - start
    own = shifted.clamp(0, size - 1)
    return own, own != shifted


def require_plain(name: str, module: nn.Module, style: type[Cut]) -> None:
    """Refuses a layer whose weight or forward is not the one that `style` knows."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if style is Vocabulary:
        known = isinstance(module, nn.Embedding) and not (module.max_norm or module.sparse or module.scale_grad_by_freq)
    else:
        known = type(module).forward is nn.Linear.forward
    if not known or type(weight) is not nn.Parameter or "forward" in vars(module):
        raise ValueError(
            f"{name} is a {type(module).__name__}, and only a plain nn.{style.kind.__name__} can be cut: "
            "leave out quantization, device maps and adapters other than PEFT's LoRA, and call fully_shard afterwards"
        )


def cuts_of(model: nn.Module) -> list[Cut]:
    return [forward for module in model.modules() if isinstance(forward := vars(module).get("forward"), Cut)]
