"""Times whole training steps: with communication off (the baseline), unsplit, split, and in other trainers.

    python benchmarks/overlap.py --links 1                       # 2 CPU ranks on the reference link
    python benchmarks/overlap.py --links 1 --contenders batch megatron deepspeed batch@0.5 deepspeed@0.5
    torchrun --nproc-per-node 8 benchmarks/overlap.py --bf16 --hidden-size 4096 --seq-length 4096    # GPUs

Contenders take turns, one step each per round, and the figures are medians and quartiles of each round's ratios.
Any other flag is the trainer's. The default job is a GPT-3 of 4 layers, hidden 1024 and 8 micro-batches of 4 x 512
tokens, in fp32, tensor-parallel over all ranks.
"""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch.distributed as dist

from benchmarks import job, private_link
from benchmarks.contenders import check, is_limited, read_contenders
from benchmarks.contest import Contest
from benchmarks.report import links, summary
from domino.tuner import take_turns
from megatron.errors import UserError, run_command
from megatron.launch import startup

# Exact GELU is the only one that every peer has.
MODEL = "--num-layers 4 --hidden-size 1024 --num-attention-heads 16 --micro-batch-size 4 --no-bias-gelu-fusion"


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add(
        "--contenders",
        nargs="+",
        metavar="NAME[@LINK]",
        help="none, batch[:SLICES], seq[:SLICES], or a peer: deepspeed, deepspeed-intra, megatron, dtensor, fsdp2. "
        "Ours may add +pairs, and have trainer flags of their own, as in 'batch+pairs --weight-split-count 2'. "
        "Default: none batch seq none+pairs.",
    )
    add(
        "--links",
        nargs="+",
        default=["inf"],
        metavar="LINK",
        help="For contenders that name none: multiples of the reference rate, inf (no limit; the default), or off.",
    )
    add("--rounds", type=int, default=15, help="Default: 15.")
    add("--ranks", type=int, help="Ranks to start, when not under torchrun. Default: 2.")
    add("--seq-length", default="512", help="Default: 512.")
    add("--auto", action="store_true", help="Afterwards, see what --input-split-dim auto chooses on each link.")
    add("--json", type=Path, help="Write all timings here, after every round. benchmarks/report.py reads it.")
    add(
        "--traces",
        type=Path,
        help="Write a Chrome trace of each of our contenders' last step into this folder, and report the waits.",
    )
    return parser


def heading(contest: Contest, argv: Sequence[str]) -> dict[str, Any]:
    """What was measured, and on what. Parameters are counted so that the contenders' models can be compared."""
    model, layout = contest.config.model, contest.mesh.layout
    axes = [f"{axis.upper()} {size}" for axis in ("tp", "cp", "dp", "pp", "ep") if (size := getattr(layout, axis)) > 1]
    bubble = layout.pp - 1
    return {
        "command": shlex.join(["benchmarks/overlap.py", *argv]),
        "job": f"{model.num_layers} layers, hidden {model.hidden_size}, {contest.micro_batches} micro-batch(es) of "
        f"{contest.config.run.micro_batch_size} x {model.seq_length}, {', '.join(axes) or 'one rank'}",
        "hardware": job.hardware(contest.device),
        "params_held": contest.ours[()].engine.params_held,
        "peers": {name: peer.ask("describe") for name, peer in contest.peers.items()},
        "contenders": {
            each.name: {"label": each.label, "link": each.link, "peer": each.peer} for each in contest.contenders
        },
        "idle_in_theory": bubble / (layout.chunks * contest.micro_batches + bubble) if bubble else None,
        "rounds": [],
        "auto": {},
    }


def measure(contest: Contest, args: argparse.Namespace, argv: Sequence[str]) -> None:
    leading = dist.get_rank() == 0

    def save(progress: str) -> None:
        if leading:
            print(progress, file=sys.stderr, flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))

    contest.prepare()
    results = heading(contest, argv)
    for timings in take_turns({each.name: partial(contest.turn, each) for each in contest.contenders}, args.rounds):
        results["rounds"].append(
            {"step_s": timings, "reference_mbit": contest.reference_mbit(), "waits": contest.waits()}
        )
        seconds = ", ".join(f"{name} {step:.2f}" for name, step in timings.items())
        save(f"round {len(results['rounds'])} of {args.rounds}, seconds: {seconds}")
    results["reference"] = contest.check_reference()
    save("all rounds are done")
    for link in links(results) if args.auto else ():
        results["auto"][link] = contest.auto_choice(link)
        save(f"auto chose {results['auto'][link]}")
    if leading:
        for name, trace in contest.traces.items() if args.traces else ():
            (args.traces / f"{name.replace('/', '_')}.json").write_text(json.dumps(trace.chrome()))
        print(summary(results), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    args, extra = arguments().parse_known_args(argv)
    launched = "RANK" in os.environ
    ranks = startup.world_size() if launched else 2 if args.ranks is None else args.ranks
    if min(args.rounds, ranks) < 1 or args.ranks not in (None, ranks):
        raise UserError("--rounds and --ranks must be 1 or more, and under torchrun --ranks is not needed.")
    flags = [*MODEL.split(), "--tensor-model-parallel-size", str(ranks), "--seq-length", args.seq_length]
    flags += ["--max-position-embeddings", args.seq_length, *extra]

    batch = ["batch"] if job.configure(flags, ranks).run.micro_batch_size > 1 else []
    contenders = read_contenders(args.contenders or ["none", *batch, "seq", "none+pairs"], args.links)
    configs = {each.flags: job.configure([*flags, *each.flags], ranks) for each in contenders}
    for contender in contenders:
        check(contender, configs[contender.flags])
    limited = any(is_limited(contender.link) for contender in contenders)
    if limited and launched and not private_link.is_private():
        raise UserError(
            "a limited link must be private: start this with python, not with torchrun, or use --links inf."
        )
    for folder in filter(None, (args.json and args.json.parent, args.traces)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot make the folder {folder} for the results: {error.strerror}.") from None

    if not launched:
        private_link.launch(__file__, argv, ranks, private=limited)
    with ExitStack() as cleanup:
        measure(Contest(configs, contenders, bool(args.traces), cleanup), args, argv)


if __name__ == "__main__":
    run_command(main)
    dist.destroy_process_group()
