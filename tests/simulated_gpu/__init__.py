"""A simulated GPU, on which PyTorch's real CUDA build runs. docs/simulated-gpu.md says how to use it.

cuda/ stands in for CUDA and NCCL. Its kernels compute nothing, so operators.py and triton_launches.py put a closure on
the stream after each of them, which computes the same on the CPU.
"""

import atexit
import os
import sys


def install():
    """Runs when PyTorch has been imported. The rest waits for CUDA to start, so a process on CPUs runs unchanged."""
    import torch

    torch.backends.cudnn.version = lambda: None  # cuDNN is not simulated
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._lazy_call(_start)


def _start():
    from tests.simulated_gpu import device

    device.set_order(os.environ.get("SIMGPU_ORDER", "random"), int(os.environ.get("SIMGPU_SEED", 0)))
    if os.environ.get("SIMGPU_COUNTS"):
        atexit.register(lambda: print(f"simulated GPU: {device.counts()}", file=sys.stderr))
    if os.environ.get("SIMGPU") != "shapes":
        from tests.simulated_gpu import operators, triton_launches

        device.start_executor()
        operators.install()
        triton_launches.install()
