"""A Qwen3.5-like model on one CPU rank: its step against transformers', and how it grows with the sequence.

    python benchmarks/hybrid.py [--only peer growth] [--rounds N] [TRAINER FLAGS]

`peer` takes turns with the same model in transformers, which then runs its PyTorch form of Gated DeltaNet too. `growth`
runs one such layer alone, since attention is quadratic, at a length and at ten times that. Its memory is the most that
the step's tensors hold beyond the weights, their gradients and the optimizer's state.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from benchmarks import job
from domino.tuner import take_turns
from megatron.checkpoint.hf.config import config_from_flags
from megatron.config import Config
from megatron.engine.step import Engine
from megatron.errors import run_command
from megatron.parallel.mesh import Mesh
from megatron.text import table
from megatron.tools.selfcheck.compare import CPU, RATES, random_batches

# Four of Qwen3.5-0.8B's layers.
MODEL = """--num-layers 4 --hidden-size 1024 --ffn-hidden-size 3584 --num-attention-heads 8 --kv-channels 256
    --group-query-attention --num-query-groups 2 --qk-layernorm --attention-output-gate --position-embedding-type rope
    --rotary-percent 0.25 --swiglu --normalization RMSNorm --disable-bias-linear --experimental-attention-variant gdn
    --linear-attention-freq 4 --linear-num-value-heads 16 --micro-batch-size 1 --seq-length 2048
    --max-position-embeddings 65536"""
Step = Callable[[], object]


def our_step(config: Config) -> Step:
    engine, batches = Engine(config, Mesh(config, CPU)), random_batches(config, 1)
    return lambda: engine.step(batches, 1, RATES)


def their_step(config: Config) -> Step:
    import transformers

    settings = transformers.AutoConfig.for_model(**config_from_flags(config.model, config.moe), use_cache=False)
    model, (batch,) = transformers.AutoModelForCausalLM.from_config(settings), random_batches(config, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATES.lr, fused=True)

    def step() -> None:
        F.cross_entropy(model(batch.tokens).logits.flatten(0, 1), batch.labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def median_seconds(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    def timed(step: Step) -> Callable[[], float]:
        def run() -> float:
            start = time.perf_counter()
            step()
            return time.perf_counter() - start

        return run

    times = list(take_turns({name: timed(step) for name, step in steps.items()}, rounds))
    return {name: statistics.median(each[name] for each in times) for name in steps}


def peak_bytes(step: Step) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        step()
    events = sorted(profiled.events(), key=lambda event: event.time_range.start)
    return max(accumulate(event.self_cpu_memory_usage for event in events))


def peer(config: Config, rounds: int) -> str:
    steps = {"ours": our_step(config), "transformers": their_step(config)}
    for step in steps.values():
        step()
    seconds = median_seconds(steps, rounds)
    rows = [[name, f"{each:.2f}", f"{each / seconds['ours']:.2f}"] for name, each in seconds.items()]
    return table([[f"1 x {config.model.seq_length:,} tokens", "s a step", "over ours"], *rows])


def growth(config: Config, rounds: int) -> str:
    lengths = config.model.seq_length // 2, 5 * config.model.seq_length
    steps = {f"{length:,}": our_step(config.replace(num_layers=1, seq_length=length)) for length in lengths}
    peaks = [peak_bytes(step) for step in steps.values()]
    rows = [
        [
            name,
            f"{seconds:.2f}",
            f"{1e3 * seconds / length:.2f}",
            f"{peak / 2**20:,.0f}",
            f"{peak / length / 2**10:.0f}",
        ]
        for (name, seconds), length, peak in zip(median_seconds(steps, rounds).items(), lengths, peaks)
    ]
    return table([["tokens", "s a step", "ms a token", "MiB", "KiB a token"], *rows])


def main(argv: Sequence[str] | None = None) -> None:
    parts = {"peer": peer, "growth": growth}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="Default: both.")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 101), metavar="N", help="Default: 3.")
    args, extra = parser.parse_known_args(argv)
    config = job.configure([*MODEL.split(), *extra], 1)
    job.start_alone(1)
    print(job.hardware(CPU))
    for name in args.only:
        print(f"\n{parts[name](config, args.rounds)}", flush=True)


if __name__ == "__main__":
    run_command(main)
