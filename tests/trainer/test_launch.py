import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from megatron.config import parse
from megatron.config.layout import Layout
from megatron.errors import UserError
from megatron.job.build import spread_warning
from megatron.launch import startup
from megatron.launch.place import Place, first_host, locate
from megatron.trainer.session import opened
from tests.ranks import run_ranks
from tests.trainer.jobs import TINY

SRUN = {
    "SLURM_PROCID": "11",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_NTASKS": "16",
    "SLURM_LOCALID": "3",
    "SLURM_JOB_ID": "1234",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_JOB_NODELIST": "gpu[06-08]",
}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "6000"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({}, Place()),
        (TORCHRUN, Place(5, 8, 1, "head", 6000)),
        (SRUN, Place(11, 16, 3, "gpu07", 21234)),
        (SRUN | TORCHRUN, Place(5, 8, 1, "head", 6000)),
        (SRUN | {"WORLD_SIZE": "16", "MASTER_ADDR": "head"}, Place(11, 16, 3, "head", 21234)),
        (SRUN | {"RANK": "11", "WORLD_SIZE": "16"}, Place(11, 16, 3, "gpu07", 21234)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_JOB_ID": "1"}, Place()),  # the batch script itself
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, Place(1, 4, 1)),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "8"}, Place(5, 8, 1, "127.0.0.1", 6000)),
        (TORCHRUN | {"MASTER_ADDR": "LocalHost"}, Place(5, 8, 1, "127.0.0.1", 6000)),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1", "MASTER_ADDR": "gpu07"}, Place(11, 16, 3, "127.0.0.1", 21234)),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"} | TORCHRUN, Place(5, 8, 1, "head", 6000)),  # an srun for each node
        (SRUN | MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, Place(1, 4, 1, "gpu06", 21234)),
        ({"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0", "MASTER_ADDR": "head"}, Place(2, 4, 0, "head")),
    ],
)
def test_each_launcher_is_understood(env, place):
    assert locate(env) == place


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"WORLD_SIZE": "8"}, "RANK is unset"),
        (TORCHRUN | {"RANK": "8"}, "RANK is 8, but WORLD_SIZE is 8"),
        (TORCHRUN | {"RANK": "one"}, "RANK is 'one'"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "MASTER_PORT is 70000"),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "MASTER_ADDR is unset"),
    ],
)
def test_a_broken_environment_is_named(env, words):
    with pytest.raises(UserError, match=words):
        locate(env)


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a", "a"), ("a-1,b", "a-1"), ("n[003-010]", "n003"), ("n[7,9]-ib,m", "n7-ib"), ("r[2-3]g[07,09-12],x", "r2g07")],
)
def test_first_host(nodes, host):
    assert first_host(nodes) == host


def test_device_choice():
    assert startup.choose_device(Place(local_rank=3), gpus=0) == torch.device("cpu")
    assert startup.choose_device(Place(local_rank=3), gpus=1) == torch.device("cuda", 0)  # --gpus-per-task=1
    assert startup.choose_device(Place(local_rank=3), gpus=8) == torch.device("cuda", 3)
    with pytest.raises(UserError, match="Local rank 3 has no GPU"):
        startup.choose_device(Place(local_rank=3), gpus=2)


def test_two_ranks_on_one_gpu_are_refused():
    store = torch.distributed.HashStore()
    startup.claim(store, "a GPU-1")
    startup.claim(store, "a GPU-2")
    with pytest.raises(UserError, match="Two ranks are on one GPU"):
        startup.claim(store, "a GPU-1")


