"""PEFT's LoRA on cut layers, with no collective of its own.

Under a column linear B is cut as the weight is, and under a row linear A is. PEFT's own forward then works on this
rank's parts, and the layer's collective follows it. The other factor is whole, as a norm is.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from domino.models.layers import Cut


def is_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def without_peft(model: Any) -> Any:
    """Returns the model inside a `PeftModel`, or any other model as it is."""
    if not is_peft(model):
        return model
    if not hasattr(type(model), "get_base_model") or model.active_peft_config.is_prompt_learning:
        raise ValueError(f"this {type(model).__name__} has prompts or mixed adapters: parallelize takes LoRA")
    return model.get_base_model()


def base_layer(module: nn.Module) -> nn.Module:
    """Returns the layer inside an adapter, or any other module as it is."""
    inner = module._modules.get("base_layer")
    return module if inner is None else inner


def cut_under(module: nn.Module) -> Cut | None:
    """Returns the cut layer that this module adapts, if there is one."""
    forward = vars(base_layer(module)).get("forward")
    return forward if isinstance(forward, Cut) and forward.module is not module else None


def cut_factors(adapter: Any, cut: Cut) -> list[nn.Module]:
    """Returns the adapter's linears that are cut as its layer is. It refuses an adapter that is not plain LoRA."""
    plain = any(f"{kind.__module__}.{kind.__name__}" == "peft.tuners.lora.layer.Linear" for kind in _kinds(adapter))
    if cut.factor is None or not plain:
        raise ValueError(
            f"{cut.name} is cut, and has an adapter from {type(adapter).__module__}. Only LoRA on a linear can be cut. "
            "An adapter on the embedding must be added before parallelize, which then leaves the vocabulary whole"
        )
    if adapter.lora_variant or any(adapter.lora_bias.values()):
        raise ValueError(f"{cut.name}'s adapter has lora_bias, use_dora or another variant of LoRA: leave that out")
    return list(getattr(adapter, cut.factor).values())


def _kinds(module: nn.Module) -> list[type]:
    """Returns the module's class, and the one that `fully_shard` derived it from, if it did."""
    kind = type(module)
    return [kind, *kind.__bases__] if kind.__name__.startswith("FSDP") else [kind]


def follow(adapter: nn.Module, cut: Cut) -> None:
    """Has the layer's collective follow the adapter."""
    forward = partial(type(adapter).forward, adapter)

    def adapted(x: Tensor, **options: Any) -> Tensor:
        if options.get("adapter_names") is not None:
            raise ValueError("a parallel model does not take adapter_names: choose one adapter with set_adapter")
        return cut(x, forward)

    adapter.forward = adapted
    watch_additions(adapter, cut)


def watch_additions(adapter: Any, cut: Cut) -> None:
    """Refuses factors that PEFT would compute from the layer's weight, and has others cut as soon as they are made."""

    def update_layer(*args: Any, **kwargs: Any) -> None:
        config = kwargs.get("config")
        start = getattr(config, "init_lora_weights", True)
        if getattr(config, "use_dora", False):
            raise ValueError(f"{cut.name} is cut, and cannot take an adapter with use_dora: leave that out")
        if start not in (True, False, "gaussian"):
            raise ValueError(f"init_lora_weights={start!r} may read {cut.name}, which is cut: call parallelize last")
        type(adapter).update_layer(adapter, *args, **kwargs)
        if "forward" in vars(adapter):  # the first factors are cut when the adapter takes the layer's place
            cut.layout.adopt(adapter)

    adapter.update_layer = update_layer


def expect_adapters(cut: Cut) -> None:
    """Has PEFT make adapters of the whole layer's size and leave them alone, which it does for this style."""
    if cut.factor is not None:
        cut.module._hf_tp_plan = "colwise_gather_output"
