"""Chooses the device and starts the default process group: NCCL on GPUs, gloo on CPUs."""

import ctypes
import os
import platform
import socket
import sys
from collections.abc import MutableMapping
from datetime import timedelta

import torch
import torch.distributed as dist

from domino import private
from domino.group import backend_of
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.errors import UserError
from megatron.launch.place import Place, locate
from megatron.spec.graphs import uses_graphs

# The back end gives up this long after the monitor has explained a hang.
BACKEND_MARGIN_S = 30
# On ARM hosts, earlier ones lose track of their network operations and hang, often within minutes.
OLDEST_NCCL_ON_ARM = (2, 29, 3)
GRAPH_MIXING = "NCCL_GRAPH_MIXING_SUPPORT"


def world_size() -> int:
    return locate().world_size


def backend_timeout(config: Config) -> timedelta:
    return timedelta(minutes=config.parallel.distributed_timeout_minutes, seconds=BACKEND_MARGIN_S)


def open_store(place: Place, timeout_s: float) -> dist.Store:
    """The key-value store where ranks meet. torchrun's agent hosts it, or else rank 0."""
    if dist.is_initialized():
        return private.default_store()
    if place.world_size == 1:
        return dist.HashStore()
    hosting = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        listener = None  # without one, the store listens on every address
        if hosting and place.one_machine:
            listener = socket.create_server((place.master, place.port), backlog=socket.SOMAXCONN).detach()
        meeting = place.master, place.port, place.world_size, hosting, timedelta(seconds=timeout_s)
        return dist.TCPStore(*meeting, wait_for_workers=False, master_listen_fd=listener)
    except (dist.DistError, OSError) as error:
        if hosting:
            raise UserError(
                f"Rank 0 cannot serve at {place.master}:{place.port} ({error}). Set another MASTER_PORT."
            ) from None
        raise UserError(
            f"Rank {place.rank} did not reach rank 0 at {place.master}:{place.port} within {timeout_s:.0f} s. "
            "Check MASTER_ADDR and MASTER_PORT, and that rank 0 started."
        ) from None


def start(config: Config, store: dist.Store | None = None) -> torch.device:
    """Starts this rank, and returns its device.

    A default group that already exists is kept. Every rank must call it.
    """
    place = locate()
    if place.one_machine:
        keep_to_loopback(os.environ)
    device = choose_device(place, torch.cuda.device_count())
    if device.type == "cuda":
        if dist.is_initialized() and place.world_size > 1 and backend_of() == "nccl":
            require_graph_mixing(config, os.environ)
        # CUDA reads its variables once, when it starts; counting devices does not start it.
        prepare_cuda(config, os.environ, before_blackwell())
        torch.cuda.set_device(device)
    if config.compute.deterministic_mode:
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    if not dist.is_initialized():
        timeout = backend_timeout(config)
        backend = config.parallel.distributed_backend if device.type == "cuda" else "gloo"
        store = store or open_store(place, timeout.total_seconds())
        if backend == "nccl" and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
            claim(store, f"{host} {torch.cuda.get_device_properties(device).uuid}")
        if backend == "nccl" and platform.machine() == "aarch64":
            require_nccl_for_arm(store, place, socket.gethostname(), private.nccl_version())
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size, timeout=timeout)
    return device


def keep_to_loopback(env: MutableMapping[str, str]) -> None:
    """Makes gloo and NCCL listen on the loopback interface.

    Left alone, gloo listens on the address of the host's name, and NCCL on the first network interface.
    """
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        env.setdefault(name, "lo" if sys.platform == "linux" else "lo0")


def choose_device(place: Place, gpus: int) -> torch.device:
    if gpus == 0:
        return torch.device("cpu")
    if gpus == 1:  # `srun --gpus-per-task=1` shows every task its own GPU as device 0
        return torch.device("cuda", 0)
    if place.local_rank >= gpus:
        raise UserError(
            f"Local rank {place.local_rank} has no GPU: this process sees {gpus}. Start at most {gpus} ranks a node, "
            "or check CUDA_VISIBLE_DEVICES."
        )
    return torch.device("cuda", place.local_rank)


def claim(store: dist.Store, gpu: str) -> None:
    """Refuses a second rank on this GPU.

    NCCL refuses two ranks on one GPU, but only at its first collective, and without naming a fix.
    """
    if store.add(f"megatron/gpu/{gpu}", 1) > 1:
        raise UserError(
            f"Two ranks are on one GPU ({gpu}). Start one rank per GPU, or share it with --distributed-backend gloo, "
            "or run on the CPU with CUDA_VISIBLE_DEVICES set to nothing."
        )


