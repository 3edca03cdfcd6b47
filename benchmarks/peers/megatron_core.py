"""Megatron-Core's GPT on CPU, with its overlap of each backward all-reduce with a weight gradient."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from benchmarks.peers import Shape
from benchmarks.peers.worker import Model


class FusedAttention(nn.Module):
    """The kernel that every other contender calls. Megatron's own, without a GPU, builds the whole score matrix."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))  # from [length, batch, heads, width]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).permute(2, 0, 1, 3).flatten(2)


def gpt_model(shape: Shape) -> GPTModel:
    # The two places where the package takes a GPU for granted. With no dropout there is no generator to fork.
    torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment, return-value]
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: nullcontext()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    config = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        ffn_hidden_size=shape.mlp,
        tensor_model_parallel_size=dist.get_world_size(),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
    )
    layer = get_gpt_layer_local_spec()
    layer.submodules.self_attention.submodules.core_attention = FusedAttention
    return GPTModel(config, layer, shape.vocabulary, shape.length, share_embeddings_and_output_weights=True)


def train(package: str, gpt: GPTModel, shape: Shape) -> Model:
    positions = torch.arange(shape.length).expand(shape.batch, -1)

    def backward(tokens: Tensor, labels: Tensor) -> Tensor:
        loss = gpt(tokens, positions, None, labels=labels).mean()
        loss.backward()
        return loss.detach()

    return Model(package, gpt, backward)


def build(shape: Shape) -> Model:
    return train("megatron-core", gpt_model(shape), shape)
