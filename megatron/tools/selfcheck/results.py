"""The checks that can fail: each attention kernel, and each layout that fits the ranks, against one process."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
import torch.distributed as dist

from domino.attention.check import check_attention
from domino.group import backend_of
from megatron.model.kernels import fused_failure
from megatron.parallel.host_group import from_all_ranks
from megatron.parallel.mesh import Mesh
from megatron.tools.selfcheck.compare import DOCUMENTS, FAMILIES, LATENT, LLAMA, Case, errors, run_engine, run_oracle
from megatron.tools.selfcheck.report import Report

LARGEST_AXIS = 8
# Errors relative to a tensor's largest entry. Only float64 proves a layout exact; the others run training's kernels.
LIMITS = {"fp64": 1e-9, "fp32": 1e-4, "fp16": 0.03, "bf16": 0.15}
# Adam's first update is the sign of the gradient, which rounding can flip. A large epsilon makes it proportional.
ROUNDED = {
    "fp32": "--adam-eps 1 --muon-fp32-matmul-prec highest",
    "fp16": "--fp16 --loss-scale 1024 --adam-eps 1",
    "bf16": "--bf16 --adam-eps 1",
}
SHARED = "--moe-shared-expert-intermediate-size 16"
MUON = "--optimizer muon --muon-extra-scale-factor 10"  # so large that a wrong update shows even in bf16
ROUTER = "--moe-router-bias --moe-shared-expert-intermediate-size 32 --moe-shared-expert-gate"
MODEL = """--hidden-size 64 --num-attention-heads 8 --group-query-attention --num-query-groups 2 --kv-channels 16
    --ffn-hidden-size 128 --micro-batch-size 2 --padded-vocab-size 256 --max-position-embeddings 128"""
AXES = {
    "TP": "--tensor-model-parallel-size",
    "Ulysses": "--context-parallel-size",
    "PP": "--pipeline-model-parallel-size",
}
# Sizes that a GPU's attention kernels take.
LATENTS = """--num-query-groups 8 --q-lora-rank 32 --kv-lora-rank 16 --qk-head-dim 16 --qk-pos-emb-head-dim 8
    --v-head-dim 16"""
LAYERS = {name: f"{flags} {LATENTS if LATENT in flags else ''}" for name, flags in FAMILIES.items()}
FUSED = {
    "Llama": LLAMA,
    "GPT-3 with dropout": "--hidden-dropout 0.1",
    "odd sizes": """--hidden-size 1031 --kv-channels 44 --qk-layernorm --position-embedding-type rope --squared-relu
        --rotary-percent 0.5 --fp32-residual-connection --apply-layernorm-1p --padded-vocab-size 9001""",
    **LAYERS,
}


class Trial(NamedTuple):
    name: str
    flags: str
    stages: int = 1
    experts: int = 0
    groups: int = 0  # of experts, of which a token keeps one


def trials(world: int) -> Iterator[Trial]:
    """Every way to give these ranks to TP, Ulysses, a pipeline and data parallelism, and then every other feature."""
    sizes = [size for size in range(1, LARGEST_AXIS + 1) if world % size == 0]
    for mesh in product(sizes, repeat=len(AXES)):
        if world % math.prod(mesh) == 0:
            axes = zip([*AXES, "DP"], [*mesh, world // math.prod(mesh)])
            name = " x ".join(f"{axis} {size}" for axis, size in axes if size > 1) or "one rank"
            flags = " ".join(f"{flag} {size}" for flag, size in zip(AXES.values(), mesh))
            yield Trial(name, f"{flags} {LLAMA}", stages=mesh[2])

    few, many = sizes[:2][-1], sizes[-1]
    tp, cp, pp = AXES.values()
    full = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    yield Trial(f"TP {many}, GPT-3 shape, unfused QKV", f"{tp} {many} --no-fused-qkv --weight-split-count 2")
    yield Trial(f"TP {few}, documents and a window", f"{tp} {few} {LLAMA} {DOCUMENTS} --window-size 9,0")
    yield Trial(f"TP {few}, selective recompute", f"{tp} {few} {LLAMA} --recompute-granularity selective")
    yield Trial(f"TP {few}, full recompute", f"{tp} {few} {LLAMA} {full}")
    yield Trial(f"TP {few}, experts", f"{tp} {few} {LLAMA}", experts=4)
    yield Trial(f"TP {few}, experts in groups, a gated shared one", f"{tp} {few} {LLAMA} {ROUTER}", experts=6, groups=3)
    yield Trial(f"TP {few}, Muon", f"{tp} {few} {LLAMA} {MUON}")
    for name, flags in LAYERS.items():
        yield Trial(f"TP {few}, {name}'s layers", f"{tp} {few} {flags}")
    if world == 1:
        return
    for stage in (1, 2, 3):
        yield Trial(f"ZeRO {stage}", f"--zero-stage {stage} {LLAMA}")
    yield Trial("Muon, data parallel", f"{LLAMA} {MUON}")
    if few == 1:  # a prime number of ranks, above the largest axis
        return
    for axis in ("sequence", "hidden"):
        yield Trial(f"TP {many}, activations sharded by {axis}", f"{tp} {many} --activation-sharding {axis} {LLAMA}")
    yield Trial(f"TP {few}, micro-batches in pairs", f"{tp} {few} --sequence-parallel --pair-micro-batches on {LLAMA}")
    yield Trial(f"Ulysses {many}, 7 heads", f"{cp} {many} --num-attention-heads 7 --num-query-groups 1 {DOCUMENTS}")
    yield Trial(f"PP {few}, interleaved, tied", f"{pp} {few} --num-virtual-stages-per-pipeline-rank 2", stages=2 * few)
    yield Trial(f"EP {many}", f"--expert-model-parallel-size {many} {LLAMA}", experts=many + 1)
    folded = f"{tp} {few} --sequence-parallel --expert-model-parallel-size {many} --expert-tensor-parallel-size 1"
    yield Trial(f"EP {many} over TP {few}, a shared expert", f"{folded} {LLAMA} {SHARED}", experts=many + 1)
    if world > few:
        yield Trial(f"TP {few} x DP {world // few}, ZeRO 1", f"{tp} {few} --sequence-parallel --zero-stage 1 {LLAMA}")
        yield Trial(f"ZeRO 3 in groups of {few}", f"--zero-stage 3 --fsdp-size {few} {LLAMA}")
        yield Trial(f"2D sharding, model axis {few}", f"--spmd-2d-sharding {few} {LLAMA}")
        yield Trial(f"EP {few}, ZeRO 3", f"--expert-model-parallel-size {few} --zero-stage 3 {LLAMA}", experts=2 * few)


def named(world: int, wanted: str) -> list[Trial]:
    return [trial for trial in trials(world) if wanted.lower() in trial.name.lower()]


def training_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def case_of(trial: Trial, world: int, precision: str, split: str, length: int) -> Case:
    flags = f"{MODEL} --seq-length {length} --num-layers {max(2, trial.stages)} --input-split-dim {split} {trial.flags}"
    if split == "batch":  # so that on a GPU both ways to run the passes are checked
        flags += " --cuda-graphs off"
    if "clamp" in flags and precision != "fp64":  # rounding moves entries across the limit, where the gradient jumps
        flags += " --activation-func-clamp-value 100"
    if trial.experts:
        # Rounding can change a token's choice of experts, and so the whole result. Then every token visits them all.
        topk = 2 if precision == "fp64" else trial.experts
        flags += f" --num-experts {trial.experts} --moe-router-topk {topk} --moe-aux-loss-coeff 0.01"
        if trial.groups and precision == "fp64":
            flags += f" --moe-router-num-groups {trial.groups} --moe-router-group-topk 1"
    return Case(world, flags, steps=1, precision=ROUNDED.get(precision, "--fp64"))


def check_layouts(report: Report, device: torch.device, wanted: str) -> None:
    world = dist.get_world_size()
    report.say("\nLoss, gradients and updated weights against one process, split by batch and by sequence")
    length = 128 if device.type == "cuda" else 16  # two slices of 64 reach cuDNN's attention
    for trial in named(world, wanted):
        if trial.stages > 1 and device.type == "cuda" and backend_of() == "gloo":
            report.say(f"skip  {trial.name}: gloo cannot send a GPU's tensors")
            continue
        with report.running(trial.name):
            mesh = Mesh(case_of(trial, world, "fp64", "seq", length).config, device)
            for precision in ("fp64", training_precision(device)):
                cases = {split: case_of(trial, world, precision, split, length) for split in ("batch", "seq")}
                expected = run_oracle(cases["seq"], device)
                found: dict[str, float] = {}
                outcomes = {split: run_engine(case, mesh) for split, case in cases.items()}
                for split, outcome in outcomes.items():
                    found |= {f"the {what}, split by {split},": e for what, e in errors(outcome, expected).items()}
                graphs = outcomes["seq"].graphs
                name = f"{trial.name}, {precision}"
                if graphs == "replayed":
                    name += ", eager and as graphs"
                report.judge(name, found, LIMITS[precision])
                if graphs not in ("", "replayed"):
                    report.mark_slow(f"{name}: no CUDA graphs, since {graphs}")
            mesh.close()


def check_fused(report: Report, device: torch.device) -> None:
    if device.type != "cuda":
        return
    report.say("\nFused kernels against PyTorch's, forward and backward")
    precision = ROUNDED[training_precision(device)]
    fp8 = " --fp8-format hybrid" if torch.cuda.get_device_capability(device) >= (8, 9) else ""
    for name, flags in FUSED.items():
        with report.running(f"fused kernels, {name}"):
            config = Case(2, f"{MODEL} {AXES['TP']} 2 {flags}{fp8}", precision=precision).config
            failures = from_all_ranks(fused_failure(config, device))
        if any(failures):
            rank = next(rank for rank, failure in enumerate(failures) if failure)
            report.mark_slow(f"fused kernels, {name}: PyTorch's run instead, since on rank {rank} {failures[rank]}")
        else:
            report.passes(f"fused kernels, {name}")


def check_kernels(report: Report, device: torch.device) -> None:
    report.say("\nAttention kernels against dense attention in float64; errors are shares of each check's own limit")
    on_gpu = device.type == "cuda"
    half = [torch.bfloat16, torch.float16] if training_precision(device) == "bf16" else [torch.float16]
    for dtype in [*half, torch.float32] if on_gpu else [torch.float32]:
        with report.running(f"attention in {dtype}"):
            shares: dict[str, dict[str, float]] = {}
            for check in check_attention(device, dtype, *((384, 64) if on_gpu else (48, 8))):
                share = check.error / check.limit if check.limit and math.isfinite(check.error) else math.inf
                kernel = check.name.split(",")[0]
                shares.setdefault(kernel, {})[check.name] = 0.0 if check.error == 0 else share
            # Ranks with different GPUs have different kernels, and all must take part in each verdict.
            for kernel in dict.fromkeys(name for names in from_all_ranks(list(shares)) for name in names):
                dropout = ", with dropout" if any("dropout" in name for name in shares.get(kernel, ())) else ""
                report.judge(f"{kernel}, {str(dtype).removeprefix('torch.')}{dropout}", shares.get(kernel, {}))