def require_nccl_for_arm(store: dist.Store, place: Place, host: str, version: tuple[int, int, int]) -> None:
    """Refuses a job that would hang between nodes. Every rank must call it."""
    # Whether a launcher deals ranks to nodes in blocks or in turn, these are on one node only if all are.
    witnesses = {0, min(1, place.world_size - 1), place.world_size - 1}
    if place.rank in witnesses:
        store.set(f"megatron/host/{place.rank}", host)
    if version < OLDEST_NCCL_ON_ARM and len({store.get(f"megatron/host/{rank}") for rank in witnesses}) > 1:
        found, oldest = (".".join(map(str, each)) for each in (version, OLDEST_NCCL_ON_ARM))
        raise UserError(
            f"NCCL {found} deadlocks between ARM nodes, such as GH200 and GB200. Install NCCL {oldest} or later, with "
            "a newer PyTorch or with `pip install --upgrade nvidia-nccl-cu13` (cu12 for CUDA 12), or use one node."
        )


def require_graph_mixing(config: Config, env: MutableMapping[str, str]) -> None:
    """Refuses graphs under a caller's own NCCL group, which may have read the variable before we could set it."""
    if uses_graphs(config) and env.get(GRAPH_MIXING) == "0":
        raise UserError(
            f"{GRAPH_MIXING}=0 can hang a step that replays CUDA graphs. Unset it before you call "
            "init_process_group, or pass --cuda-graphs off."
        )


def before_blackwell() -> bool:
    """Asks NVML, since `get_device_capability` would start CUDA. Unknown GPUs count as older."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return True
    handle, major, minor = ctypes.c_void_p(), ctypes.c_int(0), ctypes.c_int(0)
    if nvml.nvmlInit_v2() == 0 and nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(handle)) == 0:
        nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
    return major.value < 10


def wanted_connections(config: Config, old_gpu: bool) -> str | None:
    """CUDA_DEVICE_MAX_CONNECTIONS for this job, or None when it does not matter.

    With 1, kernels start in launch order, so a collective starts before the matmul that overlaps it. But then
    ZeRO 3's gathers, the experts' all-to-alls and copies to the host queue behind unrelated work, and need several.
    A CUDA graph keeps no order of launches, so other jobs that are replayed get CUDA's default.
    """
    parallel, layout = config.parallel, Layout.of(config, config.world_size)
    if not old_gpu:
        return None
    offloads = config.offload.moves_activations or config.optimizer.optimizer_cpu_offload
    if offloads or parallel.zero_stage == 3 or layout.size(layout.dispatch_axes) > 1:
        return "32"
    sliced = parallel.tensor_model_parallel_size * parallel.context_parallel_size > 1
    return "1" if sliced and not uses_graphs(config) else None


def prepare_cuda(config: Config, env: MutableMapping[str, str], old_gpu: bool) -> None:
    """Sets what the user has left unset, and overrides the one variable that would hang the job."""
    if uses_graphs(config):
        env[GRAPH_MIXING] = "1"  # a step launches collectives of its own while its replays still run
    env.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")  # several groups are in flight at once
    # Otherwise a capture registers its buffers, which waits for other ranks and breaks with expandable segments.
    env.setdefault("NCCL_GRAPH_REGISTER", "0")
    env.setdefault("TORCH_FR_BUFFER_SIZE", str(config.health.flight_recorder_trace_buffer_size))
    if wanted := wanted_connections(config, old_gpu):
        env.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", wanted)
    if config.compute.deterministic_mode:
        env.setdefault("NCCL_ALGO", "Ring")
        env.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def cuda_notices(config: Config, env: MutableMapping[str, str], old_gpu: bool) -> list[str]:
    value = env.get("CUDA_DEVICE_MAX_CONNECTIONS", "unset")
    wanted = wanted_connections(config, old_gpu or value == "1")  # on any GPU, one queue holds up the experts' tokens
    lines = [f"CUDA_DEVICE_MAX_CONNECTIONS={value}, NCCL_LAUNCH_ORDER_IMPLICIT={env['NCCL_LAUNCH_ORDER_IMPLICIT']}"]
    if uses_graphs(config):
        lines[0] += f", {GRAPH_MIXING}={env[GRAPH_MIXING]} (CUDA graphs need it)"
    if wanted and (wanted == "1") != (value == "1"):
        lines.append(
            f"warning: CUDA_DEVICE_MAX_CONNECTIONS={value} keeps this layout's transfers from overlapping compute. "
            f"Unset it, or set it to {wanted}."
        )
    if config.compute.deterministic_mode and env["NCCL_ALGO"].lower() != "ring":
        lines.append(f"warning: NCCL_ALGO={env['NCCL_ALGO']} may not repeat exactly; --deterministic-mode wants Ring.")
    return lines


def notices(config: Config, device: torch.device) -> list[str]:
    """Start-up lines about the device."""
    if device.type != "cuda":
        return [f"no GPU is visible: running on the CPU over gloo, {torch.get_num_threads()} thread(s) a rank"]
    running = f"running on {torch.cuda.get_device_name(device)} over {backend_of()}"
    return [running, *cuda_notices(config, os.environ, before_blackwell())]
