"""Calls a custom autograd function at the least cost to the host."""

from collections.abc import Callable
from typing import Any

import torch


def entry(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without PyTorch's Python prologues in either pass.

    They serve `torch.func` and other spellings of `backward`, and cost about as much as the calls themselves.
    """
    node: Any = function._backward_cls
    node.apply = function.backward
    base: Any = super(torch.autograd.Function, function)
    return base.apply
