"""What a checkpoint says of itself must have the right types and sane sizes, before anything is built on it.

Megatron's descriptions have no checksum, and ours may come from another tool. These raise ValueError, which
`files.reading` turns into a message that names the checkpoint.
"""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, get_origin

from megatron.config.flag import BOUNDS, Flag, flags_of


def require(holds: bool, name: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"{name} is {reprlib.repr(value)}")


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < math.inf


def check_flags(section: type, flags: Mapping[str, Any], bounded: bool) -> None:
    """Choices are not checked, as Megatron has more than we do. `bounded` is for sizes, which loops run over."""
    for each in flags_of(section):
        value = flags.get(each.name)
        if each.name in flags and not (value is None and each.default is None):
            require(_fits(each, value, bounded), each.option, value)


def _fits(flag: Flag, value: Any, bounded: bool) -> bool:
    if flag.parse and flag.type is str:
        return isinstance(value, str) and flag.parse(value) == value
    if flag.parse or get_origin(flag.type) is tuple:
        items = value if isinstance(value, tuple) else (value,)
        if str in flag.items:
            return isinstance(value, tuple) and all(isinstance(item, str) for item in items)
        if float in flag.items:
            return isinstance(value, tuple) and all(map(is_number, items))
        return all(isinstance(item, int) for item in items) and (bool(flag.parse) or len(items) == len(flag.items))
    if flag.type is int:
        bounds = flag.bounds.items() if bounded and (value or flag.default is not None) else ()  # 0 may mean unset
        return isinstance(value, int) and all(BOUNDS[word](value, limit) for word, limit in bounds)
    return is_number(value) if flag.type in (bool, float) else isinstance(value, str)


def check_position(progress: Any, counters: Any, data: Any) -> None:
    """Checks the saved values that a resume takes as they are."""
    for name, value in {"progress": progress, "data": data}.items():
        require(isinstance(value, dict | None), name, value)
    require(is_count(steps := counters.get("steps", 0)), "the optimizer's step", steps)
    if (scale := counters.get("loss_scale", {})) != {}:
        whole = scale.keys() == {"scale", "good_steps", "tolerance"} and all(map(is_number, scale.values()))
        require(whole and scale["scale"] > 0, "the loss scale", scale)
    require(is_count(consumed := (data or {}).get("consumed", 0)), "the data's position", consumed)
    if progress is None:
        return
    require("iteration" in progress, "progress", progress)
    for name, value in progress.items():
        if name == "iteration" or name.endswith("_samples"):
            require(is_count(value), name, value)
    require(is_number(seconds := progress.get("save_seconds", 0)), "save_seconds", seconds)
    require(isinstance(split := progress.get("split"), dict | None), "split", split)
    for fork in progress.get("forks", []):
        whole = fork.keys() >= {"id", "run_id", "iteration", "named"} and isinstance(fork["named"], list)
        require(whole and len(fork["named"]) == 2, "a fork", fork)
    for name, value in progress.get("schedule", {}).items():
        require(isinstance(value, str) if name.endswith("_style") else value is None or is_number(value), name, value)
