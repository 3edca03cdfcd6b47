"""What start-up, an iteration's reports and a checkpoint cost one rank of a large job, simulated on one machine.

    python benchmarks/scale.py [--ranks 256 1024 4096] [--layers 32] [--folder DIR]

The model is Llama 3 8B. The checkpoint is Adam's state under ZeRO 1 over all ranks, which has the most pieces. Every
rank's file is written by the real writer, one after another, and their reports are encoded and merged along the tree.
Matrices keep their rows but have one column, so the metadata is whole and the values are few. Start-up is at TP 8 and
PP 8, with a process group that sends nothing. No figure includes a network or a shared file system. Linux only.
"""

import argparse
import io
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.checkpoint import KINDS, forget_peak, resident
from benchmarks.memory import LLAMA_3_8B, TP, pretended
from megatron.checkpoint import native
from megatron.checkpoint.folder import SaveFolder
from megatron.checkpoint.opening import open_existing
from megatron.checkpoint.saver import Saver
from megatron.parallel.messages import decode, encode
from megatron.parallel.shards import Shard
from megatron.parallel.tree import reporting_to
from megatron.reporting.stragglers import Stragglers, Vitals
from megatron.spec.buckets import lay_out
from megatron.spec.model import describe
from megatron.spec.weights import Position
from megatron.text import table
from megatron.tools.selfcheck.compare import Case

MESH_RANKS = 64  # TP 8 x PP 8


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    megabytes: float  # the rise of the process's peak resident size

    @classmethod
    def of(cls, work: Callable[[], object]) -> "Cost":
        before, cpu, wall = forget_peak(), time.process_time(), time.perf_counter()
        work()
        return cls(time.process_time() - cpu, time.perf_counter() - wall, (resident("VmHWM") - before) / 1e6)

    def __str__(self) -> str:
        return f"{self.cpu_s:.3f} s CPU, {self.wall_s:.3f} s wall, {self.megabytes:.0f} MB"


class Model:
    def __init__(self, layers: int) -> None:
        self.config = Case(1, f"{LLAMA_3_8B} --num-layers {layers}").config
        self.rectangles = Position().place(list(describe(self.config.model, self.config.moe).weights.values()))

    def state(self, rank: int, ranks: int) -> dict[str, list[Shard]]:
        """Each value tells its kind, its tensor and its row."""
        state: dict[str, list[Shard]] = {kind: [] for kind in KINDS}
        for number, (part, _, _, rows) in enumerate(lay_out([self.rectangles], ranks, rank)[0]):
            ones = (1,) * len(part.row_shape)
            for mark, kind in enumerate(KINDS if rows else (), len(KINDS) * number):
                values = torch.arange(rows.start + mark, rows.stop + mark, dtype=torch.float32).view(-1, *ones)
                state[kind].append(Shard(part.name, (part.shape[0], *ones), (rows.start, *(0 for _ in ones)), values))
        return state


class Root:
    """Rank 0's `HostGroup`, when its teams' reports have arrived."""

    rank = 0

    def __init__(self) -> None:
        self.reports: list[bytes] = []

    def together(self, work: Callable[[], Any], then: Callable[[Any], Any], merge: Any = list) -> Any:
        return then(merge([work(), *map(decode, self.reports)]))


def save(model: Model, ranks: int, folder: Path) -> dict[str, object]:
    root: Any = Root()
    saver, merges = Saver(SaveFolder(folder, "benchmark", None, 0, "start"), root), [0.0]
    (draft := saver.folder.draft(1)).mkdir()

    def report(rank: int) -> bytes:
        own = native.write_rank(draft, rank, native.pieces_of_shards(model.state(rank, ranks)))
        below, start = [report(other) for other in reporting_to(rank, ranks)], time.process_time()
        sent = encode(native.Written.merged([own, *map(decode, below)]) if below else own)
        merges.append(time.process_time() - start)
        return sent

    root.reports = [report(other) for other in reporting_to(0, ranks)]
    description = native.Description(
        run_id="benchmark", flags=model.config.flags, progress=None, counters={}, data=None, tokenizer={}
    )
    with redirect_stderr(io.StringIO()):
        cost = Cost.of(partial(saver.save, model.state(0, ranks), description, 1, lasting=True))
    saver.close()
    return {
        "save, on rank 0": cost,
        "save, the slowest other collector's merge": f"{max(merges):.3f} s CPU",
        "save, reports that reach rank 0": f"{sum(map(len, root.reports)) / 1e3:.0f} kB from {len(root.reports)} ranks",
        "pieces.json": f"{next(folder.glob('iter_*/pieces.json')).stat().st_size / 1e3:.0f} kB",
    }


def load(layers: int, rank: int, ranks: int, folder: Path) -> Cost:
    model = Model(layers)
    wanted, state = model.state(rank, ranks), model.state(rank, ranks)
    for shards in state.values():
        for shard in shards:
            shard.tensor.fill_(-1)
    cost = Cost.of(lambda: open_existing(str(folder)).load(state))
    pairs = (pair for kind in KINDS for pair in zip(state[kind], wanted[kind]))
    assert all(torch.equal(got.tensor, shard.tensor) for got, shard in pairs), "other values were loaded"
    return cost


def start_up(ranks: int) -> Cost:
    """Each rank names every group of the job to PyTorch, whether it is in it or not."""
    case = Case(ranks, f"{LLAMA_3_8B} {TP} 8 --pipeline-model-parallel-size 8 --zero-stage 1")

    def make_groups() -> None:
        with pretended(case, ranks // 2, torch.device("cpu")):
            pass

    return Cost.of(make_groups)


def reports(ranks: int) -> Cost:
    """The last rank unpacks every rank's figures in each iteration, and looks for a slow one."""
    fields, stragglers = len(Vitals._fields), Stragglers(["host"] * ranks, 2.0)
    rows: Any = memoryview(bytes(8 * ranks * fields)).cast("d", (ranks, fields))
    return sorted(Cost.of(lambda: stragglers.warnings([Vitals(*row) for row in rows.tolist()])) for _ in range(9))[4]


def measure(ranks: int, layers: int, folder: Path) -> dict[str, object]:
    """What is measured once runs in a new process, where no freed memory can hide what it takes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.scale"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        found = save(Model(layers), ranks, folder)
        for label, loading in {"the same ranks": ranks, "an eighth of the ranks": ranks // 8}.items():
            found[f"open and load, on {label}"] = pool.submit(load, layers, 1, loading, folder).result()
        found["start-up, making the groups"] = pool.submit(start_up, ranks).result()
    return found | {"an iteration's reports, on the last rank": reports(ranks)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[256, 1024, 4096])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--folder", help="Write below this folder, about 1 GB. Default: the temporary one.")
    args = parser.parse_args(argv)
    if args.layers < 1 or any(ranks < 1 or ranks % MESH_RANKS for ranks in args.ranks):
        parser.error(f"--layers must be at least 1, and --ranks positive multiples of {MESH_RANKS}")
    if args.folder and not Path(args.folder).is_dir():
        parser.error(f"--folder {args.folder} is not a folder")
    torch.set_num_threads(1)
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory(prefix="scale-benchmark-", dir=args.folder) as scratch:
            found = measure(ranks, args.layers, Path(scratch))
        print(table([[f"{ranks:,} ranks", ""], *([name, str(cost)] for name, cost in found.items())]), flush=True)


if __name__ == "__main__":
    main()
