"""What every module of the model is built from."""

from functools import cache, partial

import torch
from torch import Tensor

import domino
from megatron.config import Config
from megatron.fused.reference import NormWeights
from megatron.model.kernels import choose_kernels, compute_dtype
from megatron.model.rope import Rope
from megatron.parallel.dispatch_limits import DispatchLimits
from megatron.parallel.layers import Parameters
from megatron.parallel.mesh import Mesh
from megatron.parallel.offload import Offloading
from megatron.parallel.residual import Residual
from megatron.planner.memory import schedule_of
from megatron.spec.model import spec_of
from megatron.spec.schedule import Overlap
from megatron.spec.sublayers import NormSpec


class ModelBuilder:
    def __init__(self, config: Config, mesh: Mesh, stock_blocks: bool = True) -> None:
        self.config, self.model, self.mesh = config, config.model, mesh
        self.spec, self.overlap = spec_of(config), Overlap(config, mesh.layout)
        self.schedule = schedule_of(
            config, mesh.layout, mesh.device.type != "cpu"
        )  # a trial may change whether it pairs
        self.offloading = Offloading(config, mesh, self.schedule)
        self.dispatch_limits = DispatchLimits(mesh, len(self.spec.layers))
        # A user's block may replace or hook any module in it, so no kernel may then reach across two modules.
        self.stock_blocks = stock_blocks
        self.dtype = compute_dtype(config)
        self.wide_dtype = torch.promote_types(self.dtype, torch.float32)
        self.stream_dtype = self.wide_dtype if config.compute.fp32_residual_connection else self.dtype
        self.kernels = choose_kernels(config, mesh.device, mesh.any_failure, mesh.rank)
        self.random_sites: set[str] = set()  # where a user's code has drawn from PyTorch's generators
        # Layers with the same RoPE share its tables.
        self.rope = cache(partial(Rope, length=self.model.seq_length, device=mesh.device, dtype=self.dtype))


class Norm(Parameters):
    def __init__(self, builder: ModelBuilder, spec: NormSpec) -> None:
        super().__init__(spec.parameters(), builder.mesh, builder.dtype)
        self._kernel, self._spec = builder.kernels.norm, spec

    @property
    def weights(self) -> NormWeights:
        return NormWeights(self.weight, self.bias, self._spec.epsilon, self._spec.plus_one)

    def forward(self, x: Tensor) -> Tensor:
        return self._kernel(x, self.weights)


class StreamNorm(Norm):
    """This is the norm of a user's block, which may call it on a stream that is cut by columns.

    Nothing overlaps that gather.
    """

    def __init__(self, builder: ModelBuilder, spec: NormSpec) -> None:
        super().__init__(builder, spec)
        self._residual = partial(Residual, builder.mesh.tp, builder.config.parallel, hidden=spec.size)
        self._cut = builder.config.parallel.activation_sharding == "hidden"

    def forward(self, x: Tensor) -> Tensor:
        if not self._cut or x.shape[-1] == self._spec.size:
            return super().forward(x)
        return domino.run([self._residual(len(x)).apply(super().forward, x)])[0]
