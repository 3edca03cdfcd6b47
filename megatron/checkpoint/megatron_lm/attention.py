"""How Megatron's checkpoints hold each kind of attention: its modules' names, and its flags."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron.checkpoint.megatron_lm.names import Module
from megatron.config.model import ModelConfig
from megatron.config.model.latent import MEGATRON_FIELDS

WRITABLE = ("multi_latent_attention", *MEGATRON_FIELDS)


def modules(model: ModelConfig) -> Iterator[Module]:
    """Yields the modules before the scores, the layer's first norm among them."""
    return _latent_attention() if model.multi_latent_attention else _attention(model)


def keeps_mlp_norm_apart(model: ModelConfig) -> bool:
    """Says whether Megatron may ask for a dense MLP's norm as a module of its own."""
    return model.multi_latent_attention


def loading_flags(model: ModelConfig) -> list[str]:
    """Returns the words without which Megatron would build another attention."""
    if model.multi_latent_attention and model.qk_layernorm and not model.q_lora_rank:
        return ["--transformer-impl", "local"]  # Transformer Engine's layers put one more norm before the queries
    return []


def renamed_flags(args: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of our flags that a checkpoint's `args` hold under another name."""
    if args.get("multi_latent_attention") and (length := args.get("original_max_position_embeddings")):
        return {"yarn_original_max_position_embeddings": length}  # from Megatron Core 0.21
    return {}


def _attention(model: ModelConfig) -> Iterator[Module]:
    yield Module("self_attention.linear_qkv.layer_norm", ("attention_norm",))
    yield Module("self_attention.linear_qkv", tuple(f"attention.{x}" for x in ("q", "gate", "k", "v")), model.kv_heads)
    yield Module("self_attention.q_layernorm", ("attention.q_norm",))
    yield Module("self_attention.k_layernorm", ("attention.k_norm",))


def _latent_attention() -> Iterator[Module]:
    yield Module("input_layernorm", ("attention_norm",))
    for part in ("q", "q_down", "q_up", "kv_down", "kv_up"):
        yield Module(f"self_attention.linear_{part}_proj", (f"attention.{part}",))
    for part in ("q", "kv"):
        yield Module(f"self_attention.{part}_layernorm", (f"attention.{part}_norm",))
        yield Module(f"self_attention.linear_{part}_up_proj.layer_norm", (f"attention.{part}_norm",))