@pytest.mark.parametrize(
    ("flags", "old_gpu", "connections"),
    [
        ("--tensor-model-parallel-size 2 --cuda-graphs off", True, "1"),
        ("--context-parallel-size 2 --cuda-graphs off", True, "1"),
        ("--tensor-model-parallel-size 2", True, None),
        ("--tensor-model-parallel-size 2 --cuda-graphs off", False, None),
        ("--tensor-model-parallel-size 2 --zero-stage 3", True, "32"),
        ("--num-experts 4 --expert-model-parallel-size 2", True, "32"),
        ("--tensor-model-parallel-size 2 --cuda-graphs off --optimizer-cpu-offload", True, "32"),
        ("--tensor-model-parallel-size 2 --cpu-offloading-num-layers 1", True, "32"),
        ("", True, None),
    ],
)
def test_cuda_variables_follow_the_layout(flags, old_gpu, connections):
    config, env = parse([*TINY, *flags.split()], 4), {}
    startup.prepare_cuda(config, env, old_gpu)
    assert env.get("CUDA_DEVICE_MAX_CONNECTIONS") == connections
    assert env["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1" and "NCCL_ALGO" not in env
    assert not any("warning" in line for line in startup.cuda_notices(config, env, old_gpu))


def test_the_users_variables_stay_and_a_conflict_is_pointed_out():
    config = parse([*TINY, "--tensor-model-parallel-size", "2", "--deterministic-mode", "--cuda-graphs", "off"], 2)
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "8", "NCCL_LAUNCH_ORDER_IMPLICIT": "0"}
    startup.prepare_cuda(config, env, True)
    assert (env["CUDA_DEVICE_MAX_CONNECTIONS"], env["NCCL_LAUNCH_ORDER_IMPLICIT"]) == ("8", "0")
    assert (env["NCCL_ALGO"], env["CUBLAS_WORKSPACE_CONFIG"]) == ("Ring", ":4096:8")
    assert "warning: CUDA_DEVICE_MAX_CONNECTIONS=8" in startup.cuda_notices(config, env, True)[1]


@pytest.mark.parametrize("old_gpu", [True, False])
def test_one_connection_is_pointed_out_to_expert_parallelism_on_any_gpu(old_gpu):
    config = parse([*TINY, "--num-experts", "4", "--expert-model-parallel-size", "2"], 2)
    startup.prepare_cuda(config, env := {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, old_gpu)
    assert "set it to 32" in startup.cuda_notices(config, env, old_gpu)[-1]


def listening_addresses():
    """Those of this process's own TCP sockets, as /proc writes them."""
    own = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/self/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def addresses_of_a_job(port):
    torch.distributed.destroy_process_group()
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.update(MASTER_ADDR=socket.gethostname(), MASTER_PORT=str(port))
    with opened(parse([*TINY, "--tensor-model-parallel-size", "2"], 2), locate()):
        return listening_addresses(), os.environ["NCCL_SOCKET_IFNAME"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_job_on_one_machine_listens_on_loopback_only():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for addresses, interface in run_ranks(2, addresses_of_a_job, port):
        assert set(addresses) == {"0100007F"} and interface == "lo"


@pytest.mark.parametrize(("graphs", "mixing"), [("auto", "1"), ("off", "0")])
def test_graphs_override_the_variable_that_would_hang_them(graphs, mixing):
    config = parse([*TINY, "--attention-dropout", "0", "--cuda-graphs", graphs], 2)
    startup.prepare_cuda(config, env := {"NCCL_GRAPH_MIXING_SUPPORT": "0"}, True)
    assert env["NCCL_GRAPH_MIXING_SUPPORT"] == mixing
    assert ("NCCL_GRAPH_MIXING_SUPPORT=1" in startup.cuda_notices(config, env, True)[0]) == (graphs == "auto")
    with pytest.raises(UserError, match="before you call init_process_group") if graphs == "auto" else nullcontext():
        startup.require_graph_mixing(config, {"NCCL_GRAPH_MIXING_SUPPORT": "0"})


@pytest.mark.parametrize(
    ("hosts", "version", "refused"),
    [("aabb", (2, 28, 9), 4), ("ababa", (2, 29, 2), 5), ("aabb", (2, 29, 3), 0), ("aaaa", (2, 28, 9), 0)],
)
def test_an_nccl_that_hangs_between_arm_nodes_is_refused_on_every_rank(hosts, version, refused):
    store, ranks = torch.distributed.HashStore(), len(hosts)
    with ThreadPoolExecutor(ranks) as threads:
        calls = [
            threads.submit(startup.require_nccl_for_arm, store, Place(rank, ranks), host, version)
            for rank, host in enumerate(hosts)
        ]
    errors = [str(call.exception()) for call in calls if call.exception()]
    assert len(errors) == refused and all("Install NCCL 2.29.3 or later" in error for error in errors)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="another MASTER_PORT"):
        startup.open_store(Place(world_size=2, port=taken.getsockname()[1]), 5)


def test_a_tensor_parallel_group_across_nodes_is_pointed_out():
    layout = Layout.of(parse([*TINY, "--tensor-model-parallel-size", "2"], 4), 4)
    assert spread_warning(layout, ["a", "a", "b", "b"]) == []
    assert "ranks 2-3 spans 2 nodes (a, b)" in spread_warning(layout, ["a", "a", "a", "b"])[0]
