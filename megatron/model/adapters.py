"""LoRA in the modules: freezes the stock weights, and gives each targeted linear layer its adapters."""

from functools import partial

from torch import Tensor, nn

from domino.linear import Adapter
from megatron.errors import UserError
from megatron.fused.reference import Dropout
from megatron.model.builder import ModelBuilder
from megatron.parallel.initial import seed_from
from megatron.parallel.layers import Parameters
from megatron.parallel.shards import ShardedModule, declared
from megatron.spec.adapters import AdapterSpec, adapters_of, is_factor, path_of
from megatron.spec.weights import Rectangle


class Factors(ShardedModule):
    """This rank's part of the adapters of some projections, whose base weights are among `base`."""

    def __init__(self, builder: ModelBuilder, spec: AdapterSpec, base: tuple[Rectangle, ...]) -> None:
        super().__init__()
        mesh, lora = builder.mesh, builder.config.lora
        self.a = self.declare(mesh.position.place(spec.a), builder.dtype, mesh.device)
        bs = [self.declare(mesh.position.place(stack), builder.dtype, mesh.device) for stack in spec.b]
        self.b = nn.ParameterList(bs)
        drop = None
        if lora.lora_dropout:
            # Ranks that hold the same input draw the same mask, and no others do.
            first = self.records[self.a][0]
            own_tokens = mesh.tp.rank if first.shared_expert and mesh.layout.folded else 0
            drop = partial(_drop, builder, seed_from(first.name, first.columns, own_tokens))
        self.adapter = Adapter(self.a, bs, [_outputs(base, path) for path in spec.projections], lora.scale, drop)


def _drop(builder: ModelBuilder, salt: int, x: Tensor, seed: Tensor) -> Tensor:
    return builder.kernels.add(None, x.contiguous(), Dropout(builder.config.lora.lora_dropout, seed, salt))


def _outputs(base: tuple[Rectangle, ...], path: str) -> slice | None:
    """Returns a projection's columns of its matmul's output, or None if it has all. Every expert has the same."""
    own = [(path_of(each), len(each.rows)) for each in base if each.expert == base[0].expert]
    paths = [each for each, _ in own]
    if set(paths) == {path}:
        return None
    start = sum(rows for _, rows in own[: paths.index(path)])
    return slice(start, start + sum(rows for each, rows in own if each == path))


def freeze(unit: nn.Module) -> None:
    """Freezes the stock weights in a unit. Adapters, and the parameters that a user's block adds, still train."""
    for parameter, stack in declared(unit).items():
        if not is_factor(stack[0].name):
            parameter.requires_grad_(False)


def check_frozen(block: nn.Module) -> None:
    """Refuses a user's block that has unfrozen a stock weight, which a checkpoint of adapters would not hold."""
    for parameter, stack in declared(block).items():
        if parameter.requires_grad and not is_factor(stack[0].name):
            raise UserError(
                f"Your block unfreezes {stack[0].name}, and --lora-rank trains no stock weight. Leave it frozen, or "
                "drop the flag."
            )


def adapt(block: nn.Module, builder: ModelBuilder) -> None:
    """Gives the linear layers of a stock block the adapters that the flags ask for."""
    freeze(block)
    for layer in [each for each in block.modules() if isinstance(each, Parameters)]:
        specs = adapters_of(layer.spec.weights, builder.config.lora)
        if specs:
            factors = [Factors(builder, each, layer.records[layer.weight]) for each in specs]
            layer.lora = nn.ModuleList(factors)
            layer.affine = layer.affine._replace(adapters=tuple(each.adapter for each in factors))
