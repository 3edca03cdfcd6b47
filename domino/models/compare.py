"""How far a model's slices are from the model as it was written."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from domino.models.layers import Cut
from domino.models.trees import mapped
from domino.private import TorchDispatchMode, changes_an_argument

T = TypeVar("T")
Inputs = dict[Cut, tuple[int, Tensor]]  # a row linear's count of tokens, and each own feature's sum and sum of squares

_HALF = (torch.bfloat16, torch.float16)


class InFloat32(TorchDispatchMode):
    """Computes in fp32 whatever would be computed in half precision, whose rounding would hide a fault.

    Each operator's arguments are widened as it runs, so the model's weights are never copied all at once.
    """

    def __init__(self) -> None:
        super().__init__()
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (self._paused or operator.is_view or changes_an_argument(operator)):
            args, kwargs = mapped(_widened, (args, kwargs))
        return operator(*args, **kwargs)


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.float() if x.dtype in _HALF else x
    return torch.float32 if isinstance(x, torch.dtype) and x in _HALF else x


def watched(call: Callable[[], T], rows: Sequence[Cut]) -> tuple[T, Inputs]:
    """The result, and what the row linears were given. A fault shows there even if their weights start at zero."""
    inputs: Inputs = {}

    def note(row: Cut, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        x = args[0] if args else kwargs["input"]
        own = (x if x.shape[-1] == row.size else x.narrow(-1, row.start, row.size)).reshape(-1, row.size).double()
        tokens, sums = inputs.get(row, (0, 0))
        inputs[row] = tokens + len(own), sums + torch.stack([own.sum(0), own.square().sum(0)])

    with ExitStack() as hooks:
        for row in rows:
            hooks.enter_context(row.module.register_forward_hook(partial(note, row), with_kwargs=True))
        return call(), inputs


def input_errors(found: Inputs, wanted: Inputs) -> list[float]:
    """Leaves out a linear whose tokens are not dealt over the slices, such as one for an input that they share."""

    def moments(tokens: int, sums: Tensor) -> list[Tensor]:
        mean, square = sums / tokens
        return [mean, (square - mean.square()).clamp(min=0).sqrt()]

    dealt = [row for row in wanted if row in found and found[row][0] == wanted[row][0]]
    return [error(moments(*found[row]), moments(*wanted[row])) for row in dealt]


def error(found: list[Tensor], wanted: list[Tensor]) -> float:
    """The worst output's, relative to its size. One that is next to zero, and so all rounding, is not held to that."""
    if [x.shape for x in found] != [x.shape for x in wanted]:
        return math.inf
    pairs = [(_size(a - b), _size(b)) for a, b in zip(found, wanted) if b.is_floating_point() and b.numel()]
    floor = max([1e-30, *(size / 10 for _, size in pairs)])
    return max((difference / max(size, floor) for difference, size in pairs), default=0.0)


def _size(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.float().nan_to_num(0, 0, 0))) / math.sqrt(x.numel())
