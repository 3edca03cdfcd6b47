"""What 8-bit collectives cost in accuracy and save in bytes. benchmarks/overlap.py measures what they gain in time.

    python benchmarks/compression.py sums                 # the error of one sum, from 2 ranks to 8
    python benchmarks/compression.py model --ranks 3      # one step of a pretrained model, which has real outliers
    python benchmarks/compression.py training             # validation losses over seeds, at TP 2 x DP 2
    python benchmarks/compression.py bytes                # on a private link, by its own counter, against bf16

Any other flag is the trainer's. The text is the source of Python's standard library.
"""

import argparse
import io
import json
import math
import os
import statistics
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor

from benchmarks import job, private_link
from domino.compression import codec
from megatron.api import train
from megatron.config import parse
from megatron.config.parallel import Compression
from megatron.engine.trials import Setting
from megatron.errors import run_command
from megatron.launch import startup
from megatron.launch.place import locate
from megatron.parallel.host_group import from_all_ranks
from megatron.text import table
from megatron.trainer.session import opened

BOTH = Compression(activations=True, gradients=True)
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = """--num-layers 4 --hidden-size 128 --num-attention-heads 4 --swiglu --normalization RMSNorm
    --position-embedding-type rope --disable-bias-linear --seq-length 64 --max-position-embeddings 64
    --attention-dropout 0 --hidden-dropout 0 --micro-batch-size 4 --train-iters 800 --lr 2e-3 --min-lr 1e-4
    --lr-decay-style cosine --lr-warmup-iters 40 --tensor-model-parallel-size 2 --input-split-dim none
    --tokenizer-type NullTokenizer --vocab-size 1024 --full-validation --log-interval 800"""
WIDE = """--num-layers 2 --hidden-size 256 --num-attention-heads 4 --seq-length 512 --max-position-embeddings 512
    --micro-batch-size 4 --position-embedding-type rope --disable-bias-linear --bf16 --grad-reduce-in-bf16"""
LAYOUTS = (
    "--tensor-model-parallel-size 4",
    "--tensor-model-parallel-size 2",
    "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel",
    "--context-parallel-size 4",
    "--expert-model-parallel-size 4 --num-experts 4 --moe-router-force-load-balancing",
    "--zero-stage 0",
)


