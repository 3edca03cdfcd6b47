"""Checkpoints: ours, Megatron's and Hugging Face's, all as rectangles of logical tensors (see pieces.py)."""

from megatron.checkpoint.opening import open_checkpoint
from megatron.checkpoint.source import Source

__all__ = ["Source", "open_checkpoint"]
