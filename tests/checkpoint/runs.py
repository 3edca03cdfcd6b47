"""Tiny jobs, and ways to look at what they saved and loaded."""

import json
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.checkpoint import open_checkpoint
from megatron.config import parse
from megatron.data.tokenizers import build_tokenizer
from megatron.engine.step import Engine
from megatron.job.checkpoints import Checkpoints
from megatron.parallel.mesh import Mesh
from megatron.trainer.main import main

SHAPE = "--num-layers 2 --hidden-size 24 --num-attention-heads 6 --max-position-embeddings 12"
RUN = (
    "--seq-length 12 --micro-batch-size 6 --global-batch-size 12 --train-iters 4 --lr 0.01 --lr-warmup-iters 1 "
    "--mock-data --eval-iters 0"
)
TOKENS = "--tokenizer-type NullTokenizer --vocab-size 50"
GPT = f"{SHAPE} {RUN} {TOKENS} --make-vocab-size-divisible-by 8"
LLAMA_STYLE = (
    "--swiglu --ffn-hidden-size 20 --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--group-query-attention --num-query-groups 3 --untie-embeddings-and-output-weights"
)
ANY_LAYOUT = "--micro-batch-size 2"  # the global batch then divides among three replicas, or fills a deep pipeline
NO_DROPOUT = "--attention-dropout 0 --hidden-dropout 0"


def words(*parts):
    """Strings are cut at spaces, and paths are kept whole."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def train(*parts):
    main(words(*parts))


def keeping(folder, interval=2):
    """Flags of a job that saves to `folder`, resumes from it, and keeps its metrics beside it."""
    return ("--save", folder, "--load", folder, "--save-interval", interval, "--metrics-file", f"{folder}.jsonl")


def rows(path, key="loss"):
    return [row for row in map(json.loads, Path(path).read_text().splitlines()) if key in row]


def curve(folder):
    return [(row["iteration"], row["loss"], row["grad_norm"], row["lr"]) for row in rows(f"{folder}.jsonl")]


def tensors(folder, step=None):
    source = open_checkpoint(str(folder), step)
    return {(kind, name): stored.read() for kind, named in source.tensors.items() for name, stored in named.items()}


def assert_same(got, wanted, tolerance=0.0):
    assert got.keys() == wanted.keys()
    for key, tensor in wanted.items():
        torch.testing.assert_close(
            got[key], tensor, rtol=tolerance, atol=tolerance, msg=lambda text, k=key: f"{k}: {text}"
        )


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0x10
    path.write_bytes(content)


@contextmanager
def loaded(*parts):
    """The engine as training would start with it. Needs a process group."""
    checkpoints = Checkpoints.find(parse(words(*parts), dist.get_world_size()))
    config = checkpoints.fit_vocabulary(build_tokenizer(checkpoints.tokenizer_flags).size)
    mesh = Mesh(config, torch.device("cpu"))
    try:
        checkpoints.claim()
        engine = Engine(config, mesh)
        checkpoints.restore(engine)
        yield engine
    finally:
        checkpoints.close()
        mesh.close()


def logits(tokens, *parts):
    with loaded(*parts) as engine:
        return engine.logits(tokens)
