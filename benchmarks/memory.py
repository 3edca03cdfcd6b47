"""Measures the memory of one rank in each layout, and prints the manual's tables.

    python benchmarks/memory.py [TABLE ...]                     on the meta device: no GPU, and little RAM
    torchrun --nproc-per-node 2 benchmarks/memory.py splits     that table on real ranks, CPUs or GPUs

On `meta`, with a process group that sends nothing, the trainer runs the code and picks the kernels that it would on
an H100 with --fused-kernels off. The figures are bytes of tensors (see megatron/engine/meter.py).
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron.batch import Batch
from megatron.engine.meter import MemoryMeter
from megatron.engine.step import Engine, Recipe
from megatron.errors import UserError, run_command
from megatron.launch import startup
from megatron.parallel.mesh import Mesh
from megatron.text import table
from megatron.tools.selfcheck.compare import LLAMA, RATES, Case, random_batches

META = torch.device("meta")
TP = "--tensor-model-parallel-size"
LLAMA_3_8B = f"""{LLAMA} --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --kv-channels 128
    --group-query-attention --num-query-groups 8 --ffn-hidden-size 14336 --padded-vocab-size 128256
    --seq-length 8192 --max-position-embeddings 32768 --micro-batch-size 1 --rotary-base 500000"""
OVERLAP_MODEL = """--num-layers 4 --hidden-size 1024 --num-attention-heads 16 --kv-channels 64 --ffn-hidden-size 4096
    --padded-vocab-size 1024 --max-position-embeddings 2048"""

Rows = Iterator[list[str]]


@dataclass(frozen=True)
class Usage:
    """Bytes on one rank, in one step."""

    state: int  # kept after it
    stored: int  # on top of the state, when the last micro-batch's forward pass ends; 0 before the last stage
    peak: int  # state included


@contextmanager
def pretended(case: Case, rank: int = 0, device: torch.device = META) -> Iterator[Mesh]:
    """One rank of a job of any size, whose collectives send nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=case.world)
    try:
        yield Mesh(case.config, device)
    finally:
        dist.destroy_process_group()


@contextmanager
def reads_of_meta() -> Iterator[list[torch.Size]]:
    """Lets `tolist`, the step's one read of the device, return zeros, and lists the calls. Any other read raises."""
    tolist, reads = Tensor.tolist, []

    def zeros(tensor: Tensor) -> Any:
        if not tensor.is_meta:
            return tolist(tensor)
        reads.append(tensor.shape)
        return tolist(torch.zeros(tensor.shape, dtype=tensor.dtype))

    with mock.patch.object(Tensor, "tolist", zeros):
        yield reads


