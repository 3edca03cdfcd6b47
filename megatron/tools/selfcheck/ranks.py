"""Starts the self-check's ranks, or joins a launcher's, and runs each part on them."""

import os
import sys
import tempfile
from collections.abc import MutableMapping

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing

from domino import private
from domino.group import backend_of
from megatron.engine.trials import device_name
from megatron.errors import UserError, run_command
from megatron.launch import startup
from megatron.launch.place import LAUNCHERS, locate
from megatron.tools.selfcheck import Options
from megatron.tools.selfcheck.cluster import write_cluster
from megatron.tools.selfcheck.compare import Case
from megatron.tools.selfcheck.hardware import check_hardware
from megatron.tools.selfcheck.report import Report
from megatron.tools.selfcheck.results import check_fused, check_kernels, check_layouts, named
from megatron.tools.selfcheck.speed import show_speed


def check_machine(options: Options) -> bool:
    """Says whether every result was right."""
    if dist.is_initialized() or startup.world_size() > 1:
        if options.ranks is not None:
            raise UserError("--ranks starts ranks by itself; under a launcher, drop it.")
        _require_layouts(options, startup.world_size())
        return check_on_this_rank(options)
    gpus = torch.cuda.device_count()
    launched = any(rank in os.environ and size in os.environ for rank, size, _ in LAUNCHERS)
    ranks = options.ranks or (1 if launched else gpus or 2)
    runs = [(ranks, min(gpus, ranks) or ranks)]
    if gpus and ranks == 1:  # one rank sends nothing, so the collectives would go unchecked
        runs.append((2, 1))
    _require_layouts(options, runs[-1][0])
    results = [start_ranks(options, *run) for run in runs]  # the second runs even if the first fails
    return all(results)


def _require_layouts(options: Options, world: int) -> None:
    if not named(world, options.layouts):
        names = "; ".join(trial.name for trial in named(world, ""))
        raise UserError(f"--layouts {options.layouts!r} names no layout of {world} rank(s). They are: {names}.")


def start_ranks(options: Options, ranks: int, devices: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        try:
            multiprocessing.spawn(_rank, (options, ranks, devices, os.path.join(folder, "store")), ranks)
        except multiprocessing.ProcessRaisedException as error:
            print(error, file=sys.stderr)
        except multiprocessing.ProcessExitedException as error:
            if error.signal_name:
                print(f"error: rank {error.error_index} was ended by {error.signal_name}.", file=sys.stderr)
        else:
            return True
    return False


def _rank(rank: int, options: Options, ranks: int, devices: int, store: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % devices))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as torchrun does
    run_command(lambda: check_on_this_rank(options, dist.FileStore(store, ranks)) or sys.exit(1))


def check_on_this_rank(options: Options, store: dist.Store | None = None) -> bool:
    report, own_group = Report(60 * options.distributed_timeout_minutes), not dist.is_initialized()
    device, shared = _join(options, store)
    backend = backend_of()
    if backend == "nccl":
        backend += " " + ".".join(map(str, private.nccl_version()))
    sharing = ", sharing a GPU" if shared else ""
    report.say(
        f"{dist.get_world_size()} rank(s) on {device_name(device)}{sharing}; torch {torch.__version__}, {backend}"
    )

    if "attention" in options.checks and not shared:
        check_kernels(report, device)
    if "fused" in options.checks and not shared:
        check_fused(report, device)
    if "layouts" in options.checks:
        check_layouts(report, device, options.layouts)
    if shared:
        report.say("\nRanks that share a GPU check results and ordering. Their speed would mean nothing.")
        if options.cluster_file:
            report.say("So they write no --cluster-file.")
    else:
        if "speed" in options.checks:
            show_speed(report, device)
        if "hardware" in options.checks:
            check_hardware(report, device)
        if options.cluster_file:
            write_cluster(report, device, options.cluster_file)
    report.say(f"\n{report.summary()}")
    # A launcher kills all ranks when one exits with a failure, so rank 0 must have printed by then.
    dist.all_reduce(done := torch.zeros(1, device=device))
    done.item()
    if own_group:
        dist.destroy_process_group()
    return not report.failed


def _join(options: Options, store: dist.Store | None) -> tuple[torch.device, bool]:
    """Starts the default group as a training job would. Returns the device, and whether any ranks share one."""
    # CUDA reads its variables once, so all layouts get those of the usual job, which replays graphs. It has several
    # hardware queues, without which the experts' tokens would not travel on their side stream.
    config = Case(2, "--tensor-model-parallel-size 2", precision="").config
    config = config.replace(distributed_timeout_minutes=options.distributed_timeout_minutes)
    place, gpus = locate(), torch.cuda.device_count()
    if not gpus or dist.is_initialized():
        return startup.start(config, store), False

    startup.prepare_cuda(config, os.environ, startup.before_blackwell())  # before the next lines start CUDA
    device = startup.choose_device(place, gpus)
    torch.cuda.set_device(device)
    store = store or startup.open_store(place, startup.backend_timeout(config).total_seconds())
    shared = _any_shared(store, str(torch.cuda.get_device_properties(device).uuid), place.rank, place.world_size)
    if shared:
        config = config.replace(distributed_backend=shared_backend(place.rank, os.environ))
    return startup.start(config, store), shared


def _any_shared(store: dist.Store, identity: str, rank: int, ranks: int) -> bool:
    # Device numbers cannot tell: under `srun --gpus-per-task=1` every rank has its own device 0.
    store.set(f"selfcheck/gpu/{rank}", identity)
    return len({store.get(f"selfcheck/gpu/{other}") for other in range(ranks)}) < ranks


def shared_backend(rank: int, env: MutableMapping[str, str]) -> str:
    """The back end for ranks on one GPU.

    NCCL refuses two ranks on one GPU of one host. So each rank names a host of its own, and they talk over sockets.
    """
    if env.get("NCCL_MULTI_RANK_GPU_ENABLE") == "0":
        return "gloo"
    env["NCCL_HOSTID"] = f"rank{rank}"
    if env.get("LOCAL_WORLD_SIZE") == env.get("WORLD_SIZE"):
        env.setdefault("NCCL_SOCKET_IFNAME", "lo")
    env.setdefault("NCCL_IB_DISABLE", "1")
    # Each rank's kernels wait for the other's, so they must leave it room to run.
    env.setdefault("NCCL_MAX_CTAS", "4")
    env.setdefault("NCCL_NVLS_ENABLE", "0")
    return "nccl"
