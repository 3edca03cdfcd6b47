"""Attention for sequence slices of a transformers model, through its registries of attention and mask functions.

The model passes its mask to every layer without looking at it, so the mask carries all that a slice needs, and a
checkpointed layer finds it again in backward. No cache is involved.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from domino.attention import AttentionMask, attend
from domino.models.tasks import current
from domino.slices import Slice

IMPLEMENTATION = "domino"
_INSTEAD = 'use dim="batch"'


class Sequences:
    """One call's padding and packed documents, and the keys and values that its slices leave for later ones."""

    def __init__(
        self, positions: Tensor, real: Tensor | None, counted: Tensor | None, eager: bool, device: torch.device
    ) -> None:
        """The tensors are [rows, positions], on the host: `real` is not padding, and the loss reads those `counted`.

        `eager` is whether the model came with transformers' eager attention.
        """
        self.blocks: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}
        self.blind: Tensor | None = None
        places = torch.arange(positions.shape[1], device="cpu")
        jumps = torch.zeros(positions.shape, dtype=torch.bool, device="cpu")
        jumps[:, 1:] = positions.diff() != 1
        if real is None:
            self.first_keys = (places * jumps).cummax(1).values
            return
        real = real.bool()
        left = real.cumsum(1) == 0
        right = ~real & ~left
        if (real & (right.cumsum(1) > 0)).any():
            raise ValueError(f"attention_mask hides tokens in the middle of a row, which slices cannot: {_INSTEAD}")
        if (jumps[:, 1:] & real[:, 1:] & real[:, :-1]).any():
            raise ValueError("position_ids start again within a row: for packed documents, pass no attention_mask")
        if counted is not None and (counted & right).any():
            raise ValueError(f"labels count the padding at the end of a row: set them to -100 there, or {_INSTEAD}")
        if eager and counted is not None and (counted & left).any():
            raise ValueError(
                "labels count a prediction from left padding, where eager attention reads the whole row: set each "
                f'row\'s first label to -100, load the model with attn_implementation="sdpa", or {_INSTEAD}'
            )
        self.first_keys = left.sum(1, keepdim=True) * ~left
        self.blind = left.to(device, non_blocking=True) if left.any() else None

    def detach(self) -> None:
        """Checkpointed layers keep this object. If it kept their graph, neither would ever be freed."""
        for blocks in self.blocks.values():
            blocks[:] = [(_leaf(k), _leaf(v)) for k, v in blocks]


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


running: ContextVar[tuple[Sequences, Slice]] = ContextVar("running")  # each greenlet has its own


class _Mask:
    """What a sequence slice's layers get as their mask. It is no dataclass, which FSDP would take apart and copy."""

    def __init__(self, sequences: Sequences, piece: Slice, visible: AttentionMask) -> None:
        self.sequences, self.piece, self.visible = sequences, piece, visible


def _mask(*, device: torch.device, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    if use_vmap:
        raise ValueError(f"this model's attention mask is more than causal with a window: {_INSTEAD}")
    sequences, piece = running.get()
    window = None if local_size is None else local_size - 1
    return _Mask(sequences, piece, AttentionMask(piece, device, window, sequences.first_keys))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    name = type(module).__name__
    for extra in ("softcap", "s_aux", "position_bias"):
        if others.get(extra) is not None:
            raise ValueError(f"{name} uses {extra}, which sequence slices lack: {_INSTEAD}")
    if not isinstance(attention_mask, _Mask) or not others.get("is_causal", getattr(module, "is_causal", True)):
        raise ValueError(f"{name} is not causal, or makes a mask of its own: {_INSTEAD}")
    sequences, piece = attention_mask.sequences, attention_mask.piece
    blocks, own = sequences.blocks.setdefault(module, []), (key.transpose(1, 2), value.transpose(1, 2))
    keys, values = zip(*blocks[: piece.index], own)
    if current() is not None and piece.index < piece.count - 1:
        if len(blocks) != piece.index:
            raise ValueError(f"{name} attends more than once in a forward pass: {_INSTEAD}")
        blocks.append(own)
    query = query.transpose(1, 2)
    if torch.is_autocast_enabled(kind := query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)  # RoPE and QK norms give fp32
        query, keys, values = query.to(dtype), tuple(k.to(dtype) for k in keys), tuple(v.to(dtype) for v in values)
    seed = int(torch.randint(2**62, (), device="cpu")) if dropout else 0
    with torch.autocast(kind, enabled=False):
        out = attend(query, keys, values, attention_mask.visible, dropout, seed, scale=scaling)
    if sequences.blind is not None:  # as in PyTorch's own attention, a query that sees no key gives zeros
        out = out.masked_fill(piece.of(sequences.blind)[:, :, None, None], 0)
    return out, None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
