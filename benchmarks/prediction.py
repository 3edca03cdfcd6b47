"""Sets the planner's predictions beside measured steps, for ten layouts on two CPU ranks.

    python benchmarks/prediction.py                  # about five minutes; the machine must be otherwise idle
    python benchmarks/prediction.py --only ZeRO --parts

The planner is told only what tools/selfcheck.py --cluster-file measures. That is measured again in every round, on
each link, so that a machine whose speed drifts misleads neither side. All figures are medians over the rounds.
"""

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist

from benchmarks import job, private_link
from domino.tuner import Quartiles, slowest
from megatron.config import Config, fit
from megatron.engine.trials import Setting, Trials
from megatron.errors import UserError, run_command
from megatron.launch import startup
from megatron.planner.cluster import Cluster
from megatron.planner.step import step_time
from megatron.text import table
from megatron.tools.selfcheck.cluster import measure_device, with_links
from megatron.tools.selfcheck.compare import LLAMA

RANKS, GOAL = 2, 0.15
CPU = torch.device("cpu")
GPT = """--num-layers 4 --hidden-size 512 --num-attention-heads 8 --seq-length 512 --max-position-embeddings 512
    --padded-vocab-size 2048 --micro-batch-size 2 --global-batch-size 2"""
LLAMA = f"{GPT} {LLAMA} --ffn-hidden-size 1408 --group-query-attention --num-query-groups 4"
TP, ALONE = "--tensor-model-parallel-size 2", "--micro-batch-size 1"
PP = f"--pipeline-model-parallel-size 2 {ALONE} --global-batch-size 4 --seq-length 256"
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 704 --embedding-init-method-std 10 --expert-model-parallel-size 2"
UNSPLIT = "TP 2, unsplit"
LAYOUTS = {
    UNSPLIT: f"{GPT} {TP}",
    "TP 2, two slices": f"{GPT} {TP}",
    "TP 2, sequence-parallel": f"{LLAMA} {TP} --sequence-parallel",
    "TP 2, 8 bits, full recompute": f"{LLAMA} {TP} --compress-activations int8 --recompute-granularity full",
    "Ulysses 2": f"{LLAMA} --context-parallel-size 2",
    "DP 2, ZeRO 1": f"{GPT} {ALONE} --zero-stage 1",
    "DP 2, ZeRO 3": f"{LLAMA} {ALONE} --zero-stage 3 --global-batch-size 4 --num-layers 2",
    "PP 2": f"{GPT} {PP}",
    "PP 2, interleaved": f"{LLAMA} {PP} --num-virtual-stages-per-pipeline-rank 2",
    "EP 2": f"{LLAMA} {ALONE} {EXPERTS}",
}


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--links", nargs="+", type=float, default=[math.inf, 1000], metavar="MBIT", help="Default: inf 1000.")
    add("--rounds", type=int, default=9, choices=range(1, 101), metavar="N", help="Default: 9.")
    add("--only", default="", metavar="TEXT", help="Only the layouts whose names contain this.")
    add("--parts", action="store_true", help="Also print the processor's time, and each prediction's parts.")
    return parser


def middle(clusters: Sequence[Cluster]) -> Cluster:
    speeds = [each.name for each in fields(Cluster) if isinstance(getattr(clusters[0], each.name), float)]
    return replace(clusters[0], **{name: statistics.median(getattr(c, name) for c in clusters) for name in speeds})


def step(trials: Trials) -> tuple[float, float]:
    """Seconds on the clock, and of the busier rank's processor."""
    start = time.process_time()
    return trials.step(Setting(*trials.engine.split)), slowest(time.process_time() - start, CPU)


def measure(configs: dict[str, Config], args: argparse.Namespace) -> None:
    startup.start(next(iter(configs.values())))
    leading, jobs = dist.get_rank() == 0, {}
    for name, config in configs.items():
        rows = config.run.micro_batch_size * fit.data_parallel_size(config)
        jobs[name] = job.build(config, CPU, config.run.full_batch(1) // rows)
        step(jobs[name])
    clusters: dict[float, list[Cluster]] = {link: [] for link in args.links}
    steps: dict[tuple[str, float], list[tuple[float, float]]] = {(n, link): [] for n in jobs for link in args.links}
    for number in range(args.rounds):
        for link in args.links:
            if leading and private_link.is_private():
                private_link.limit(link)
            clusters[link].append(with_links(measure_device(CPU), CPU))
            for name, trials in jobs.items():
                steps[name, link].append(step(trials))
        if leading:
            print(f"round {number + 1} of {args.rounds}", file=sys.stderr, flush=True)
    if leading:
        show(configs, {link: middle(each) for link, each in clusters.items()}, steps, args.parts)
    dist.destroy_process_group()


def show(
    configs: dict[str, Config],
    clusters: dict[float, Cluster],
    steps: dict[tuple[str, float], list[tuple[float, float]]],
    parts: bool,
) -> None:
    print(job.hardware(CPU))
    for link, cluster in clusters.items():
        speeds = ", ".join(f"{name} {value:.3g}" for name, value in vars(cluster).items() if isinstance(value, float))
        print(f"At {link:g} Mbit/s: {speeds}")
    rows = [["layout", "Mbit/s", "measured, s", "predicted, s", "error"]]
    if parts:
        rows[0] += ["processor, s", "parts"]
    errors = []
    for (name, link), timings in steps.items():
        measured, used = (Quartiles.of(each) for each in zip(*timings))
        predicted = step_time(configs[name], clusters[link])
        errors.append(predicted.seconds / measured.median - 1)
        pieces = ", ".join(f"{part} {seconds:.3f}" for part, seconds in predicted.parts.items() if seconds >= 5e-4)
        figures = f"{measured:.2f}", f"{predicted.seconds:.2f}", f"{errors[-1]:+.0%}"
        rows.append([name, f"{link:g}", *figures])
        if parts:
            rows[-1] += [f"{used.median:.2f}", pieces]
    print(table(rows))
    print(f"{sum(abs(error) <= GOAL for error in errors)} of {len(errors)} are within {GOAL:.0%}.", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    args = arguments().parse_args(argv)
    configs = {name: job.configure(flags.split(), RANKS) for name, flags in LAYOUTS.items() if args.only in name}
    if UNSPLIT in configs:
        configs[UNSPLIT] = configs[UNSPLIT].replace(input_split_dim="none")
    if not configs:
        raise UserError(f"--only {args.only!r} names no layout. They are: {'; '.join(LAYOUTS)}.")
    if not all(link > 0 for link in args.links):
        raise UserError("--links takes rates above 0, in Mbit/s, or inf for no limit.")
    limited = any(map(math.isfinite, args.links))
    if "RANK" not in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        private_link.launch(__file__, argv, RANKS, private=limited)
    if limited and not private_link.is_private():
        raise UserError("a limited link must be private: start this with python, not with torchrun.")
    measure(configs, args)


if __name__ == "__main__":
    run_command(main)
