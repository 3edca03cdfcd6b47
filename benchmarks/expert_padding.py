"""Counts what the experts' fixed buffers cost inside CUDA graphs, for routers from even to badly skewed.

    python benchmarks/expert_padding.py

The layer is Qwen3-30B-A3B's at EP 8. A router's logits are normal, plus a lasting preference for some experts, plus
one that changes with each rank's micro-batch, as it does with a text's topic. The limits are fitted to the first
micro-batches, by the trainer's rule. An uneven all-to-all lasts as long as its busiest rank receives, so the bytes are
compared with that rank's too.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor

from megatron.spec.experts import with_margin
from megatron.text import table

TOKENS, EXPERTS, TOP_K, RANKS, ROW_BYTES = 4096, 128, 8, 8, 2 * 2048
ROUTERS = {"even": (0.0, 0.0), "balanced by a loss": (0.1, 0.05), "skewed": (0.5, 0.1), "badly skewed": (1.0, 0.3)}


def counts(lasting: Tensor, drift: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Returns one micro-batch's tokens from each rank to each rank, and the choices of each rank's experts."""
    topic = drift * torch.randn(RANKS, 1, EXPERTS, generator=generator)
    logits = torch.randn(RANKS, TOKENS, EXPERTS, generator=generator) + lasting + topic
    owners = torch.nn.functional.one_hot(logits.topk(TOP_K).indices // (EXPERTS // RANKS), RANKS)
    return owners.amax(2).sum(1), owners.sum((0, 1, 2))


def row(skew: float, drift: float, micro_batches: int) -> list[str]:
    generator = torch.Generator().manual_seed(0)
    lasting = skew * torch.randn(EXPERTS, generator=generator)
    sent, chosen = map(torch.stack, zip(*(counts(lasting, drift, generator) for _ in range(2 * micro_batches))))
    each = min(with_margin(int(sent[:micro_batches].max())), TOKENS)
    rows = torch.tensor([with_margin(int(most)) for most in chosen[:micro_batches].amax(0)])
    overflows = (sent.amax((1, 2)) > each) | (chosen > rows).any(1)
    mean, busiest = sent.double().mean(), sent.double().mean(1).amax(1).mean()
    return [
        f"{chosen.double().amax(1).mean() / chosen.double().mean():.2f}",
        f"{mean * (RANKS - 1) * ROW_BYTES / 2**20:.1f}",
        f"{each * (RANKS - 1) * ROW_BYTES / 2**20:.1f}",
        f"{each / mean - 1:+.0%}",
        f"{each / busiest - 1:+.0%}",
        f"{rows.double().mean() / chosen.double().mean() - 1:+.0%}",
        f"{int(overflows[micro_batches:].sum())} of {micro_batches}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--micro-batches", type=int, default=16, choices=range(1, 1025), metavar="N")
    count = parser.parse_args().micro_batches
    header = ["router", "busiest rank's load", "MiB sent", "padded", "more bytes", "over the busiest rank's"]
    rows = [[name, *row(*router, count)] for name, router in ROUTERS.items()]
    print(table([[*header, "more expert rows", "later overflows"], *rows]))
