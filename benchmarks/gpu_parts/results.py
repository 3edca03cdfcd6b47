"""Checks results on one GPU: the self-check, and short runs of the trainer. Several ranks share it over real NCCL."""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.gpu_parts import jobs, require
from benchmarks.gpu_parts.speed import REHEARSAL
from megatron.api import train
from megatron.config import parse
from megatron.launch import startup
from megatron.parallel.host_group import from_all_ranks
from megatron.tools.selfcheck.ranks import shared_backend
from megatron.tools.selfcheck.results import training_precision

ITERATIONS = 8
RUN = f"""{jobs.LLAMA.replace("--bf16", "")} --num-layers 2 --num-attention-heads 4 --micro-batch-size 2
    --global-batch-size 8 --train-iters {ITERATIONS} --lr 0.002 --mock-data --tokenizer-type NullTokenizer
    --vocab-size 500 --attention-dropout 0 --hidden-dropout 0.1 --eval-iters 1 --eval-interval 3 --log-interval 1"""
SIZES = "--hidden-size 32 --seq-length 16" if REHEARSAL else "--hidden-size 256 --seq-length 256"
PRECISIONS = {"bf16": "--bf16", "fp16": "--fp16 --loss-scale 1024", "fp32": ""}
PLAIN = "--fused-kernels off --cuda-graphs off"


def selfcheck(name: str, flags: str, _: Sequence[str]) -> None:
    """Runs the self-check. SLOW counts as a failure, since it means that the kernels or the graphs were given up."""
    command = [sys.executable, str(Path(__file__).parents[2] / "tools" / "selfcheck.py"), *flags.split()]
    counts = dict.fromkeys(("ok", "FAIL", "SLOW"), 0)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if found := re.match(r"(ok|FAIL|SLOW) ", line):
                counts[found[1]] += 1
    right = process.returncode == 0 and counts["ok"] > 0 and not counts["SLOW"]
    require(name, ", ".join(f"{count} {word}" for word, count in counts.items()), right)


def runs(title: str, ranks: int, layout: str, _: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, layout, title, Path(folder)), ranks)


def _rank(rank: int, ranks: int, layout: str, title: str, folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    # One of the runs has --deterministic-mode, and CUDA will have read these by then.
    os.environ.update(NCCL_ALGO="Ring", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    torch.set_num_threads(1)
    backend = ["--distributed-backend", shared_backend(rank, os.environ)]
    config = parse([*f"{RUN} {SIZES} {layout}".split(), *backend], ranks)
    device = startup.start(config, dist.FileStore(str(folder / "store"), ranks))
    flags, on_gpu = f"{RUN} {SIZES} {PRECISIONS[training_precision(device)]} {layout}", device.type == "cuda"

    def run(name: str, more: str, *words: str) -> tuple[list[float], str]:
        metrics, text = folder / f"{name}.jsonl", io.StringIO()
        try:
            with redirect_stdout(text), redirect_stderr(text):
                train([*f"{flags} {more}".split(), *words, "--metrics-file", str(metrics)])
        finally:
            notable = [
                line for line in text.getvalue().splitlines() if re.search("graphs:|Fused|auto:|warn|error", line)
            ]
            print(*(f"{name}: {line}\n" for line in notable), sep="", end="", flush=True)
        dist.barrier()
        rows = map(json.loads, metrics.read_text().splitlines())
        return [row["loss"] for row in rows if "grad_norm" in row], text.getvalue()

    def judge(what: str, found: list[float], expected: list[float], limit: float, text: str, *lines: str) -> None:
        """`limit` is a share of what the run has learned. On a GPU, `text` must show the tuned path and `lines`."""
        error = max(abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True))
        error /= abs(expected[0] - expected[-1])
        tuned = not on_gpu or all(line in text for line in ("is replayed", "Triton's agree", *lines))
        if rank == 0:
            words = f"loss {found[0]:.2f} to {found[-1]:.2f}, off by {error:.1%} of that"
            if not tuned:
                words += ", but fell back"
            require(f"{title}: {what}", words, error <= limit and found[-1] < found[0] and tuned)

    # One split throughout, since each draws its own dropout masks. The first run takes the defaults, and names it.
    tuned, text = run("default", "")
    (slices,) = {
        row.get("slices", 1) for row in map(json.loads, (folder / "default.jsonl").open()) if "grad_norm" in row
    }
    chosen = from_all_ranks("none" if slices == 1 else "seq" if "auto: seq" in text else "batch")
    split = f"--input-split-dim {chosen[0]}"
    plain, _ = run("plain", f"{split} {PLAIN}")
    judge("the default against eager PyTorch", tuned, plain, 0.1, text)

    repeatable = f"--input-split-dim seq --deterministic-mode --save-interval {ITERATIONS // 2}"
    unbroken, text = run("unbroken", repeatable, "--save", str(folder / "unbroken"))
    saved = "--save", str(folder / "resumed"), "--load", str(folder / "resumed")
    for _ in range(2):
        resumed, _text = run("resumed", f"{repeatable} --async-save --exit-interval {ITERATIONS // 2}", *saved)
    judge("a resume against the unbroken run", resumed, unbroken, 0, text)

    if ranks > 1:
        coded, text = run("int8", f"{split} --compress-activations int8")
        judge("8-bit collectives against eager PyTorch", coded, plain, 0.1, text, "8-bit kernel agrees")

    if not on_gpu or torch.cuda.get_device_capability(device) >= (8, 9):
        eight_bits, text = run("fp8", f"{split} --fp8-format hybrid")
        judge("FP8 against eager PyTorch", eight_bits, plain, 0.25, text)
    dist.destroy_process_group()
