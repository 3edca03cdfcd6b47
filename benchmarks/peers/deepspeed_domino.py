"""DeepSpeed's Domino on CPU, in both of its schedules.

The package has only the stack of layers. Megatron's embedding and loss go around it, as in DeepSpeed's own example.
"""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import deepspeed.comm
from deepspeed.runtime.domino.transformer import DominoTransformer, ModelType
from megatron.core import parallel_state
from torch import Tensor

from benchmarks.peers import Shape
from benchmarks.peers.megatron_core import gpt_model, train
from benchmarks.peers.worker import Model


class Decoder(DominoTransformer):
    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return super().forward(hidden_states, attention_mask=None)


def build(shape: Shape, intra_layer: bool) -> Model:
    gpt = gpt_model(shape)
    # That operator takes a minute to compile, and only inference uses it.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        deepspeed.comm.init_distributed("gloo", verbose=False)
    config = SimpleNamespace(**vars(gpt.config), domino_intra_layer_overlap=intra_layer)
    gpt.decoder = Decoder(config, parallel_state, None, ModelType.encoder_or_decoder)
    return train("deepspeed", gpt, shape)


def across_layers(shape: Shape) -> Model:
    return build(shape, intra_layer=False)


def within_layers(shape: Shape) -> Model:
    return build(shape, intra_layer=True)
