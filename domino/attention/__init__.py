"""Causal attention for slices of a sequence, on whichever kernel the device has. Start with slices.py."""

from domino.attention.documents import DocumentLimits
from domino.attention.mask import AttentionMask
from domino.attention.slices import attend

__all__ = ["AttentionMask", "DocumentLimits", "attend"]
