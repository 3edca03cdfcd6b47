"""The tally in which a sublayer states what a device and its host do for it, forward and backward.

The kernels between the matmuls are bound by memory, so each counts as so many passes over its tensor, and costs the
host as much as so many of PyTorch's operators.
"""

from dataclasses import dataclass
from typing import NamedTuple

from megatron.spec.workload import Workload


class Kernel(NamedTuple):
    passes: float
    operators: float
    fused_passes: float | None = None  # None: it has no fused form


# Passes are counted in the code. Strided ones cost more, so the first four are what an H100's profile showed.
GATED = Kernel(22, 8, 8)
ROPE = Kernel(33, 20, 4)
NORM = Kernel(13.5, 12, 10)  # with the residual sum
LOSS = Kernel(13, 40, 2)  # over the logits in fp32
ACTIVATION = Kernel(5, 3, 5)
HEAD_NORM = Kernel(7, 12)  # of queries and keys; the fused RoPE includes it
DROPOUT = Kernel(16, 24)  # likewise for the fused norm
BIAS = Kernel(1, 2)
ATTENTION = Kernel(0, 16)
MERGE = Kernel(10, 12)  # of a sequence slice's attention to itself and to earlier slices
SHUFFLE = Kernel(8, 8)  # packs heads for an all-to-all, and unpacks them
ROUTER = Kernel(20, 60, 4)  # over its logits
SORTING = Kernel(7, 50, 3)  # of routed tokens, or undoing it: by expert, and before that by rank
LOOKUP = Kernel(10, 25)
QUANTISE = Kernel(15, 40, 3)  # an FP8 operand
FUSED_OPERATORS = 19  # a Triton kernel's launches and its autograd function
LINEAR_OPERATORS = 14
EXPERT_OPERATORS = 2  # one expert's matmul, and the views that it takes
STALLED_OPERATORS = 40  # that the device waits for, once the host has read the experts' counts
FP8_SPEEDUP = 1.8


@dataclass
class Work:
    workload: Workload
    matmuls: float = 0  # FLOPs; in FP8, those of equal time
    attention: float = 0  # FLOPs
    weights: float = 0  # bytes of weights and their gradients, which each slice's matmuls pass over
    moved: float = 0  # bytes, between the matmuls
    operators: float = 0
    stalled: float = 0  # operators

    def run(self, kernel: Kernel, size: float, times: float = 1) -> None:
        """Adds a kernel that works on `size` bytes, in all slices together."""
        fused = self.workload.fused and kernel.fused_passes
        self.moved += times * size * (fused or kernel.passes)
        self.operators += times * self.workload.slices * (FUSED_OPERATORS if fused else kernel.operators)

    def multiply(self, rows: int, columns: int, tokens: float, *, fp8: bool, stacked: int = 1) -> None:
        """`rows` are those of `stacked` matrices, each of which meets `tokens` of its own."""
        workload = self.workload
        frozen = bool(workload.config.lora.lora_rank)  # then there is no weight gradient
        self.matmuls += (4 if frozen else 6) * rows * columns * tokens / (FP8_SPEEDUP if fp8 else 1)
        self.weights += (
            2 * rows * columns * workload.slices * (workload.element + (0 if frozen else workload.gradient_element))
        )
        self.operators += LINEAR_OPERATORS * workload.slices
        if fp8:
            self.run(QUANTISE, (rows + columns * stacked) / 2 * tokens * workload.element, times=2)
            if workload.config.compute.fp8_param_gather:  # each pass quantises the weights, once for all slices
                self.moved += 2 * rows * columns * (2 * workload.element + 1)
                self.operators += 2 * (FUSED_OPERATORS if workload.fused else QUANTISE.operators)

    def adapt(self, rows: int, columns: int, tokens: float) -> None:
        """Adds the FLOPs of both factors of a matrix's adapter, which never run in FP8."""
        self.matmuls += 6 * self.workload.config.lora.lora_rank * (rows + columns) * tokens
