"""Megatron's tensors as logical ones: its names of all periods, its fused QKV and its gated first MLP matrix."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from megatron.checkpoint.pieces import Shape, Stored, join
from megatron.checkpoint.source import Source
from megatron.errors import UserError

# Names without ".weight" or ".bias". Those of a layer follow "layers.I.".
MODEL_PARTS = {
    "embedding.word_embeddings": "embedding",
    "embedding.position_embeddings": "positions",
    "final_layernorm": "final_norm",
    "final_norm": "final_norm",
    "output_layer": "output",
}
LAYER_PARTS = {
    r"input_(layer)?norm|self_attention\.linear_qkv\.layer_norm": "attention_norm",
    r"(self_)?attention\.(linear_qkv|query_key_value)": "attention.qkv",
    r"(self_)?attention\.(linear_proj|dense)": "attention.out",
    r"self_attention\.(q|k|kv)_layernorm": r"attention.\1_norm",
    r"self_attention\.linear_(q|kv)_up_proj\.layer_norm": r"attention.\1_norm",
    r"self_attention\.linear_(q|q_down|q_up|kv_down|kv_up)_proj": r"attention.\1",
    r"self_attention\.core_attention\.softmax_offset": "attention.sinks",
    r"pre_mlp_layernorm|post_attention_(layer)?norm|mlp\.linear_fc1\.layer_norm": "mlp_norm",
    r"mlp\.(linear_fc1|dense_h_to_4h)": "mlp.first",
    r"mlp\.(linear_fc2|dense_4h_to_h)": "mlp.down",
    r"mlp\.router": "moe.router",
    r"mlp\.experts\.(\d+)\.linear_fc1": r"moe.experts.\1.first",
    r"mlp\.experts\.(\d+)\.linear_fc2": r"moe.experts.\1.down",
    r"mlp\.shared_experts\.linear_fc1": "moe.shared.first",
    r"mlp\.shared_experts\.linear_fc2": "moe.shared.down",
    r"mlp\.shared_experts\.gate": "moe.shared_gate",
}
# What a depth of multi-token prediction has beside its layer.
MTP_PARTS = {"enorm": "embedding_norm", "hnorm": "hidden_norm", "eh_proj": "join", "final_layernorm": "final_norm"}
ROUTER_BIAS = ".router.bias"


class Module(NamedTuple):
    """One of Megatron's modules, and those of ours whose rows it joins."""

    name: str
    ours: tuple[str, ...]
    groups: int = 1  # each of ours is cut into this many blocks of rows, which take turns
    place: Shape = ()  # its layer and expert, where Megatron stacks them
    among: Shape = ()  # how many there are of each


def renamed(name: str, source: Source) -> str:
    """Our name for a tensor whose layer and expert are numbered over the whole model. "qkv" and "first" are fused."""
    plain, parts = name + ".weight" * name.endswith(".softmax_offset"), LAYER_PARTS
    if depth := re.fullmatch(r"mtp\.layers\.(\d+)\.(?:transformer_layer\.|mtp_model_layer\.)?(.+)", plain):
        plain, parts = f"layers.{source.model.num_layers + int(depth[1])}.{depth[2]}", parts | MTP_PARTS
    if found := re.fullmatch(r"(?:decoder\.|encoder\.)?(layers\.\d+\.)?(.+?)[._](weight|bias|expert_bias)", plain):
        layer, part, leaf = found.groups()
        if not layer and part in MODEL_PARTS:
            return f"{MODEL_PARTS[part]}.{leaf}"
        for pattern, ours in parts.items() if layer else ():
            if match := re.fullmatch(pattern, part):
                return f"{layer}{match.expand(ours)}.{leaf}"
    raise UserError(f"{source.path} holds {name}, a tensor of a feature that megatron-domino does not have.")


def unfused(name: str, shards: Sequence[Stored], source: Source) -> dict[str, Stored]:
    """The logical tensors in `name`, given its parts on each tensor-parallel rank, or its whole as one part."""
    model, weights = source.model, source.spec.weights
    stem, part, leaf = ["", *name.rsplit(".", 2)][-3:]
    if name.endswith(ROUTER_BIAS) and model.bias and name not in weights:  # zeros; see `note_router_bias`
        return {}
    if part == "qkv":
        # Rows go group by group: the group's query heads, their gates if any, its key, its value.
        whole, width = join(shards), model.head_width
        queries = model.num_attention_heads // model.kv_heads * width
        sizes = {"q": queries, **({"gate": queries} if model.attention_output_gate else {}), "k": width, "v": width}
        groups = range(0, whole.shape[0], sum(sizes.values()))
        spans = zip(sizes, accumulate(sizes.values(), initial=0), sizes.values())
        return {f"{stem}.{x}.{leaf}": join([whole.rows(g + at, n) for g in groups]) for x, at, n in spans}
    if part == "first" and model.gated:
        half = shards[0].shape[0] // 2
        halves = {"gate": 0, "up": half}
        return {f"{stem}.{x}.{leaf}": join([shard.rows(at, half) for shard in shards]) for x, at in halves.items()}
    if part == "first":
        return {f"{stem}.up.{leaf}": join(shards)}
    # The shapes tell the cut. It is not always ours, and for latent attention it differs between Megatron's layers.
    shape = weights[name].shape if name in weights else shards[0].shape
    cut = [dim for dim, (own, all_ranks) in enumerate(zip(shards[0].shape, shape)) if own != all_ranks]
    return {name: join(shards, cut[0]) if cut else shards[0]}
