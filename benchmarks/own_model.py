"""Times training steps of one transformers Llama under `domino.parallelize` and under transformers' own tp_plan.

    python benchmarks/own_model.py                # 2 CPU ranks on the reference link, about 4 minutes
    torchrun --nproc-per-node 8 benchmarks/own_model.py --link inf --bf16 --hidden-size 4096 --seq-length 4096

All load the same weights and take the same batch, loss and fused AdamW. They take turns, one step each per round, and
the figures are medians and quartiles of each round's ratios. The baseline is ours, unsplit, with communication off.
The last two rows train only LoRA adapters of rank 16 on every linear, with PEFT.

With --trainer-lora, our trainer's own LoRA takes the place of `parallelize`, and every contender trains only adapters.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist
from torch import Tensor

import domino
from benchmarks import job, private_link
from benchmarks.reference import Reference, set_rate
from domino.link import Launch
from domino.slices import SplitDim
from domino.tuner import Quartiles, slowest, speed, take_turns, timed
from megatron.batch import Batch
from megatron.checkpoint.opening import open_existing
from megatron.engine.step import Engine
from megatron.errors import UserError, run_command
from megatron.launch import startup
from megatron.optim.optimizer import Rates
from megatron.parallel.host_group import from_all_ranks
from megatron.parallel.mesh import Mesh

BASELINE, PEER, LORA = "baseline", "tp_plan", " with LoRA"
SPLITS: tuple[SplitDim, ...] = ("none", "batch", "seq")
HEAD_WIDTH, RANK = 64, 16


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--link", type=float, default=1.0, help="A multiple of the reference rate, or inf for no limit. Default: 1.")
    add("--rounds", type=int, default=15, help="Default: 15.")
    add("--num-layers", type=int, default=4, help="Default: 4.")
    add("--hidden-size", type=int, default=768, help="Default: 768.")
    add("--micro-batch-size", type=int, default=4, help="Default: 4.")
    add("--seq-length", type=int, default=256, help="Default: 256.")
    add("--vocab-size", type=int, default=256, help="Default: 256, which leaves the time to the layers.")
    add("--bf16", action="store_true", help="Weights and activations in bf16, in place of fp32.")
    add("--trainer-lora", action="store_true", help="Time the trainer's LoRA against PEFT under tp_plan.")
    add("--json", type=Path, help="Write all timings here.")
    return parser


def load(args: argparse.Namespace, mesh: Mesh) -> dict[str, Any]:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM, logging
    from transformers.distributed import DistributedConfig

    logging.disable_progress_bar()
    config = LlamaConfig.from_dict(
        {
            "vocab_size": args.vocab_size,
            "hidden_size": args.hidden_size,
            "intermediate_size": 64 * round(args.hidden_size * 8 / 3 / 64),
            "num_hidden_layers": args.num_layers,
            "num_attention_heads": args.hidden_size // HEAD_WIDTH,
            "use_cache": False,
        }
    )
    with tempfile.TemporaryDirectory() as own:
        if mesh.rank == 0:
            torch.manual_seed(0)
            LlamaForCausalLM(config).save_pretrained(own)
        folder = from_all_ranks(own)[0]
        read: Any = partial(LlamaForCausalLM.from_pretrained, folder, dtype=torch.bfloat16 if args.bf16 else "auto")

        def cut(name: Any) -> Any:
            if name == PEER:
                return read(distributed_config=DistributedConfig(tp_size=mesh.tp.size))
            return domino.parallelize(read(), mesh.tp, name).to(mesh.device)

        def adapted(name: str) -> Any:
            return get_peft_model(cut(name), LoraConfig(r=RANK, target_modules="all-linear"))

        if args.trainer_lora:
            engine = adapted_engine(folder, args, mesh)
            models: dict[str, Any] = {PEER: adapted(PEER)} | {str(name): engine for name in SPLITS}
        else:
            models = {name: cut(name) for name in (PEER, *SPLITS)}
            models |= {name + LORA: adapted(name) for name in (PEER, "batch")}
        slowest(0.0, mesh.device)
    return models


def adapted_engine(folder: str, args: argparse.Namespace, mesh: Mesh) -> Engine:
    """Returns the trainer's engine with the model in `folder`, and new adapters."""
    source = open_existing(folder)
    flags = f"--num-layers {args.num_layers} --hidden-size {args.hidden_size}"
    flags += f" --num-attention-heads {source.model.num_attention_heads}"
    flags += f" --seq-length {args.seq_length} --max-position-embeddings {args.seq_length} --lora-rank {RANK}"
    flags += f" --micro-batch-size {args.micro_batch_size} --tensor-model-parallel-size {mesh.tp.size} --lora-alpha 8"
    config = job.configure(flags.split(), mesh.world.size)
    engine = Engine(config.replace(**asdict(source.model) | {"seq_length": args.seq_length}, bf16=args.bf16), mesh)
    source.load({"weight": [shard for shard in engine.state()["weight"] if shard.name in source.spec.weights]})
    engine.weights_changed()
    return engine


def engine_trainer(engine: Engine, ids: Tensor, split: Any) -> Callable[[], Tensor]:
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    batch = Batch(ids, ids.roll(-1, 1), (positions < ids.shape[1] - 1).float(), positions)

    def step() -> Tensor:
        engine.split = split, 1 if split == "none" else 2
        return torch.tensor(engine.step([batch], 1, Rates(lr=0)).loss)

    return step


