"""The ways to save memory that the search chooses among, as changes to a job's flags.

Each way starts at its full extent, and is then cut back to the least with which the job still fits.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from megatron.config import Config
from megatron.spec.model import spec_of
from megatron.spec.sublayers import modules_of

Change = dict[str, Any]

NOTHING: Change = {
    **dict.fromkeys(("recompute_granularity", "recompute_method", "recompute_num_layers")),
    "recompute_modules": (),
    "keep_attention_output": False,
    "cpu_offloading_num_layers": 0,
    "fine_grained_activation_offloading": False,
    "checkpoint_in_cpu": False,
}
SELECTIVE = NOTHING | {"recompute_granularity": "selective"}
FULL = NOTHING | {"recompute_granularity": "full"}
KEPT_ATTENTION = FULL | {"keep_attention_output": True}
INPUTS_ON_HOST = {"checkpoint_in_cpu": True}
SHARES = (0.25, 0.5, 0.75, 1.0)  # of the optimizer's state


def optimizer_on_host(share: float) -> Change:
    return {"optimizer_cpu_offload": share > 0, "optimizer_offload_fraction": share or 1.0}


def all_modules(config: Config) -> Change:
    return SELECTIVE | {"recompute_modules": tuple(modules_of(spec_of(config).sublayers))}


def layers_on_host(config: Config) -> Change:
    """Offloads what selective recompute leaves of every layer, which is cheaper than sending all of it."""
    return SELECTIVE | {"cpu_offloading_num_layers": config.model.num_layers}


def is_costly(config: Config) -> bool:
    """Says whether the job saves activations by more than the default selective recompute."""
    flags = config.parallel
    return flags.recompute_granularity == "full" or bool(flags.recompute_modules) or config.offload.moves_activations


def in_full(config: Config) -> Change:
    """Returns the change that undoes `cut_back`."""
    if config.parallel.recompute_modules:
        return all_modules(config)
    if config.offload.cpu_offloading_num_layers:
        return layers_on_host(config)
    return {"recompute_method": None, "recompute_num_layers": None}


def cut_back(config: Config, layers: int, fits: Callable[[Change], bool]) -> Change:
    """Returns the change to the least of the job's way that `fits`. Its longest stage has so many `layers`."""
    if names := config.parallel.recompute_modules:
        # Each kind of sublayer lists its costliest module first, and the norms, which come before all, are cheapest.
        for name in (*names[1:], names[0]):
            fewer = tuple(each for each in names if each != name)
            if fewer and fits({"recompute_modules": fewer}):
                names = fewer
        return {"recompute_modules": names}
    if config.offload.cpu_offloading_num_layers:
        changes: list[Change] = [{"cpu_offloading_num_layers": count} for count in range(1, layers + 1)]
    else:
        changes = [{"recompute_method": "block", "recompute_num_layers": count} for count in range(1, layers)]
    at = bisect_left(changes, True, key=fits)
    return changes[at] if at < len(changes) else {}
