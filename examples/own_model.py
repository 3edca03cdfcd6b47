"""Trains with your own block, loss and dataset. It takes the trainer's flags, and runs in every layout.

torchrun --nproc-per-node 2 examples/own_model.py --tensor-model-parallel-size 2
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from domino import Step
from megatron.api import Block, Recipe, train

VOCABULARY, LENGTH = 128, 32
FLAGS = f"""
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length {LENGTH} --max-position-embeddings {LENGTH}
    --micro-batch-size 4 --train-iters 50 --lr 1e-2 --log-interval 10 --eval-iters 0
    --tokenizer-type NullTokenizer --vocab-size {VOCABULARY}
"""


class GatedBlock(Block):
    """A layer whose whole effect is scaled by a learned number."""

    def __init__(self, builder: Any, layer: int) -> None:
        super().__init__(builder, layer)
        self.gate = nn.Parameter(torch.full((1,), 0.5))

    def forward(self, x: Tensor, context: Any) -> Step[Tensor]:
        y = yield from super().forward(x, context)
        return x + self.gate * (y - x)


def with_z_loss(cross_entropy: Tensor, log_sum_exp: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy + 1e-4 * log_sum_exp.square()


class Counting:
    """Samples that count upwards, each from its own start."""

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> Tensor:
        return (7 * index + torch.arange(LENGTH + 1)) % VOCABULARY


def main(argv: list[str]) -> None:
    train([*FLAGS.split(), *argv], recipe=Recipe(block=GatedBlock, loss=with_z_loss), datasets=(Counting(), None, None))


if __name__ == "__main__":
    main(sys.argv[1:])