def trainer(model: Any, ids: Tensor) -> Callable[[], Tensor]:
    # One fused kernel cannot take both DTensors and tensors. A rate of 0 keeps all contenders' weights equal.
    kinds = dict.fromkeys(type(parameter) for parameter in model.train().parameters())
    groups: list[dict[str, Any]] = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, lr=0, fused=True)

    def step() -> Tensor:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def layer_sums(step: Callable[[], Tensor], mesh: Mesh, named: bool) -> list[Launch]:
    """An unsplit step's all-reduces, less the embedding's two and the last, which sums the norms' gradients.

    The trainer's are `named`: they say themselves whether they are the layers'.
    """
    launches: list[Launch] = []
    mesh.link.observers.append(lambda event, launch: launches.append(launch) if event == "launch" and launch else None)
    step()
    mesh.link.observers.pop()
    if named:
        return [launch for launch in launches if launch.unit.startswith("layers") and launch.slice is not None]
    return [launch._replace(unit="layers") for launch in launches if launch.kind == "all_reduce"][1:-2]


def measure(args: argparse.Namespace, mesh: Mesh) -> dict[str, Any]:
    shape, device = (args.micro_batch_size, args.seq_length), mesh.device
    ids = torch.randint(args.vocab_size, shape, generator=torch.Generator().manual_seed(0)).to(device)
    steps = {
        name: engine_trainer(model, ids, name) if isinstance(model, Engine) else trainer(model, ids)
        for name, model in load(args, mesh).items()
    }
    losses = {name: step().item() for name, step in steps.items()}
    if not all(math.isclose(loss, losses[PEER], rel_tol=1e-2 if args.bf16 else 1e-5) for loss in losses.values()):
        raise UserError(f"the contenders do not compute the same loss: {losses}")
    sums, baselines = layer_sums(steps["none"], mesh, args.trainer_lora), []
    assert len(sums) == 4 * args.num_layers

    def baseline() -> float:
        mesh.link.muted = True
        baselines.append(timed(steps["none"], device))
        mesh.link.muted = False
        return baselines[-1]

    reference = Reference(sums, baseline(), mesh) if math.isfinite(args.link) else None

    def turn(name: str) -> float:
        if reference:
            set_rate(args.link * reference.rate(statistics.median(baselines)), mesh)
        return timed(steps[name], device)

    results: dict[str, Any] = {"hardware": job.hardware(device), "losses": losses, "rounds": []}
    for seconds in take_turns({BASELINE: baseline} | {name: partial(turn, name) for name in steps}, args.rounds):
        results["rounds"].append(seconds)
        if mesh.rank == 0:
            times = ", ".join(f"{name} {value:.2f}" for name, value in seconds.items())
            print(f"round {len(results['rounds'])} of {args.rounds}, seconds: {times}", file=sys.stderr, flush=True)
    if reference:
        bound = statistics.median(baselines)
        rate = reference.rate(bound)
        results["reference"] = {"mbit": rate, "share_of_baseline": reference.replay(rate) / bound}
    return results


def summary(args: argparse.Namespace, results: dict[str, Any], ranks: int) -> str:
    rounds = results["rounds"]
    lines = [
        f"Llama, {args.num_layers} layers, hidden {args.hidden_size}, {args.micro_batch_size} x {args.seq_length} "
        f"tokens, TP {ranks}; {results['hardware']}, transformers {sys.modules['transformers'].__version__}"
    ]
    if reference := results.get("reference"):
        lines.append(
            f"{args.link:g} x the reference link of {reference['mbit']:.0f} Mbit/s, on which the layers' collectives "
            f"alone took {reference['share_of_baseline']:.0%} of the baseline"
        )
    lines += ["", f"| Contender | Seconds a step | Share of the baseline | Speed against {PEER} |", "|---|---|---|---|"]
    for name in rounds[0]:
        seconds = Quartiles.of(each[name] for each in rounds).median
        if name.endswith(LORA):  # the baseline does other work
            lines.append(f"| {name} | {seconds:.2f} | | {speed(rounds, name, PEER + LORA):.2f} |")
        else:
            share, gain = speed(rounds, name, BASELINE), speed(rounds, name, PEER)
            lines.append(f"| {name} | {seconds:.2f} | {share:.0%} | {gain:.2f} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    args, launched = arguments().parse_args(argv), "RANK" in os.environ
    ranks, limited = startup.world_size() if launched else 2, math.isfinite(args.link)
    sizes = args.rounds, args.num_layers, args.hidden_size, args.micro_batch_size, args.seq_length, args.vocab_size
    if min(sizes) < 1 or not args.link > 0 or ranks < 2:
        raise UserError("--link, --rounds and the sizes must be above 0, and there must be at least 2 ranks.")
    if args.hidden_size % (HEAD_WIDTH * ranks) or args.vocab_size % ranks:
        raise UserError(f"--hidden-size must be a multiple of {HEAD_WIDTH * ranks}, and --vocab-size of {ranks}.")
    if args.json and not args.json.parent.is_dir():
        raise UserError(f"--json names a file in {args.json.parent}, which is not a folder.")
    if missing := [name for name in ("transformers", "accelerate", "peft") if find_spec(name) is None]:
        raise UserError(f"transformers' tp_plan cannot run: pip install {' '.join(missing)}")
    if not launched:
        private_link.launch(__file__, argv, ranks, private=limited)
    if limited and not private_link.is_private():
        raise UserError("a limited link must be private: start this with python, not with torchrun, or use --link inf.")
    # The trainer's start-up gives the device and the groups, whose layout lists the layers.
    unused = f"--hidden-size {HEAD_WIDTH * ranks} --num-attention-heads {ranks} --micro-batch-size 1 --seq-length 8"
    flags = f"{unused} --num-layers {args.num_layers} --max-position-embeddings 8 --tensor-model-parallel-size {ranks}"
    config = job.configure(flags.split(), ranks)
    mesh = Mesh(config, startup.start(config))
    results = measure(args, mesh)
    if mesh.rank == 0:
        print(summary(args, results, ranks), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    run_command(main)
    dist.destroy_process_group()
