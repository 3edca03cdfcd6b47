"""Checkpoints with LoRA. One holds only its adapters and names its base, and opens as if it held the base too."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from megatron.checkpoint.pieces import Stored
from megatron.checkpoint.source import Base, Source, Tensors

OpenBase = Callable[[Base], Source]


def on_base(source: Source, open_base: OpenBase) -> Source:
    """Returns a checkpoint of adapters with its base's weights among its own. The base is opened when first needed."""
    if (named := source.base) is None:
        return source
    base = cache(lambda: open_base(named))

    def index() -> Tensors:
        frozen = {name: each for name, each in base().tensors["weight"].items() if name in source.spec.weights}
        return source.tensors | {"weight": frozen | source.tensors["weight"]}

    return replace(source, index=index, open_base=base)


def adapted(base: Source, flags: Mapping[str, Any], factors: Callable[[Source], dict[str, Stored]]) -> Source:
    """Returns `base` with adapters, and nothing to resume. `factors` gives their values for the result's spec."""
    source = replace(
        base,
        flags=base.flags | dict(flags),
        index=lambda: {"weight": base.tensors["weight"] | factors(source)},
        base=Base(name_of(base), str(base.path.resolve())),
        open_base=lambda: base,
        progress=None,
        counters={},
        data=None,
    )
    return source


def checked_base(source: Source) -> Base:
    """Returns what a later checkpoint says of the base: where it was found, and its checksum. This reads all of it."""
    assert source.open_base is not None
    base = source.open_base()
    return Base(name_of(base), str(base.path.resolve()), source.check_base())


def name_of(base: Source) -> str:
    """Returns a model's name on the hub if it lies in the hub's cache, and else its path."""
    if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(base.path)):
        return cached[1].replace("--", "/")
    return str(base.path.resolve())
