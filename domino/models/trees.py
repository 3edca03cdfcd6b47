"""Nested tuples, lists and dicts, as a model takes and returns them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def mapped(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to the leaves of trees that have one structure."""
    if isinstance(tree, dict):
        return type(tree)([(key, mapped(function, x, *(other[key] for other in others))) for key, x in tree.items()])
    if isinstance(tree, tuple | list):
        items = [mapped(function, *leaves) for leaves in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree, *others)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return mapped(lambda x: function(x) if isinstance(x, Tensor) else x, tree)


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict | tuple | list):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(branch)]
    return [tree]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]
