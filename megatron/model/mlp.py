"""The MLP, with its width cut over TP. Experts have the same parameters, with several logical MLPs stacked in them."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from domino import Step
from domino.linear import Matmuls, Operand, linears
from domino.recompute import remade
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context
from megatron.model.sublayer import SublayerModule
from megatron.model.xielu import Xielu
from megatron.parallel.layers import Parameters, RowLinear
from megatron.spec.mlp import MlpSpec


class MLP(SublayerModule):
    def __init__(self, builder: ModelBuilder, spec: MlpSpec, closing_chunks: int | None = None) -> None:
        super().__init__(builder, spec, closing_chunks)
        self._activation: Callable[..., Tensor]
        if spec.activation == "xielu":
            self._activation = Xielu(spec.factors(), builder.mesh, builder.dtype)
        else:
            self._activation = builder.kernels.activation(spec.activation)
        if spec.limit or spec.offset:
            self._activation = partial(self._activation, limit=spec.limit, offset=spec.offset)
        self._reruns, self._redoes_activation = spec.reruns(builder.config), spec.redoes_activation(builder.config)
        self.up = Parameters(spec.up(), builder.mesh, builder.dtype)
        self.down = RowLinear(spec.down(), builder.mesh, builder.dtype)

    def forward(self, x: Operand | Tensor, context: Context) -> Step[Tensor]:
        if not isinstance(x, Operand):
            x = yield from context.operand(x)
        builder, rerun = self._builder, context.rerun(self._reruns)
        hidden = rerun.call(lambda x: remade(self.widen(x, builder.kernels.matmuls)), x)
        del x
        if builder.overlap.pauses_between_matmuls:
            yield
        step = self.down(hidden, builder.kernels.matmuls, context.residual, self.chunks(context))
        return (yield from rerun.ahead(step))

    def widen(self, x: Operand, matmuls: Matmuls) -> Operand:
        (hidden,) = linears(x, [self.up.affine], self._builder.mesh.link, matmuls)
        if self._redoes_activation:
            return Operand(hidden, self._activation, seed=x.seed)
        return Operand(self._activation(hidden), seed=x.seed)
