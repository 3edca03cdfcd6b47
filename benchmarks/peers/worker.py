"""One rank of a peer: builds its model, then answers each line of stdin with a line of JSON."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from benchmarks.peers import PEERS, Shape


@dataclass(frozen=True)
class Model:
    package: str
    module: nn.Module
    backward: Callable[[Tensor, Tensor], Tensor]  # both passes of [batch, length] tokens and labels; gives the loss


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Trainer:
    """The end of a step, equally cheap for all peers: one collective for the norm, and fused AdamW on local shards."""

    def __init__(self, model: Model, shape: Shape) -> None:
        self.model = model
        self.tokens = torch.randint(shape.vocabulary, (shape.micro_batches, shape.batch, shape.length + 1))
        self.parameters = list(model.module.parameters())
        self.shards = [local(parameter.detach()) for parameter in self.parameters]
        self.optimizer = torch.optim.AdamW(self.shards, lr=0.0, fused=True)

    def describe(self) -> dict:
        held = sum(shard.numel() for shard in self.shards)
        return {"version": f"{self.model.package} {version(self.model.package)}", "params_held": held}

    def step(self) -> dict:
        losses = [self.model.backward(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()) for rows in self.tokens]
        gradients = []
        for parameter, shard in zip(self.parameters, self.shards):
            assert parameter.grad is not None, "a peer that skips part of backward would look too fast"
            shard.grad = local(parameter.grad)
            gradients.append(shard.grad)
        squares = nn.utils.get_total_norm(gradients).square()
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(self.shards, 1.0, squares.sqrt())
        self.optimizer.step()
        self.optimizer.zero_grad()
        for parameter in self.parameters:
            parameter.grad = None
        return {"loss": local(losses[-1]).item()}


def main() -> None:
    name, shape_text, store = sys.argv[1:]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the peers' packages print must not pass for a reply
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=dist.FileStore(store, world), rank=rank, world_size=world)
    module, function, _ = PEERS[name]
    shape = Shape(**json.loads(shape_text))
    torch.manual_seed(0)
    model = getattr(importlib.import_module(f"benchmarks.peers.{module}"), function)(shape)
    trainer = Trainer(model, shape)
    requests = {"describe": trainer.describe, "step": trainer.step}
    for line in sys.stdin:
        print(json.dumps(requests[line.strip()]()), file=replies, flush=True)


if __name__ == "__main__":
    main()