def texts() -> list[str]:
    return [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def sums() -> None:
    """Normal terms; and the same with one channel in 128 a hundred times as large."""
    rows, coder = [["ranks", "int8", "bf16, in a ring", "int8 with outliers", "bf16 with outliers"]], codec.Codec()
    for ranks in (2, 3, 4, 6, 8):
        rows.append([str(ranks)])
        for outlier in (1, 100):
            terms = torch.randn(ranks, 256, 1024, generator=torch.Generator().manual_seed(ranks))
            terms[:, :, ::128] *= outlier
            codes = coder.encode(terms, ranks * 256, 1024).view(ranks, 256, -1)
            codes = codes if ranks == 2 else coder.add(codes, 1024)[None]
            exact = terms.sum(0)
            for found in (coder.decode(codes, 1024, torch.empty_like(exact)), sum(terms.bfloat16().unbind())):
                rows[-1].append(f"{(found - exact).norm() / exact.norm():.2%}")
    print("The error of a sum, as a share of its norm.", table(rows), sep="\n")


def rotating(size: int) -> AbstractContextManager[Any]:
    return mock.patch.object(codec, "rotated_width", lambda width: math.gcd(width, size))


def stochastic() -> AbstractContextManager[Any]:
    return mock.patch.object(Tensor, "round_", lambda x: x.add_(torch.rand_like(x)).floor_())


def model(extra: Sequence[str]) -> None:
    from transformers import AutoTokenizer

    ranks, tokenizer = dist.get_world_size(), AutoTokenizer.from_pretrained(PRETRAINED)
    flags = f"""--load {PRETRAINED} --finetune --tensor-model-parallel-size {ranks} --seq-length 128 --lr 0
        --micro-batch-size 2 --train-iters 1 --eval-iters 0 --optimizer sgd --input-split-dim none"""
    samples = [torch.tensor(tokenizer(text[:4000]).input_ids[:129]) for text in texts() if len(text) > 4000]
    plain: Any = nullcontext
    ways = {
        "": {
            "fp32": (False, plain),
            "int8": (True, plain),
            "int8, no rotation": (True, lambda: rotating(1)),
            "int8, rotations of 16": (True, lambda: rotating(16)),
            "int8, stochastic rounding": (True, stochastic),
        },
        "--bf16": {"bf16": (False, plain), "bf16 and int8": (True, plain)},
    }
    rows, exact = [["", "loss", "the gradient's error"]], None
    for precision, each in ways.items():
        config = parse([*f"{flags} {precision}".split(), *extra], ranks)
        with redirect_stderr(io.StringIO()), opened(config, locate(), datasets=(samples, None, None)) as (run, _):
            batches = run.next_batches()
            for name, (coded, variant) in each.items():
                run.mesh.compression = Compression(activations=coded)
                with variant():
                    loss = run.engine.backward(batches, 1).item()
                found = torch.cat([shard.tensor.flatten() for shard in run.engine.gradients() if shard.primary])
                exact = found if exact is None else exact
                squares = torch.stack([(found - exact).square().sum(), exact.square().sum()])
                dist.all_reduce(squares)
                rows.append([name, f"{loss:.4f}", f"{(squares[0] / squares[1]).sqrt():.2%}"])
    if dist.get_rank() == 0:
        print(f"{PRETRAINED} at TP {ranks}, against the step in fp32.", table(rows), sep="\n")


def training(seeds: int, extra: Sequence[str]) -> None:
    shared: list[Any] = [None, None]
    if dist.get_rank() == 0:
        tokenizer, files = ByteLevelBPETokenizer(), texts()
        tokenizer.train_from_iterator(files, vocab_size=1024, show_progress=False)
        ids = torch.tensor([each for text in tokenizer.encode_batch(files) for each in text.ids])
        samples = ids[: len(ids) // 65 * 65].view(-1, 65)
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
        shared = [samples[order].tolist(), tempfile.mkdtemp()]
    rows, folder = from_all_ranks(shared)[0]
    samples = torch.tensor(rows)
    losses: dict[str, list[float]] = {"exact": [], "int8": []}
    for seed in range(1, seeds + 1):
        for name, found in losses.items():
            metrics = Path(folder, f"{name}-{seed}.jsonl")
            flags = f"{SMALL} --seed {seed} {BOTH.flags if name == 'int8' else ''}".split()
            with redirect_stdout(io.StringIO()):
                train([*flags, "--metrics-file", str(metrics), *extra], datasets=(samples[1000:], samples[:1000], None))
            dist.barrier()
            found.append(json.loads(metrics.read_text().splitlines()[-1])["valid_loss"])
            if dist.get_rank() == 0:
                print(f"seed {seed}, {name}: {found[-1]:.4f}", file=sys.stderr, flush=True)
    if dist.get_rank() == 0:
        means = {name: statistics.mean(found) for name, found in losses.items()}
        rows = [["", *(f"seed {seed + 1}" for seed in range(seeds)), "mean", "against exact"]]
        for name, found in losses.items():
            figures = (f"{loss:.4f}" for loss in (*found, means[name]))
            rows.append([name, *figures, f"{means[name] / means['exact'] - 1:+.2%}"])
        print("Validation loss.", table(rows), sep="\n")


def link_bytes(extra: Sequence[str]) -> None:
    """Prints the bytes of a whole step, with the packets' headers and with what is never compressed."""
    rows = [["layout", "bf16, MB", "int8, MB", "ratio"]]
    for layout in LAYOUTS:
        sent = []
        for flags in ("", BOTH.flags):
            config = job.configure([*f"{WIDE} {layout} {flags}".split(), *extra], dist.get_world_size())
            trials = job.build(config, torch.device("cpu"), 1)
            dist.barrier()
            before = private_link.bytes_sent()
            trials.step(Setting())
            dist.barrier()
            sent.append(private_link.bytes_sent() - before)
        rows.append([f"`{layout}`", *(f"{size / 1e6:.1f}" for size in sent), f"{sent[1] / sent[0]:.3f}"])
    if dist.get_rank() == 0:
        print(f"A step's bytes on the link, between {dist.get_world_size()} ranks.", table(rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("what", choices=("sums", "model", "training", "bytes"))
    parser.add_argument("--ranks", type=int, choices=range(2, 9), help="Default: 2 for model, else 4.")
    parser.add_argument("--seeds", type=int, choices=range(1, 21), metavar="N", default=3, help="Default: 3.")
    args, extra = parser.parse_known_args()
    if args.what == "sums":
        return sums()
    if "RANK" not in os.environ:
        ranks = args.ranks or (2 if args.what == "model" else 4)
        private_link.launch(__file__, sys.argv[1:], ranks, private=args.what == "bytes")
    startup.start(parse(f"{SMALL} --tensor-model-parallel-size 1".split(), startup.world_size()))
    if args.what == "training":
        training(args.seeds, extra)
    else:
        (model if args.what == "model" else link_bytes)(extra)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_command(main)
