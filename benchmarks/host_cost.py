"""Measures the host's work per layer and slice, forward and backward, against a plain PyTorch layer.

    python benchmarks/host_cost.py [TRAINER FLAGS]

On a GPU the host must issue a layer faster than the device runs it, and slices multiply that work. A model of
negligible width has nothing else to pay for. This process is one rank of two, on a back end that moves no data, so
our figures include launching and waiting for collectives, which the plain layer does not have; the row without
communication leaves out the calls to torch.distributed. A layer's cost is the difference between a deep and a shallow
model's CPU time, in which the embedding and the loss cancel.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import job
from benchmarks.peers.pytorch import Block
from domino.tuner import Quartiles, speed, take_turns
from megatron.engine.passes import for_training
from megatron.engine.trials import Setting, Trials
from megatron.errors import run_command
from megatron.text import table

HIDDEN, HEADS, MLP, ROWS, LENGTH = 16, 4, 32, 2, 8
SHALLOW, DEEP, MICRO_BATCHES = 2, 10, 4
SHAPE = f"--hidden-size {HIDDEN} --num-attention-heads {HEADS} --ffn-hidden-size {MLP} --micro-batch-size {ROWS}"
LAYOUT = f"--seq-length {LENGTH} --max-position-embeddings {LENGTH} --tensor-model-parallel-size 2"
SETTINGS = (Setting(), Setting("batch", 2), Setting("seq", 2), Setting("batch", 2, muted=True))


class LlamaBlock(nn.Module):
    def __init__(self, hidden: int, heads: int, mlp: int) -> None:
        super().__init__()
        self.head_width = width = hidden // heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden, bias=False), nn.Linear(hidden, hidden, bias=False)
        self.gate_up, self.down = nn.Linear(hidden, 2 * mlp, bias=False), nn.Linear(mlp, hidden, bias=False)
        angles = torch.outer(torch.arange(LENGTH), 10000 ** (-torch.arange(0, width, 2) / width)).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * self.cos + torch.cat([-second, first], dim=-1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, 3 * self.head_width)).transpose(1, 2)
        q, k, v = heads.chunk(3, dim=-1)
        mixed = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


MODELS = {
    "GPT-3": (Block, "--no-bias-gelu-fusion"),
    "Llama": (LlamaBlock, "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear"),
}


class OperatorCount(TorchDispatchMode):
    """Counts what reaches the dispatcher's back ends, views and collectives included."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def count_operators(work: Callable[[], None]) -> float:
    with OperatorCount() as operators:
        work()
    return operators.count


def seconds_of(work: Callable[[], None]) -> float:
    start = time.thread_time()
    work()
    return time.thread_time() - start


def plain_passes(layers: nn.Module) -> None:
    for _ in range(MICRO_BATCHES):
        layers(torch.ones(ROWS, LENGTH, HIDDEN, requires_grad=True)).sum().backward()


def our_passes(trials: Trials, setting: Setting) -> None:
    """Runs our passes. Like the plain layers, they leave out what is done once a step: zeroing, summing and measuring
    gradients.
    """
    engine = trials.engine
    with trials.under(setting):
        engine.run(for_training(engine.builder, trials.batches, 1, 1.0))


def compare(name: str, extra: Sequence[str], rounds: int) -> list[list[str]]:
    block, flags = MODELS[name]
    plain = [nn.Sequential(*(block(HIDDEN, HEADS, MLP) for _ in range(depth))) for depth in (SHALLOW, DEEP)]
    words = [*f"{SHAPE} {LAYOUT} {flags}".split(), *extra, "--num-layers"]
    ours = [job.build(job.configure([*words, str(n)], 2), torch.device("cpu"), MICRO_BATCHES) for n in (SHALLOW, DEEP)]
    pairs = {"plain PyTorch": ([partial(plain_passes, layers) for layers in plain], 1)}
    pairs |= {str(each): ([partial(our_passes, trials, each) for trials in ours], each.count) for each in SETTINGS}

    def per_layer(cost: Callable[[Callable[[], None]], float], label: str) -> float:
        (shallow, deep), slices = pairs[label]
        return (cost(deep) - cost(shallow)) / ((DEEP - SHALLOW) * MICRO_BATCHES * slices)

    _, *times = take_turns({label: partial(per_layer, seconds_of, label) for label in pairs}, 1 + rounds)
    operators = {label: per_layer(count_operators, label) for label in pairs}
    return [
        [
            name,
            label,
            f"{Quartiles.of(seconds[label] for seconds in times).median * 1e6:.0f}",
            f"{speed(times, 'plain PyTorch', against=label):.2f}",
            f"{operators[label]:.1f}",
            f"{operators[label] / operators['plain PyTorch']:.2f}",
        ]
        for label in pairs
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--rounds", type=int, default=31, choices=range(1, 1001), metavar="N", help="Default: 31.")
    args, extra = parser.parse_known_args(argv)
    torch.set_num_threads(1)
    job.start_alone(2)
    rows = [["layer", "run as", "microseconds", "times plain", "operators", "times plain"]]
    rows += [row for name in MODELS for row in compare(name, extra, args.rounds)]
    dist.destroy_process_group()
    print(job.hardware(torch.device("cpu")))
    print(f"Per layer and slice, forward and backward. Medians of {args.rounds} rounds, with quartiles.\n")
    print(table(rows))


if __name__ == "__main__":
    run_command(main)
