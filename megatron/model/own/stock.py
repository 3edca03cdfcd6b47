"""What a user's block may do to the stock parts in it.

The matrices of a sublayer are cut over ranks, get their memory only after the block is built, and are multiplied by
kernels that call no module. So a change to one either takes effect through its record, or is refused.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domino import private
from megatron.errors import UserError
from megatron.model.block import ON_BUILD, Block
from megatron.model.builder import Norm
from megatron.model.sublayer import SublayerModule
from megatron.parallel.shards import Records, ShardedModule

INSTEAD = (
    "You may replace or hook a norm, replace a whole sublayer, or add to its result, as in "
    "`y = (yield from self.attention(x, context)) + self.adapter(x)`."
)


class _Weight(NamedTuple):
    name: str
    parameter: nn.Parameter
    records: Records  # its module's


class _Module(NamedTuple):
    """A module as the stock block built it."""

    name: str
    module: nn.Module
    sublayer: nn.Module  # the one that it is part of, or itself
    parts: dict[str, Any]  # the attributes that must stay as they are


class StockParts(private.TorchDispatchMode):
    """A dispatch mode that sees every operator which a user's code applies to a stock weight without memory."""

    def __init__(self) -> None:
        super().__init__()
        self._weights: list[_Weight] = []
        self._absent: dict[Any, _Weight] = {}  # those without memory, by the storage of their placeholders
        self._modules: list[_Module] = []
        self._building = False

    @contextmanager
    def building(self) -> Iterator[None]:
        """Surrounds the construction of a user's block."""
        first, token, self._building = len(self._weights), ON_BUILD.set(self._adopt), True
        try:
            with self:
                yield
        finally:
            ON_BUILD.reset(token)
            self._building = False
        absent = {weight.parameter: storage for storage, weight in self._absent.items()}
        for name, parameter, records in self._weights[first:]:
            if parameter in absent and parameter.untyped_storage() is not absent[parameter]:
                raise _no_values(name, "sets the data of")
            if parameter not in absent and not parameter.is_meta and (parameter != records[parameter][0].fill).any():
                records[parameter] = (replace(records[parameter][0], fill=parameter.detach().clone()),)

    def lacks_values(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._absent

    def check(self, in_use: Container[nn.Module]) -> None:
        """Refuses any change that no pass would heed. `in_use` has the modules that the blocks still hold."""
        for name, parameter, _ in self._weights:
            if private.has_gradient_hooks(parameter):
                raise UserError(
                    f"Your block hooks the gradient of {name}. A stock weight's gradient is added up in parts, which "
                    "pass through no hook. Hook an activation, or freeze the weight with requires_grad_(False)."
                )
        for name, module, sublayer, parts in (each for each in self._modules if each.sublayer in in_use):
            forward_hooks, backward_hooks = private.hooks_of(module)
            if changed := next((key for key, part in parts.items() if getattr(module, key, None) is not part), None):
                raise UserError(f"Your block replaces {name}.{changed}, which would have no effect. {INSTEAD}")
            if backward_hooks or (forward_hooks and module is not sublayer) or "forward" in vars(module):
                raise UserError(f"Your block hooks or patches {name}, which would have no effect. {INSTEAD}")

    def _adopt(self, block: Block, layer: str) -> None:
        """Notes a stock block's parts as they were built. Whole norms get their values, and the rest a shape."""
        for path, module in block.named_modules(prefix=layer):
            for parameter, stack in module.records.items() if isinstance(module, ShardedModule) else ():
                key = next(key for key, each in module.named_parameters(path) if each is parameter)
                self._weights.append(weight := _Weight(key, parameter, module.records))
                if _is_whole_norm(module):
                    parameter.data = parameter.new_full(stack[0].shape, stack[0].fill)
                else:
                    rows = sum(len(each.rows) for each in stack)
                    parameter.data = parameter.new_zeros(()).expand(rows, *stack[0].row_shape)
                    self._absent[parameter.untyped_storage()] = weight
        for place, sublayer in block.named_children():
            if not isinstance(sublayer, SublayerModule):
                continue
            free = sublayer.norm_inputs
            for path, module in sublayer.named_modules(prefix=f"{layer}.{place}"):
                if not _is_whole_norm(module):
                    unset = {key: None for key, value in vars(module).items() if value is None and key[0] != "_"}
                    parts = unset | dict(module.named_children()) | dict(module.named_parameters(recurse=False))
                    fixed = {key: part for key, part in parts.items() if key not in free}
                    self._modules.append(_Module(path, module, sublayer, fixed))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket.__name__
        given = [each for arg in (*args, *kwargs.values()) for each in (arg if isinstance(arg, list) else [arg])]
        absent = [each for each in given if isinstance(each, Tensor) and self.lacks_values(each)]
        if not absent or operator in ("detach", "alias") or operator.startswith("new_"):
            return func(*args, **kwargs)
        name, parameter, records = self._absent[absent[0].untyped_storage()]
        if not self._building:
            raise UserError(
                f"Your block's forward uses {name}, of which a rank has only a part. Call the sublayer instead."
            )
        numbers = [each for each in args[1:] if isinstance(each, int | float)]
        if len(numbers) < len(args) - 1:
            raise _no_values(name, f"applies {operator} to")
        match operator, numbers:
            case ("zero_", []) | ("fill_", [_]):
                stack = [replace(each, std=0.0, fill=float(sum(numbers)), quantile=None) for each in records[parameter]]
            case ("normal_", [] | [0] | [0, _]) if parameter.dim() <= 2:
                std = numbers[1] if numbers[1:] else 1.0
                stack = [replace(each, std=std, fill=0.0, quantile=None) for each in records[parameter]]
            case ("mul_" | "div_", [number]) if not any(each.quantile for each in records[parameter]):
                factor = number if operator == "mul_" else 1 / number
                stack = [replace(each, std=each.std * factor, fill=each.fill * factor) for each in records[parameter]]
            case _:
                raise _no_values(name, f"applies {operator} to")
        records[parameter] = tuple(stack)
        return args[0]


def _is_whole_norm(module: nn.Module) -> bool:
    return isinstance(module, Norm) and all(stack[0].cut is None for stack in module.records.values())


def _no_values(name: str, does: str) -> UserError:
    return UserError(
        f"Your block {does} {name}, which has no values yet and may be cut over ranks. It cannot be read or "
        "parametrized. Set how all of it starts with nn.init.zeros_, ones_, constant_ or normal_ (of mean 0), or "
        "scale that with mul_."
    )
