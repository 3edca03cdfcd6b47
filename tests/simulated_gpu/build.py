"""Builds cuda/ for this Python's PyTorch, unless that has been done, and prints the folder that holds the library.

The one library stands in for CUDA's runtime and driver, cuBLAS, NVML and NCCL. Their headers come with PyTorch.
"""

import fcntl
import hashlib
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = sorted((Path(__file__).parent / "cuda").iterdir())
SITE = Path(sysconfig.get_path("purelib"))
CALLERS = [SITE / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")]
# The runtime's headers include crt/, which only Triton brings.
HEADERS = [SITE / "nvidia/cu13/include", SITE / "nvidia/nccl/include", SITE / "triton/backends/nvidia/include"]

# PyTorch and Triton look these up by name while they run.
LOOKED_UP = """nvmlInit nvmlInit_v2 nvmlShutdown nvmlDeviceGetHandleByIndex_v2 nvmlDeviceGetHandleByPciBusId_v2
    nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlDeviceGetComputeRunningProcesses
    nvmlSystemGetCudaDriverVersion_v2 nvmlDeviceGetGpuFabricInfoV cuCtxGetLimit cuCtxSetLimit_v2 cuCtxSetLimit
    cuOccupancyMaxActiveClusters cuInit cuTensorMapEncodeIm2col cuLogsRegisterCallback cuLogsUnregisterCallback"""
REPLACED = re.compile(r"__cuda|cuda[A-Z]|cu[A-Z]|nccl|cublas|nvml")
LEFT_TO_NVIDIA = re.compile(r".*(Get(Last)?Error(String|Name)?|GetVersion)$")
MATMULS = re.compile(r"cublas(LtMatmul$|.*[gG]em[mv])")
NEED_NO_ANSWER = re.compile(
    r"__cuda(Un)?[rR]egister|cublas|nvml|cu(da)?FuncSet|cuCtxSet|cuDevicePrimaryCtxRetain|cuModuleUnload"
    r"|cuInit|cuLogs|cuTensorMapEncode|cudaStreamDestroy|cudaProfiler|ncclCommFinalize"
)


def default_definitions():
    """Returns C code with a weak definition of every call, for those that cuda/ leaves out."""
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", "--format=just-symbols", *CALLERS], text=True)
    lines = ["int sim_matmul(), sim_unknown(const char*);"]
    for name in sorted({symbol.partition("@")[0] for symbol in f"{listing} {LOOKED_UP}".split()}):
        if not REPLACED.match(name) or LEFT_TO_NVIDIA.match(name):
            continue
        if MATMULS.match(name):
            result = "sim_matmul()"
        elif NEED_NO_ANSWER.match(name):
            result = "0"
        else:
            result = f'sim_unknown("{name}")'
        lines.append(f"__attribute__((weak)) int {name}() {{ return {result}; }}")
    return "\n".join(lines)


def build(folder):
    (folder / "defaults.c").write_text(default_definitions())
    # As one unit, the headers are read once.
    includes = [f'#include "{path.resolve()}"\n' for path in SOURCES if path.suffix == ".cpp"]
    (folder / "all.cpp").write_text("".join(includes))
    options = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{path}" for path in HEADERS)]
    command = ["g++", *options, "all.cpp", "-x", "c", "defaults.c", "-o", "libcuda.so.1"]
    subprocess.run(command, cwd=folder, check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")


def main():
    if missing := [path for path in CALLERS + HEADERS if not path.exists()]:
        sys.exit(f"The simulated GPU needs PyTorch's build for CUDA 13, but {missing[0]} does not exist.")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [Path(__file__), *SOURCES]))
    digest.update(str([path.stat().st_size for path in CALLERS]).encode())
    folder = Path(sys.prefix, "simulated-gpu", digest.hexdigest()[:12])
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libnvidia-ml.so.1").exists():
            build(folder)
    print(folder)


if __name__ == "__main__":
    main()
