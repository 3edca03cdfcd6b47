"""Megatron's `torch` checkpoints: one file per model-parallel rank, each numbering its layers and experts from 0.

Their optimizer state is a list without names, so only weights and position are read.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from operator import index
from pathlib import Path
from typing import Any

from megatron.checkpoint.megatron_lm.args import arguments_of, megatron_source, note_router_bias
from megatron.checkpoint.megatron_lm.names import ROUTER_BIAS, renamed, unfused
from megatron.checkpoint.pickles import read_archive
from megatron.checkpoint.pieces import Damaged, Stored
from megatron.checkpoint.source import Source, Tensors
from megatron.config.parallel import MOST_RANKS
from megatron.errors import UserError

RANK_FOLDERS = "mp_rank_*"
FILE = "model_optim_rng.pt"
LAYER = re.compile(r"(?<=layers\.)(?<!mtp\.layers\.)\d+")  # multi-token prediction is on one stage
EXPERT = re.compile(r"experts\.(?:local_experts\.(\d+)\.(.+)|(linear_fc[12]\.(?:weight|bias))(\d+))$")


def open_legacy(folder: Path) -> Source:
    first = min(folder.glob(RANK_FOLDERS))
    if not first.is_dir():
        raise UserError(f"{folder} is a DeepSpeed checkpoint. Convert it to Megatron's or Hugging Face's format first.")
    common = read_archive(first / FILE)
    args = arguments_of(common, first / FILE)
    core = not any("language_model" in chunk for chunk in _chunks(common, first / FILE))
    source = megatron_source(folder, common, core, lambda: _index(folder, args, source))
    paths = sorted(folder.glob(f"mp_rank_00*/{FILE}"))  # the first stage may have no experts
    held = (item for path in paths for chunk in _chunks(read_archive(path), path) for item in _flattened(chunk))
    note_router_bias(source, (stored for name, stored in held if name.endswith(ROUTER_BIAS)))
    return source


def _index(folder: Path, args: dict[str, Any], source: Source) -> Tensors:
    tp, pp, ep = (index(args.get(f"{axis}_model_parallel_size") or 1) for axis in ("tensor", "pipeline", "expert"))
    if not 0 < tp * pp * ep <= MOST_RANKS or min(tp, pp, ep) < 1:
        raise Damaged(f"{folder} is damaged: its arguments give TP {tp}, PP {pp} and EP {ep}.")
    experts = args.get("num_experts") or 0
    if experts and (args.get("expert_tensor_parallel_size") or tp) != tp:
        raise UserError(f"{folder} has its own --expert-tensor-parallel-size. Save it with --ckpt-format torch_dist.")

    def chunks(t: int, p: int, e: int) -> list[dict[str, Stored]]:
        path = folder / (f"mp_rank_{t:02d}" + (f"_{p:03d}" if pp > 1 else "") + (f"_{e:03d}" if ep > 1 else "")) / FILE
        return [dict(_flattened(chunk)) for chunk in _chunks(read_archive(path), path)]

    shards: dict[str, dict[int, Stored]] = defaultdict(dict)
    for t, e in product(range(tp), range(ep)):
        stages = [chunks(t, p, e) for p in range(pp)]
        first_layer = 0
        for chunk in (chunk for round_ in zip(*stages) for chunk in round_):  # virtual chunks go round the stages
            for name, stored in chunk.items():
                if "word_embeddings_for_head" in name or (source.model.tied and name == "output_layer.weight"):
                    continue  # the last stage's copy of a tied embedding
                shards[renamed(_renumbered(name, first_layer, e * experts // ep), source)].setdefault(t, stored)
            first_layer += len({layer[0] for name in chunk if (layer := LAYER.search(name))})
    weights: dict[str, Stored] = {}
    for name, parts in shards.items():
        weights |= unfused(name, list(parts.values()), source)
    return {"weight": weights}


def _renumbered(name: str, first_layer: int, first_expert: int) -> str:
    name = LAYER.sub(lambda layer: str(first_layer + int(layer[0])), name)
    return EXPERT.sub(lambda m: f"experts.{first_expert + int(m[1] or m[4])}.{m[2] or m[3]}", name)


def _chunks(content: Any, path: Path) -> list[dict[str, Any]]:
    keys = [key for key in content if re.fullmatch(r"model\d*", str(key))] if isinstance(content, dict) else []
    if not keys:
        raise Damaged(f"{path} holds no model.")
    return [content[key] for key in sorted(keys, key=lambda key: (len(key), key))]


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Stored]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, {"language_model": "", "transformer": "encoder."}.get(key, f"{prefix}{key}."))
        elif isinstance(value, Stored) and "_extra_state" not in key and not key.endswith("inv_freq"):
            yield prefix + key, value
