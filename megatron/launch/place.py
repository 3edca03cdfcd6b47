"""Where this process stands in the job, as its launcher's environment variables tell it."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from megatron.errors import UserError
from megatron.launch.launcher import Launcher, find_launcher

# Rank, size and local rank. Launchers nest (torchrun or mpirun under srun), so the innermost comes first.
LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),  # torchrun and deepspeed
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),  # MPICH and Intel MPI
    # The step's size, not SLURM_NTASKS: plain `python` in a batch script is one rank, whatever was allocated.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")  # the ranks on this machine
LOOPBACK, DEFAULT_PORT = "127.0.0.1", 29500


@dataclass(frozen=True)
class Place:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    master: str = LOOPBACK
    port: int = DEFAULT_PORT
    launcher: Launcher | None = field(default_factory=lambda: find_launcher(os.environ), compare=False)

    @property
    def last(self) -> bool:
        """The last rank writes the logs, as in Megatron."""
        return self.rank == self.world_size - 1

    @property
    def one_machine(self) -> bool:
        """Says whether all ranks are on this machine. The job then listens on the loopback address only."""
        return self.master == LOOPBACK


def locate(env: Mapping[str, str] = os.environ) -> Place:
    """Returns this rank's place in the job. A process group that the caller has made overrides the environment."""
    local_rank = next((number(env, name) for _, _, name in LAUNCHERS if name in env), None)
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
        host = master(env, size) if env.get("MASTER_ADDR") else LOOPBACK
        return Place(rank, size, rank if local_rank is None else local_rank, host)
    launchers = [names for names in LAUNCHERS if names[0] in env and names[1] in env]
    # Scripts often export WORLD_SIZE and leave the rank to srun or mpirun. Alone, it would train N separate models.
    if not launchers and number(env, "WORLD_SIZE", 1) > 1:
        raise UserError(
            f"WORLD_SIZE is {env['WORLD_SIZE']}, but RANK is unset. Start the job with torchrun, deepspeed, srun or "
            "mpirun, or unset WORLD_SIZE to train in one process."
        )
    if not launchers:
        return Place()
    rank_name, size_name, _ = launchers[0]
    rank, size = number(env, rank_name), number(env, size_name)
    if rank >= size:
        raise UserError(f"{rank_name} is {rank}, but {size_name} is {size}. Ranks count from 0.")
    local_rank = rank if local_rank is None else local_rank
    if size == 1:
        return Place(local_rank=local_rank)
    port = number(env, "MASTER_PORT", job_port(env))
    if not 0 < port < 2**16:
        raise UserError(f"MASTER_PORT is {port}; it must be between 1 and 65535.")
    return Place(rank, size, local_rank, master(env, size), port)


def number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    text = env.get(name, "").strip() or str(default)
    if not text.isdecimal():
        raise UserError(f"The environment variable {name} is {text!r}; it must be a whole number, 0 or more.")
    return int(text)


def on_one_machine(env: Mapping[str, str], size: int) -> bool:
    if size == 1 or re.fullmatch(r"localhost|::1|127(\.\d+){3}", env.get("MASTER_ADDR", "").lower()):
        return True
    if counts := [env[name] for name in LOCAL_SIZES if name in env]:
        return counts[0] == str(size)
    return env.get("SLURM_STEP_NUM_NODES") == "1" and env.get("SLURM_STEP_NUM_TASKS") == str(size)


def master(env: Mapping[str, str], size: int) -> str:
    """Returns the host of rank 0."""
    if on_one_machine(env, size):
        return LOOPBACK
    if env.get("MASTER_ADDR"):
        return env["MASTER_ADDR"]
    # Under mpirun a SLURM step holds only MPI's daemons on the other nodes, and rank 0 is on the job's first node.
    step_nodes = None if any(name in env for name in LOCAL_SIZES[1:]) else env.get("SLURM_STEP_NODELIST")
    if nodes := step_nodes or env.get("SLURM_JOB_NODELIST"):
        return first_host(nodes)
    raise UserError(
        "MASTER_ADDR is unset, so the ranks cannot meet. Set it to the host of rank 0 "
        "(with mpirun: -x MASTER_ADDR=HOST)."
    )


def first_host(nodes: str) -> str:
    """Returns the first name in a SLURM node list: rack2-gpu07 for 'rack[2-3]-gpu[07,09-12],login'."""
    return re.sub(r"\[([^\],-]+)[^\]]*\]", r"\1", nodes).split(",")[0]


def job_port(env: Mapping[str, str]) -> int:
    """A port that all ranks agree on, below the kernel's own range, and unlike that of other jobs on the node."""
    if "SLURM_JOB_ID" not in env:
        return DEFAULT_PORT
    return 20000 + number(env, "SLURM_JOB_ID") % 9000
