"""Compiles, for GPUs that are not here, every kernel that a job's start-up check launches. Prints JSON.

usage: python -m tests.fused.ahead_of_time FLAGS..., without TRITON_INTERPRET
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from benchmarks.gpu_parts.wire import hold
from domino.fp8 import E4M3, E5M2
from domino.fused import codec
from megatron.model.kernel_check import Inputs, Sizes
from megatron.model.kernels import compute_dtype, fused
from megatron.parallel.codec import round_trips
from megatron.tools.selfcheck.compare import CPU, Case

BUILDS, KINDS = [], set()


def kind_of(argument):
    """Returns what may choose a kernel's branches. Builds that differ only in their sizes are compiled once."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    if isinstance(argument, tuple):
        return tuple(map(kind_of, argument))
    return min(argument, 2) if isinstance(argument, int) else argument


def compile_instead(kernel, *arguments, grid, warmup, **options):
    """Specialises the kernel on its arguments, as a launch would."""
    if (kind := (kernel, kind_of(arguments), str(options))) in KINDS:
        return
    KINDS.add(kind)
    for capability in (80, 90, 100):
        fp8 = any(getattr(each, "dtype", None) in (E4M3, E5M2) for each in arguments)
        target = GPUTarget("cuda", 89 if fp8 and capability == 80 else capability, 32)  # the first that has FP8
        backend = make_backend(target)
        binder = create_function_from_signature(kernel.signature, kernel.params, backend)
        parsed, *source = kernel._pack_args(backend, options, *binder(*arguments, **options))
        build = triton.compile(ASTSource(kernel, *source), target=target, options=parsed.__dict__)
        code = build.asm
        BUILDS.append(
            {
                "kernel": f"{kernel.module}.{kernel.__name__}",
                "capability": capability,
                "bytes": len(code["cubin"]),
                "shared": build.metadata.shared,
                "narrow": narrow_offsets(code["ttir"]),
                "wide loads": bool(re.search(r"ld\.global\.(v4|v2\.b64)|cp\.async\.cg", code["ptx"])),
            }
        )


def narrow_offsets(ttir):
    """Lines in which a program's index, or a size given at run time, is used in 32 bits."""
    found = [line for line in ttir.splitlines() if "tt.func" in line and re.search(r"%\w+: i32", line)]
    for name in re.findall(r"(%\w+) = tt.get_program_id", ttir):
        uses = [line for line in ttir.splitlines() if re.search(rf"= .*{name}\b", line)]
        found += [line for line in uses if "arith.extsi" not in line]
    return found


if __name__ == "__main__":
    JITFunction.run = compile_instead
    for flags in sys.argv[1:]:
        config = Case(2, f"--tensor-model-parallel-size 2 {flags}", precision="").config
        inputs = Inputs(Sizes(config), torch.device("meta"), compute_dtype(config), compute_dtype(config))
        list(inputs.results(fused(config)))
        round_trips(codec.convert, config.model.hidden_size, compute_dtype(config), CPU)
    hold(24, 10_000, CPU)
    print(json.dumps(BUILDS))
