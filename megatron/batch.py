"""One micro-batch, as the data loader hands it to the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from domino.attention import DocumentLimits


@dataclass(frozen=True)
class Batch:
    """Every tensor is [micro-batch, sequence]. Ranks that differ only in TP, CP or PP hold the same batch."""

    tokens: Tensor  # int64
    labels: Tensor  # int64
    loss_mask: Tensor  # float32
    position_ids: Tensor  # int64; learned positions read it
    first_keys: Tensor | None = None  # the first position that each query may attend to; None without document masks
    own_positions: bool = False  # RoPE reads `position_ids` too. It is the same in all of a job's batches.
    # With limits, no pass reads `first_keys` on the host. A batch that has been moved to a GPU has them.
    limits: DocumentLimits | None = None
    padding: Tensor | None = None  # true where a token only fills its row up. It has no loss, and no router counts it.

    def examples(self) -> Tensor:
        """Returns the position at which each token's example, or document, starts. For padding it is -1."""
        starts = torch.zeros_like(self.tokens) if self.first_keys is None else self.first_keys
        return starts if self.padding is None else starts.masked_fill(self.padding, -1)

    def tensors(self) -> list[Tensor]:
        return list(self._named().values())

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns a batch with `function` applied to each tensor."""
        return replace(self, **{name: function(tensor) for name, tensor in self._named().items()})  # type: ignore[arg-type]

    def to(self, device: torch.device) -> "Batch":
        """Moves a batch from the host, without waiting for the device."""
        if device.type == "cpu":
            return self
        limits = None if self.first_keys is None else DocumentLimits.of(self.first_keys)
        return replace(self.map(lambda tensor: tensor.to(device, non_blocking=True)), limits=limits)

    def _named(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
