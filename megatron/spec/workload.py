"""What the sizes of a layer's activations and messages depend on, besides the layer."""

import math
from dataclasses import dataclass
from functools import cached_property

from domino.slices import share
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.spec.graphs import uses_graphs


@dataclass(frozen=True)
class Workload:
    """One micro-batch on one rank. Sizes are in bytes."""

    config: Config
    layout: Layout
    tp_rank: int
    slices: int
    gpu: bool = True

    @cached_property
    def element(self) -> int:
        """Returns the bytes of one number of the weights and activations."""
        compute = self.config.compute
        return 2 if compute.bf16 or compute.fp16 else 8 if compute.fp64 else 4

    @property
    def wide_element(self) -> int:
        """Returns the bytes of one number of the master weights and the optimizer's moments."""
        return max(self.element, 4)

    @property
    def gradient_element(self) -> int:
        return 2 if self.config.compute.main_grads_dtype == "bf16" else self.wide_element

    @property
    def stream_element(self) -> int:
        return self.wide_element if self.config.compute.fp32_residual_connection else self.element

    @cached_property
    def tokens(self) -> int:
        return math.ceil(self.config.run.micro_batch_size * self.config.model.seq_length / self.layout.cp)

    @property
    def column(self) -> int:
        """One number for each token."""
        return self.tokens * self.element

    @property
    def operand_column(self) -> int:
        """The same, as a layer's matmul stores its input. An adapter needs that unquantised."""
        return self.tokens if self.config.compute.fp8_format and not self.config.lora.lora_rank else self.column

    @property
    def sharding(self) -> str:
        return self.config.parallel.activation_sharding if self.layout.tp > 1 else "none"

    @property
    def stream_share(self) -> float:
        return 1 if self.sharding == "none" else 1 / self.layout.tp

    @property
    def gathers_again(self) -> bool:
        """Says whether a matmul stores only its shard of a gathered input."""
        return self.sharding != "none" and not self.config.parallel.keep_gathered_activations

    @property
    def input_share(self) -> float:
        return self.stream_share if self.gathers_again else 1

    @property
    def stream(self) -> float:
        """This rank's part of the residual stream."""
        return self.tokens * self.config.model.hidden_size * self.stream_element * self.stream_share

    @property
    def splits_sequence(self) -> bool:
        """Says whether any slices are cut along the sequence."""
        return self.config.parallel.input_split_dim == "seq" or self.config.run.micro_batch_size == 1

    @property
    def redoes_norms(self) -> bool:
        """Says whether backward runs the norms in front of the sublayers again, and stores none of their results."""
        return self.sharding == "hidden" or self.config.parallel.recomputes_norms

    @property
    def fused(self) -> bool:
        return self.gpu and self.config.compute.fused_kernels != "off" and not self.config.compute.fp64

    @cached_property
    def replayed(self) -> bool:
        """Says whether the passes run as CUDA graphs."""
        return self.gpu and uses_graphs(self.config)

    @property
    def dropout_mask(self) -> float:
        model = self.config.model
        if model.hidden_dropout > 0 and not self.fused:
            return self.stream_share * self.tokens * model.hidden_size
        return 0.0

    def part(self, size: int) -> int:
        return len(share(size, self.layout.tp, self.tp_rank))
