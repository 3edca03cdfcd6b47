"""A user's own block and loss: how checkpoints name them, and what surrounds each call of a block."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from domino import Step
from domino.modes import Modes
from megatron.errors import UserError, summary
from megatron.model.block import Block
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context
from megatron.model.head import TokenLoss

_YIELD = "Call each sublayer, and Block's own forward, with `yield from`, as in `y = yield from self.mlp(x, context)`."
_ARGUMENTS = (
    "A block and its sublayers take `(x, context)`. Block's own forward can call only its own attention and MLP: "
    "to put a module of yours in their place, write the forward too."
)
_SLIPS = {"generator": _YIELD, "positional argument": _ARGUMENTS, "Operand": _ARGUMENTS}  # by Python's words for them


@dataclass(frozen=True)
class Recipe:
    """Your own parts of the model, as docs/api.md describes them.

    `block(builder, layer)` returns a module with a `forward(x, context)`, like `Block`.
    `loss` replaces each token's cross-entropy.
    """

    block: Callable[[ModelBuilder, int], nn.Module] = Block
    loss: TokenLoss | None = None

    def __post_init__(self) -> None:
        if isinstance(self.block, nn.Module) or not callable(self.block):
            raise UserError("Recipe's block must be a class or function that builds one layer from (builder, layer).")

    @property
    def names(self) -> dict[str, str | None]:
        """Returns the names of the block and the loss, as fields of `Config`."""
        block = None if self.block is Block else _name(self.block)
        return {"own_block": block, "own_loss": None if self.loss is None else _name(self.loss)}


def _name(part: Any) -> str:
    """Names a part without its module, which depends on how the program was started."""
    if not isinstance(part, partial):
        return getattr(part, "__name__", type(part).__name__)
    given = [*(("", value) for value in part.args), *sorted((f"{key}=", value) for key, value in part.keywords.items())]
    shown = [f"{key}{value!r}" for key, value in given if isinstance(value, int | float | str)]
    return f"{_name(part.func)}({', '.join(shown)})"


def run_own(block: nn.Module, name: str, x: Tensor, context: Context) -> Step[Tensor]:
    """Runs a user's block, with the global generators seeded for each turn, so that it repeats as our dropout does."""
    step, turn, who = _call(block, x, context), 0, f"{type(block).__name__}.forward, in {name},"
    shape, dtype, outside = x.shape, x.dtype, Modes.now()
    del x
    while True:
        try:
            yielded = context.seeded(next, f"{name}.{turn}", across_tp=not context.residual.sharded)(step)
        except StopIteration as stop:
            out = stop.value
            break
        except (TypeError, AttributeError) as error:
            if advice := next((advice for words, advice in _SLIPS.items() if words in str(error)), None):
                raise UserError(f"{who} failed with {summary(error)}. {advice}") from error
            raise
        if yielded is not None:
            raise UserError(f"{who} yields a {type(yielded).__name__}. {_YIELD} Give the result with `return`.")
        turn += 1
        inside = Modes.now()
        outside.set()  # the block may have yielded under no_grad or autocast
        try:
            yield
        except GeneratorExit:  # another slice failed, and this one's `with` blocks end whenever it is collected
            outside = Modes.now()
            inside.set()
            step.close()
            outside.set()
            raise
        inside.set()
    if not isinstance(out, Tensor) or out.shape != shape:
        found = f"shape {list(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
        advice = _YIELD if isinstance(out, Generator) else f"Return a tensor of its input's shape, {list(shape)}."
        raise UserError(f"{who} returned {found}. {advice}")
    return out.to(dtype)


def _call(block: nn.Module, x: Tensor, context: Context) -> Step[Any]:
    """A forward that calls no sublayer need not be a generator."""
    # ZeRO hooks a unit's input and its output, which must be two tensors even if the block does nothing.
    out = block(x.view_as(x), context)
    del x
    return (yield from out) if isinstance(out, Generator) else out