def long_documents(batch: Batch) -> Batch:
    """Three documents to a sample, so that each grows with the length and one crosses the cut between slices."""
    if batch.first_keys is None:
        return batch
    rows, length = batch.first_keys.shape
    each = length // 3 + 1
    first_keys = (torch.arange(length) // each * each).expand(rows, length)
    return dataclasses.replace(batch, first_keys=first_keys).to(batch.tokens.device)


def measure(case: Case, mesh: Mesh) -> list[Usage]:
    """Each of the case's steps, or one."""
    batches = random_batches(case.config, case.micro_batches, dp_rank=mesh.dp.rank, device=mesh.device)
    batches, usages, at_loss = [long_documents(batch) for batch in batches], [], []
    with MemoryMeter(mesh.device) as meter, reads_of_meta():

        def note(losses: Tensor, normalisers: Tensor, labels: Tensor) -> Tensor:
            at_loss.append(meter.live)
            return losses

        engine = Engine(case.config, mesh, Recipe(loss=note))
        for iteration in range(case.steps or 1):
            meter.reset_peak()
            engine.step(batches, iteration, RATES)
            usages.append(Usage(meter.live, at_loss[-1] - meter.live if at_loss else 0, meter.peak))
    return usages


def on_meta(world: int, flags: str, micro_batches: int = 1, precision: str = "--bf16") -> Usage:
    """Rank 0 of Llama-3-8B, changed by `flags`."""
    case = Case(world, f"{LLAMA_3_8B} {flags}", micro_batches=micro_batches, precision=precision)
    with pretended(case) as mesh:
        return measure(case, mesh)[0]


def mib(size: float) -> str:
    return f"{size / 2**20:,.0f}"


def model_state() -> Rows:
    """Llama-3-8B with Adam: what a rank keeps between steps."""
    yield ["precision", "layout", "ranks", "MiB", "times 1/N of one process"]
    for precision, layouts in {
        "": [(8, "--zero-stage 3"), (64, "--zero-stage 3"), (8, "--spmd-2d-sharding 2"), (64, "--spmd-2d-sharding 8")],
        "--bf16": [*((8, f"--zero-stage {stage}") for stage in (1, 2, 3)), (64, "--spmd-2d-sharding 8")],
    }.items():
        name, whole = precision.strip("-") or "fp32", on_meta(1, "", precision=precision).state
        yield [name, "one process", "1", mib(whole), "1"]
        for world, flags in layouts:
            state = on_meta(world, f"{flags} --input-split-dim none", precision=precision).state
            yield [name, f"`{flags}`", str(world), mib(state), f"{state * world / whole:.3f}"]


def activations() -> Rows:
    """Llama-3-8B in bf16, 1 x 8,192 tokens in two slices: activations stored when forward ends."""
    yield ["TP", "activation sharding", "MiB", "times 1/TP of one process", "peak of a step, MiB"]
    whole = on_meta(1, "")
    yield ["1", "none, one slice", mib(whole.stored), "1", mib(whole.peak)]
    for tp in (2, 8):
        for sharding in ("none", "sequence", "hidden"):
            used = on_meta(tp, f"{TP} {tp} --activation-sharding {sharding}")
            yield [str(tp), sharding, mib(used.stored), f"{used.stored * tp / whole.stored:.3f}", mib(used.peak)]


def stored_by_eight_layers(world: int, flags: str) -> int:
    return on_meta(world, f"{flags} --num-layers 16").stored - on_meta(world, f"{flags} --num-layers 8").stored


def recompute() -> Rows:
    """Llama-3-8B's layers at TP 8 in bf16, 1 x 8,192 tokens: what eight more layers store."""
    yield ["recompute", "activation sharding", "MiB", "residual tensors a group"]
    full = "--recompute-granularity full --recompute-method uniform --recompute-num-layers"
    modes = [("none", "", 1), ("selective", "--recompute-granularity selective", 1)]
    for name, flags, layers in [*modes, *((f"full, groups of {n}", f"{full} {n}", n) for n in (1, 4))]:
        for sharding, parts in (("none", 1), ("sequence", 8)):
            stored = stored_by_eight_layers(8, f"{TP} 8 {flags} --activation-sharding {sharding}")
            residual = 8192 * 4096 * 2 / parts
            yield [name, sharding, mib(stored), f"{stored / (8 / layers) / residual:.2f}"]


def documents() -> Rows:
    """Four of Llama-3-8B's layers at TP 8 with document masks, in two slices: a step's peak above the state."""
    yield ["precision", "length", "MiB", "KiB a token"]
    for precision in ("--bf16", ""):
        for length in (8192, 16384, 32768):
            used = on_meta(
                8, f"{TP} 8 --num-layers 4 --reset-attention-mask --seq-length {length}", precision=precision
            )
            extra = used.peak - used.state
            yield [precision.strip("-") or "fp32", f"{length:,}", mib(extra), f"{extra / length / 1024:.1f}"]


def pipeline() -> Rows:
    """Eight of Llama-3-8B's layers at PP 4 in bf16: the first stage's peak above its state."""
    yield ["schedule", "micro-batches", "MiB"]
    for name, flags in (("one forward, one backward", ""), ("interleaved", "--num-virtual-stages-per-pipeline-rank 2")):
        for count in (8, 16, 32):
            used = on_meta(4, f"--pipeline-model-parallel-size 4 --num-layers 8 {flags}", count)
            yield [name, str(count), mib(used.peak - used.state)]


def splits() -> Rows:
    """4 layers, hidden 1024, fp32, TP 2: what slices add to the peak, and how it moves over 50 steps."""
    yield ["tokens", "split", "peak, MiB", "above unsplit", "above the state, MiB", "growth from step 2 to 50, bytes"]
    for rows, length, split in ((4, 512, "batch"), (1, 2048, "seq")):
        flags = f"{OVERLAP_MODEL} {TP} 2 --micro-batch-size {rows} --seq-length {length} --input-split-dim"
        peaks = {}
        for dim, steps in (("none", 2), (split, 50)):
            case = Case(2, f"{flags} {dim}", steps=steps, micro_batches=1, precision="")
            with ExitStack() as stack:
                if startup.world_size() == 1:
                    mesh = stack.enter_context(pretended(case))
                else:
                    mesh = Mesh(case.config, startup.start(case.config))
                usages = measure(case, mesh)
            peak = peaks[dim] = max(usage.peak for usage in usages)
            figures = [mib(peak), f"{peak / peaks['none'] - 1:+.1%}", mib(peak - usages[-1].state)]
            yield [f"{rows} x {length}", dim, *figures, f"{usages[-1].peak - usages[1].peak:,}" if steps > 2 else ""]


TABLES: dict[str, Callable[[], Rows]] = {
    each.__name__: each for each in (model_state, activations, recompute, documents, pipeline, splits)
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"{', '.join(TABLES)}. Default: all.")
    names = parser.parse_args(argv).tables or list(TABLES)
    if unknown := [name for name in names if name not in TABLES]:
        raise UserError(f"There is no table {unknown[0]!r}; choose from {', '.join(TABLES)}.")
    if startup.world_size() > 1 and (startup.world_size() != 2 or names != ["splits"]):
        raise UserError("Only the table 'splits' runs under a launcher, on 2 ranks; run the others with plain python.")
    for name in names:
        rows = list(TABLES[name]())
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"{TABLES[name].__doc__}\n\n{table(rows)}\n", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    run_command(main)
