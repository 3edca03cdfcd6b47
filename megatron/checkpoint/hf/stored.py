"""The tensors in a Hugging Face folder, in each of the forms that `transformers` opens."""

import math
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch

from megatron.checkpoint import files
from megatron.checkpoint.files import OWN_DTYPES, PIECE_BYTES
from megatron.checkpoint.pickles import read_archive
from megatron.checkpoint.pieces import Damaged, Piece, Stored, row_blocks
from megatron.checkpoint.tokenizer_files import CONFIG
from megatron.errors import UserError

FORMS = ("model.safetensors", "pytorch_model.bin")
TYPES = OWN_DTYPES | {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
# Masks, tables of angles, and the copies of the embedding and the head in a layer of multi-token prediction.
NOT_WEIGHTS = re.compile(
    r"(.*\.)?(h\.\d+\.attn\.(masked_)?bias|inv_freq|layers\.\d+\.(embed_tokens|shared_head\.head)\.weight)"
)
# Parts of names as they are published, and as a model of `transformers` has them in memory. Files may have either.
IN_MEMORY = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    ".mlp.moe_statics.": ".mlp.gate.moe_statics.",
    ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".mlp.output_linear.weight": ".mlp.experts.down_proj",
    ".router.layer.": ".router.",
    ".attention_layer_norm.": ".input_layernorm.",
    ".feedforward_layer_norm.": ".post_attention_layernorm.",
    "backbone.": "model.",
}
FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")


def stored_tensors(folder: Path) -> dict[str, Stored]:
    for single, read in zip(FORMS, (_safetensors, read_archive)):
        index = folder / f"{single}.index.json"
        if (folder / single).exists():
            names = [single]
        elif index.exists():
            with files.reading(index):
                names = sorted(set(files.read_json(index)["weight_map"].values()))
        else:
            continue
        found = [item for name in names for item in read(folder / name).items()]
        return {key: stored for key, stored in found if not NOT_WEIGHTS.fullmatch(key)}
    raise Damaged(f"{folder} has a {CONFIG} but no model.safetensors or pytorch_model.bin.")


def respelled(tensors: dict[str, Stored], wanted: Collection[str]) -> dict[str, Stored]:
    """Returns the tensors under the names in `wanted`, where the files have another spelling of those."""
    spellings = {_in_memory(name).partition(".")[2]: name for name in wanted if name.count(".") > 1}  # a base model's
    spellings |= {_in_memory(name): name for name in wanted}
    found: dict[str, Stored] = {}
    for name, stored in tensors.items():
        parts = {name: stored} if _in_memory(name) in spellings else _by_expert(name, stored)
        for key, part in parts.items():
            proper = spellings.get(_in_memory(key), key)
            if proper in found:
                raise ValueError(f"it holds {proper} twice, under different names")
            found[proper] = part
    return found


def _in_memory(name: str) -> str:
    for published, held in IN_MEMORY.items():
        name = name.replace(published, held)
    return name


def _by_expert(name: str, stored: Stored) -> dict[str, Stored]:
    """Takes apart a tensor of all of a layer's experts, in which each has its gate's rows and then its up's."""
    if not (fused := FUSED_EXPERTS.fullmatch(name)) or len(stored.shape) != 3:
        return {name: stored}
    stems = fused[2].split("_")
    rows = -(-stored.shape[1] // len(stems))
    return {
        f"{fused[1]}.{number}.{stem}_proj.weight": expert.rows(index * rows, min(rows, stored.shape[1] - index * rows))
        for number, expert in enumerate(stored.unstack())
        for index, stem in enumerate(stems)
    }


def _safetensors(path: Path) -> dict[str, Stored]:
    tensors = {}
    for key, (type_name, shape, offset) in files.read_header(path).items():
        if type_name not in TYPES:
            raise UserError(f"{path} holds {key} as {type_name}, which megatron-domino cannot read.")
        dtype, pieces = TYPES[type_name], []
        for start, size in row_blocks(shape, dtype, PIECE_BYTES) if shape else [((), ())]:
            at = offset + sum(start) * math.prod(shape[1:]) * dtype.itemsize
            pieces.append(Piece(start, size, partial(files.read_tensor, path, at, size, dtype)))
        tensors[key] = Stored(shape, dtype, pieces)
    return tensors
