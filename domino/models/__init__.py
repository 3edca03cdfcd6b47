"""Tensor parallelism with overlap for a model whose forward is ordinary code.

Start with tasks.py, then layers.py, binding.py and sliced.py. fsdp.py, ddp.py, lora.py and hf/ each fit it to one
part of the stack around it.
"""

from domino.models.hf.pretrained import load_pretrained
from domino.models.hf.trainer import parallel_trainer
from domino.models.setup import parallelize
from domino.models.weights import clip_grad_norm_, full_state_dict

__all__ = ["clip_grad_norm_", "full_state_dict", "load_pretrained", "parallel_trainer", "parallelize"]
