"""FlashAttention, which does a whole slice in one call on joined keys.

Its causal mask is aligned at the bottom right, which is what a later slice needs, and it takes windows, documents
and fewer key heads than query heads as they are. Tensors are [b, s, H, d], or [tokens, H, d] with documents.
The log-sum-exp is [b, H, s], or [H, tokens] with documents. Only sinks depend on that.
"""

import importlib
import importlib.util
from functools import cache
from typing import Any

import torch
from torch import Tensor

from domino.attention.mask import AttentionMask
from domino.attention.tile_kernels import Gradients, Result, Scores
from domino.dropout import drawing_from

aten = torch.ops.aten


def _window(mask: AttentionMask) -> dict[str, int]:
    return {"window_size_left": -1 if mask.window is None else mask.window, "window_size_right": 0}


class Flash2:
    """The FlashAttention 2 that ships inside PyTorch. PyTorch can differentiate `forward` by itself."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scores: Scores) -> Result:
        with drawing_from(scores.generator, q.device):
            out, lse, rng_state, unused, _ = aten._flash_attention_forward.default(
                q, k, v, *self._lengths(q, k, mask), scores.dropout, True, False, scale=scores.scale, **_window(mask)
            )
        return out, lse, (rng_state, unused)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, mask: AttentionMask, scores: Scores
    ) -> Gradients:
        out, lse, state = result
        lengths = self._lengths(q, k, mask)
        return aten._flash_attention_backward.default(
            grad, q, k, v, out, lse, *lengths, scores.dropout, True, *state, scale=scores.scale, **_window(mask)
        )

    @staticmethod
    def _lengths(q: Tensor, k: Tensor, mask: AttentionMask) -> tuple[Tensor | None, Tensor | None, int, int]:
        return mask.documents[:4] if mask.has_documents else (None, None, q.shape[1], k.shape[1])


class Flash3:
    """FlashAttention 3, a separate package for Hopper GPUs. It has no dropout."""

    @staticmethod
    @cache
    def installed() -> bool:
        """Importing the package registers its operators. Early releases have none, and are not used."""
        if importlib.util.find_spec("flash_attn_interface") is None:
            return False
        importlib.import_module("flash_attn_interface")
        return hasattr(torch.ops.flash_attn_3, "fwd") and hasattr(torch.ops.flash_attn_3, "bwd")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scores: Scores) -> Result:
        out, lse, *_ = torch.ops.flash_attn_3.fwd(q, k, v, num_splits=1, **self._options(mask, scores))
        return out, lse.contiguous(), None

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, mask: AttentionMask, scores: Scores
    ) -> Gradients:
        out, lse, _ = result
        # Releases differ in what they return, but all fill the gradients that they are given.
        grad_q, grad_k, grad_v = (x.new_empty(x.shape) for x in (q, k, v))
        options = self._options(mask, scores) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
        torch.ops.flash_attn_3.bwd(grad.contiguous(), q, k, v, out, lse, grad_q, grad_k, grad_v, **options)
        return grad_q, grad_k, grad_v

    @staticmethod
    def _options(mask: AttentionMask, scores: Scores) -> dict[str, Any]:
        options: dict[str, Any] = {"softmax_scale": scores.scale, "is_causal": True, **_window(mask)}
        if mask.has_documents:
            options.update(zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), mask.documents))
        return options


FlashKernel = Flash2 | Flash3
