"""Other trainers as contenders: the same model, tokens, precision, kernels and link, a whole step each.

A peer is one more process beside each of the benchmark's ranks, with a process group of its own. It is built once
and then sleeps on a pipe until its turn. The processes keep the peers' packages and patches away from each other
and from this project.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"

# Each peer's module, the function in it that builds the model, and whether it needs more than PyTorch.
PEERS = {
    "deepspeed": ("deepspeed_domino", "across_layers", True),
    "deepspeed-intra": ("deepspeed_domino", "within_layers", True),
    "megatron": ("megatron_core", "build", True),
    "dtensor": ("pytorch", "tensor_parallel", False),
    "fsdp2": ("pytorch", "fully_sharded", False),
}


@dataclass(frozen=True)
class Shape:
    """A GPT-3 in fp32: LayerNorm, exact GELU, biases, learned positions, tied embeddings, no dropout.

    It is the one model that every peer can run.
    """

    layers: int
    hidden: int
    heads: int
    mlp: int
    vocabulary: int
    length: int
    batch: int
    micro_batches: int


class Peer:
    """This rank's process of a peer. `store` is a new file name that all ranks share."""

    def __init__(self, name: str, shape: Shape, store: Path) -> None:
        self.name = name
        python = PEERS_PYTHON if PEERS[name][2] else sys.executable
        self.process = subprocess.Popen(
            [str(python), "-m", "benchmarks.peers.worker", name, json.dumps(asdict(shape)), str(store)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | {"DS_ACCELERATOR": "cpu", "PYTHONWARNINGS": "ignore"},
        )

    def ask(self, request: str) -> dict:
        """`describe` gives its version and the parameters that this rank holds; `step` trains, and gives the loss."""
        assert self.process.stdin and self.process.stdout
        print(request, file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise RuntimeError(f"the peer {self.name} stopped with status {self.process.wait()}; its error is above")
        return json.loads(reply)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
