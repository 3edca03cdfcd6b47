"""Fills a transformers model that was cut on the meta device. Each rank reads only its own parts of the files."""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from domino.group import Group
from domino.models.agreement import draw_seed, exchange
from domino.models.fsdp import reshard
from domino.models.layout import layout_of
from domino.models.lora import base_layer
from domino.models.parts import local, own_index
from domino.private import version


@torch.no_grad()
def load_pretrained(model: nn.Module, name_or_folder: str | Path) -> None:
    """Gives a parallel transformers model the weights of a folder or of a model on the Hub. Every rank calls it.

    A model on the meta device gets memory for this rank's parts, and its LoRA adapters their usual first values.
    """
    layout = layout_of(model)
    reshard(model)
    with ExitStack() as files:
        problem = None
        try:
            sources = _sources(layout.model, _open(name_or_folder, files))
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            problem = f"cannot load {name_or_folder}: {error}"
        if any(row[0] for row in exchange([problem is not None], Group(dist.group.WORLD))):
            raise ValueError(problem or f"another rank cannot load {name_or_folder}")
        if layout.device.type == "meta":
            model.to_empty(device=layout.mesh.device_type if layout.mesh else "cpu")
            _start_adapters(layout.model)
        state = layout.model.state_dict()
        for name, source in sources.items():
            if (own := local(state[name])).numel():
                own.copy_(source[own_index(state[name]) or ...])


def _open(name_or_folder: str | Path, files: ExitStack) -> dict[str, Any]:
    """Returns each stored tensor by its name, as something that reads from the file when it is indexed."""
    folder = Path(name_or_folder)
    if not folder.is_dir():
        folder = Path(snapshot_download(str(name_or_folder), allow_patterns="model*.safetensors*"))
    names = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").exists() and not (folder / "model.safetensors").exists():
        names = set(json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"].values())
    opened = [files.enter_context(safe_open(folder / name, "pt")) for name in sorted(names)]
    return {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118


def _sources(model: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored tensor for each name in the model's state dict, but for adapters and repeats of a tie."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    state = model.state_dict(keep_vars=True)
    names = {name.replace(".base_layer.", "."): name for name in state if ".lora_" not in name}
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    sources = {}
    for key, source in stored.items():
        renamed = key if key in names else rename_source_key(key, renamings, [], model.base_model_prefix, names)[0]
        if name := names.get(renamed):
            if (shape := source.get_shape()) != list(state[name].shape):
                raise ValueError(f"its {key} has the shape {shape}, and the model's {list(state[name].shape)}")
            sources[name] = source
    filled = {state[name] for name in sources}
    if missing := [name for name in names.values() if state[name] not in filled]:
        raise ValueError(f"it has no {missing[0]}")
    if any(".lora_" in name and x.is_meta for name, x in state.items()):
        usual = all(config.init_lora_weights is True for config in model.peft_config.values())
        if not usual or any(".lora_" in name and not name.endswith(".weight") for name in state):
            raise ValueError("on the meta device, adapters must be LoRA on linears, with init_lora_weights=True")
    return sources


def _start_adapters(model: nn.Module) -> None:
    """Gives A uniform values within 1 / sqrt(inputs), and B zeros, as PEFT does. All ranks use the first's seed."""
    generator = torch.Generator().manual_seed(exchange([draw_seed()], Group(dist.group.WORLD))[0][0])
    adapters: list[Any] = [module for module in model.modules() if base_layer(module) is not module]
    for adapter in adapters:
        for a in adapter.lora_A.parameters():
            bound = 1 / math.sqrt(a.shape[1])
            local(a).copy_(
                torch.empty(a.shape, device="cpu").uniform_(-bound, bound, generator=generator)[own_index(a)]
            )
        for b in adapter.lora_B.parameters():
            local(b).zero_()


@torch.no_grad()
def fill_buffers(module: Any, device: torch.device, owner: Any = None) -> None:
    """Has transformers compute the buffers that no checkpoint has, such as RoPE's, which `to_empty` leaves unset."""
    owner = module if hasattr(module, "_init_weights") else owner
    for child in module.children():
        fill_buffers(child, device, owner)
    unset = {name: x for name in module._non_persistent_buffers_set if (x := module._buffers.get(name)) is not None}
    if not unset:
        return
    for name, x in unset.items():
        unset[name] = module._buffers[name] = torch.empty_like(x, device=device)
    # The same method starts the weights, so those are out of its reach meanwhile.
    stored: dict[str, Tensor] = module.state_dict(keep_vars=True)
    hidden = [(vars(module.get_submodule(name.rpartition(".")[0])), name.rpartition(".")[2]) for name in stored]
    try:
        for (table, key), x in zip(hidden, stored.values()):
            table[key] = torch.empty(x.shape, dtype=x.dtype, device="meta")
        owner._init_weights(module)
    finally:
        for table, key in hidden:
            del table[key]
    for name, x in unset.items():
        if module._buffers[name] is x and version(x) == 0:
            raise ValueError(f"transformers cannot compute {type(module).__name__}.{name}: use from_pretrained instead")
