"""Checks and times the trainer on one GPU, of any kind. It needs no data.

    python benchmarks/gpu.py [--only SET_OR_PART ...] [--minutes X] [TRAINER FLAGS]

The parts come in sets, each of which ends within nine minutes. `selfcheck` and `runs` check results, on one rank and on
several that share the GPU over real NCCL. The others time whole jobs, and rank 0 of larger jobs on an
emulated link. Trainer flags apply to the timed jobs.

Each part is a process of its own, so a crash or a hang costs only that part. The last lines are a table, and the exit
status is 1 if a row says FAILED. Without a real GPU it rehearses on shrunk jobs, whose times mean nothing.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import job
from benchmarks.gpu_parts import MARK, Row, jobs, results, speed
from benchmarks.gpu_parts.peer import peer
from benchmarks.gpu_parts.speed import one_gpu, one_rank
from megatron.errors import run_command
from megatron.text import table


class Part(NamedTuple):
    work: Callable[[Sequence[str]], None]
    environment: dict[str, str] = {}  # noqa: RUF012


RANK_8B, GOALS_8B = "Llama-3-8B, TP 8 rank", {None: None, 360: 125, 150: 140}
DEEPSEEK_RUN = f"--multi-latent-attention {jobs.SMALL_LATENTS} --qk-layernorm --mtp-num-layers 1 --optimizer muon"
QWEN = "Qwen3-30B-A3B, 4 layers"
QWEN_EP_16 = f"{jobs.QWEN_MOE_EP} --expert-model-parallel-size 16"
EXPERTS_RUN = "--num-experts 4 --moe-router-topk 2 --expert-model-parallel-size 2 --moe-aux-loss-coeff 0.01"
PIPELINE_RUN = "--pipeline-model-parallel-size 2 --attention-dropout 0.1"
TWO_LINKS = {None: None, 360: None}
CHECKS = {  # the parts of a set run together
    "selfcheck": {
        "kernels": Part(partial(results.selfcheck, "Self-check of the kernels", "--checks attention fused")),
        "layouts": Part(partial(results.selfcheck, "Self-check of layouts on 2 ranks", "--checks layouts --ranks 2")),
    },
    "runs": {
        "run": Part(partial(results.runs, "One rank", 1, "")),
        "run-tp": Part(partial(results.runs, "TP 2", 2, f"{jobs.TP} 2 --sequence-parallel")),
        "run-ep": Part(partial(results.runs, "EP 2", 2, EXPERTS_RUN)),
        "run-pp": Part(partial(results.runs, "PP 2, attention dropout", 2, PIPELINE_RUN)),
        "run-tp-dp": Part(partial(results.runs, "TP 2 x DP 2, ZeRO 1", 4, f"{jobs.TP} 2 --use-distributed-optimizer")),
        "run-muon": Part(partial(results.runs, "TP 2, Muon, latent attention", 2, f"{jobs.TP} 2 {DEEPSEEK_RUN}")),
    },
}
TIMINGS = {  # the parts run one by one, the most telling first
    "goals": {
        "1b": Part(partial(one_gpu, "Llama 1.3B", jobs.LLAMA_1B, 8, 0.62)),
        "8b": Part(partial(one_rank, RANK_8B, jobs.LLAMA_8B, 8, GOALS_8B | {45: None}, more=True)),
        "fp8": Part(speed.fp8),
        "8b-sp": Part(partial(one_rank, f"{RANK_8B}, SP", f"{jobs.LLAMA_8B} --sequence-parallel", 8, GOALS_8B)),
        "int8": Part(partial(speed.eight_bits, RANK_8B, jobs.LLAMA_8B, 8, 45, 1.7)),
        "moe": Part(partial(one_gpu, QWEN, jobs.QWEN_MOE_SHORT, 4, 0.36)),
        "peer": Part(peer),
    },
    "jobs": {
        "domino-13b": Part(partial(one_rank, "Domino's GPT-3 13B, TP 8 rank", jobs.DOMINO_GPT_13B, 8, TWO_LINKS)),
        "stage": Part(
            partial(one_rank, "Llama-3-70B, first of 4 stages, TP 8 rank, SP", jobs.LLAMA_70B_STAGE, 32, TWO_LINKS)
        ),
        "packed": Part(partial(one_rank, f"{RANK_8B}, packed documents", jobs.LLAMA_8B, 8, TWO_LINKS, packed=True)),
        "ep": Part(partial(one_rank, f"{QWEN}, EP 8 rank", jobs.QWEN_MOE_EP, 8, TWO_LINKS | {45: None}, more=True)),
        "one-queue": Part(
            partial(one_rank, f"{RANK_8B}, one CUDA connection", jobs.LLAMA_8B, 8, {360: None}),
            {"CUDA_DEVICE_MAX_CONNECTIONS": "1"},  # which Megatron's scripts set
        ),
        "tp2": Part(
            partial(one_rank, "Llama-3-8B, 8 layers, TP 2 rank", jobs.LLAMA_8B_SHORT, 2, {360: None}, more=True)
        ),
    },
    "pairs": {
        "8b-pairs": Part(partial(speed.pairs, RANK_8B, f"{jobs.LLAMA_8B} {jobs.TP} 8", 8, 360, most_ms=118)),
        "ep-pairs": Part(partial(speed.pairs, f"{QWEN}, EP 16 rank", QWEN_EP_16, 16, 45, least_gain=1.25)),
    },
    "memory": {
        "optimizer-offload": Part(speed.optimizer_offload),
        "activation-offload": Part(speed.activation_offload),
    },
    "hybrids": {
        "delta-net": Part(partial(one_rank, "Qwen3.5-9B, 8 layers, TP 2 rank", jobs.DELTA_NET_SHORT, 2, TWO_LINKS)),
        "mamba": Part(partial(one_rank, "Nemotron-H-8B, 11 layers, TP 2 rank", jobs.MAMBA_SHORT, 2, TWO_LINKS)),
        "short-conv": Part(partial(one_rank, "LFM2-2.6B, 8 layers, TP 2 rank", jobs.SHORT_CONV_SHORT, 2, TWO_LINKS)),
    },
    "families": {
        "latent": Part(
            partial(one_rank, "DeepSeek-V3, 8 dense layers, TP 8 rank", jobs.DEEPSEEK_SHORT, 8, {360: None})
        ),
        "gemma": Part(partial(one_gpu, "Gemma 3 12B, 6 layers", jobs.GEMMA_SHORT, 4, None)),
        "sinks": Part(partial(one_gpu, "GPT-OSS, 8 dense layers", jobs.GPT_OSS_SHORT, 4, None)),
        "muon": Part(speed.muon),
        "70b": Part(
            partial(one_rank, "Llama-3-70B, 8 layers, TP 8 rank", jobs.LLAMA_70B_SHORT, 8, {360: None, 150: None})
        ),
        "gpt": Part(partial(one_rank, "GPT-3 6.7B, TP 8 rank", jobs.GPT_7B, 8, {360: None})),
    },
}
SETS = CHECKS | TIMINGS
PARTS = {name: part for parts in SETS.values() for name, part in parts.items()}
SET_MINUTES = 8.7  # which leaves time to start and to print
HUNG_S = 300  # a timing that takes this long has failed. The checks have timeouts of their own.
SHORTEST_S = 10  # no part finishes in less
# Runs a command, and kills its process group when its input closes. So even SIGKILL leaves no part on the GPU.
TETHERED = ["sh", "-c", 'exec 3<&0; { read -r _ <&3; kill -s KILL 0; } & exec "$@" </dev/null 3<&-', "sh"]


def run_part(name: str, extra: Sequence[str], deadline: float, hung_s: float = math.inf) -> list[Row]:
    """Returns the rows that the part has printed, and one more if it did not finish."""
    start = time.monotonic()
    if deadline - start < SHORTEST_S:
        return [Row(name, f"no time was left: run --only {name}", "", "skipped")]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": first_gpu} | PARTS[name].environment
    command, ending = [*TETHERED, sys.executable, "-u", __file__, "--child", name, *extra], []
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        with subprocess.Popen(command, env=environment, start_new_session=True, **streams) as process:
            try:
                if status := process.wait(min(deadline - start, hung_s)):
                    ending = [Row(name, f"exit status {status}", "", "FAILED")]
            except subprocess.TimeoutExpired:
                if hung_s < deadline - start:
                    ending = [Row(name, f"still running after {hung_s:.0f} s", "", "FAILED")]
                else:
                    ending = [
                        Row(name, f"time ran out after {deadline - start:.0f} s: run --only {name}", "", "skipped")
                    ]
        log.seek(0)
        lines = log.read().splitlines()
    rows = [Row(*json.loads(line.removeprefix(MARK))) for line in lines if line.startswith(MARK)]
    others = [line for line in lines if not line.startswith(MARK)]
    print(f"== {name}, {time.monotonic() - start:.0f} s", *others, sep="\n", flush=True)
    return [*rows, *ending]


def run_set(name: str, parts: Sequence[str], extra: Sequence[str], deadline: float) -> list[Row]:
    if name in TIMINGS:
        return [row for part in parts for row in run_part(part, extra, deadline, HUNG_S)]
    with ThreadPoolExecutor(len(parts)) as threads:
        return [row for rows in threads.map(partial(run_part, extra=extra, deadline=deadline), parts) for row in rows]


def chosen(only: Sequence[str]) -> dict[str, list[str]]:
    """Returns the parts that these names of sets and parts ask for, by their set."""
    found = {name: [part for part in parts if name in only or part in only] for name, parts in SETS.items()}
    return {name: parts for name, parts in found.items() if parts}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    listed = "; ".join(f"{name}: {', '.join(parts)}" for name, parts in SETS.items())
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*SETS, *PARTS],
        default=list(SETS),
        metavar="NAME",
        help=f"Sets or parts. {listed}.",
    )
    parser.add_argument("--minutes", type=float, help=f"Skip what is left then. Default: {SET_MINUTES} for each set.")
    parser.add_argument("--child", choices=PARTS, help=argparse.SUPPRESS)
    args, extra = parser.parse_known_args(argv)
    if args.child:
        return PARTS[args.child].work(extra)
    if args.minutes is not None and not 0 < args.minutes < 10_000:
        parser.error("--minutes must be above 0 and below 10,000")
    job.configure([*jobs.LLAMA_1B.split(), *extra], 1)  # a bad flag stops it now, and once

    start, sets, rows = time.monotonic(), chosen(args.only), []
    seconds_a_set = 60 * (args.minutes / len(sets) if args.minutes else SET_MINUTES)
    for number, (name, parts) in enumerate(sets.items(), 1):  # what one set leaves, the next may use
        rows += run_set(name, parts, extra, start + number * seconds_a_set)

    rehearsal = "; a rehearsal" if speed.REHEARSAL else ""
    print(f"\n{job.hardware(speed.DEVICE)}; {time.monotonic() - start:.0f} s{rehearsal}")
    print(f"Medians of {speed.ROUNDS} rounds. A rank's ms are one micro-batch's passes, unsplit and in two slices.")
    print(table([["What", "Found", "Goal", ""], *rows]))
    if any(row.verdict == "FAILED" for row in rows):
        sys.exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an exception would first wait for the threads, and so for the parts
    run_command(main)
