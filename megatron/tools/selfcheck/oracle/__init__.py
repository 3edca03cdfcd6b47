"""The model and its training step as one process would compute them, in plain PyTorch.

Every layout is judged against this package, so it shares no code with the trainer and is written for the eye: weights
are a dict of logical tensors, masks are dense, every expert runs on every token, and the optimizers are PyTorch's.
It has no dropout.
"""

from megatron.tools.selfcheck.oracle.step import Oracle
from megatron.tools.selfcheck.oracle.tensors import shapes

__all__ = ["Oracle", "shapes"]
