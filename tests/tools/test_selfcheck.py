import contextlib
import io
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from domino.attention.check import Check
from domino.group import Group
from megatron.errors import UserError
from megatron.optim.muon import Muon
from megatron.parallel.mesh import Mesh
from megatron.planner.cluster import read_cluster
from megatron.tools.selfcheck import Options, hardware, main, ranks, results
from megatron.tools.selfcheck.compare import FAMILIES, Case, errors, run_engine, run_oracle
from megatron.trainer.dry_run import dry_run
from tests.config.jobs import job
from tests.ranks import Ranks, run_ranks

SCRIPT = str(Path(__file__).parents[2] / "tools" / "selfcheck.py")


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as processes:
        yield processes


def check(argv, fault=contextlib.nullcontext):
    """The exit status and stdout on this rank."""
    with contextlib.redirect_stdout(io.StringIO()) as out, fault():
        try:
            main(argv)
        except SystemExit as stop:
            return stop.code, out.getvalue()
        except UserError as error:
            return str(error), out.getvalue()
    return 0, out.getvalue()


def test_a_sound_machine_passes_each_part(two):
    (status, text), other = two.run(check, ["--layouts", "zero 3"])
    assert (status, other) == (0, (0, ""))
    for line in ("ok    cpu, float32", "ok    math, float32, with dropout", "ok    ZeRO 3, fp64", "ok    ZeRO 3, fp32"):
        assert line in text
    for line in ("| seq x 2", "peak memory", "TFLOP/s", "ok    all-reduce, all ranks", "GB/s", "0 failed"):
        assert line in text


def corrupting_link():
    all_reduce = Group.all_reduce

    def corrupt(group, x):
        return all_reduce(group, x).then(lambda total: total.mul_(1.001) if dist.get_rank() == 1 else total)

    return mock.patch.object(Group, "all_reduce", corrupt)


def broken_kernel():
    check = Check("flash2, float32, causal", torch.nan if dist.get_rank() == 1 else 0.0, 1e-4)
    return mock.patch.object(results, "check_attention", lambda *_: [check])


def slow_rank():
    return mock.patch.object(hardware, "matmul_speed", lambda _: 1e12 if dist.get_rank() else 2e12)


def test_a_wrong_sum_on_one_rank_fails_all(two):
    (status, text), (other, _) = two.run(check, ["--checks", "layouts", "--layouts", "DP 2"], corrupting_link)
    assert (status, other) == (1, 1)
    assert "FAIL  DP 2, fp64" in text and "FAILED" in text


def idle_muon():
    return mock.patch.object(Muon, "_apply")


@pytest.mark.slow
def test_muon_passes_and_a_missing_update_would_not_even_in_bf16(two):
    status, text = two.run(check, ["--checks", "layouts", "--layouts", "Muon"])[0]
    assert status == 0 and text.count("ok  ") == 4
    assert min(two.run(in_half_precision, "bf16", "Muon", idle_muon)) > results.LIMITS["bf16"]


def test_a_kernel_that_gives_nan_on_one_rank_is_named(two):
    status, text = two.run(check, ["--checks", "attention"], broken_kernel)[0]
    assert status == 1
    assert "flash2, float32, causal is off by inf" in text and "wrong on rank 1\n" in text


def test_a_slow_rank_is_marked_and_is_no_failure(two):
    status, text = two.run(check, ["--checks", "hardware"], slow_rank)[0]
    assert status == 0
    assert [line.split("|")[1].strip() for line in text.splitlines() if "| SLOW" in line] == ["1"]


def test_a_rank_without_a_partner_holds_nobody_up():
    outcomes = run_ranks(3, check, ["--checks", "hardware"])
    assert [status for status, _ in outcomes] == [0, 0, 0]
    assert "ok    all-reduce, pair in a node" in outcomes[0][1]


def in_half_precision(precision, name, fault=contextlib.nullcontext):
    """The GPU's comparison, at its length and limit, in CPU arithmetic."""
    trial, device = results.named(2, name)[0], torch.device("cpu")
    case = results.case_of(trial, 2, precision, "seq", 128)
    with fault():
        return max(errors(run_engine(case, Mesh(case.config, device)), run_oracle(case)).values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "name", ["TP 2, experts", *(pytest.param(name, marks=pytest.mark.slow) for name in ("Muon", "groups", *FAMILIES))]
)
def test_rounding_alone_stays_well_inside_the_half_precision_limits(two, precision, name):
    worst = max(two.run(in_half_precision, precision, name))
    print(f"{precision}: {worst:.1e}")
    assert worst < results.LIMITS[precision] / 2


@pytest.mark.parametrize(("argv", "words"), [(["--ranks", "2"], "drop it"), (["--layouts", "TP 9"], "They are: DP 2")])
def test_bad_flags_stop_every_rank(two, argv, words):
    assert [words in status for status, _ in two.run(check, [*argv, "--checks", "layouts"])] == [True, True]


@pytest.mark.parametrize("world", [1, 2, 3, 4, 6, 8, 11, 16])
def test_every_layout_that_it_tries_is_one_that_the_trainer_takes(world):
    trials = list(results.trials(world))
    assert len({trial.name for trial in trials}) == len(trials)
    for trial in trials:
        assert results.case_of(trial, world, "bf16", "seq", 128).config.world_size == world


def test_it_sets_cudas_variables_as_training_with_graphs_does(monkeypatch):
    """With one connection, the experts would not use their side stream."""
    env = {}
    monkeypatch.setattr(ranks.startup, "start", lambda config, _: ranks.startup.prepare_cuda(config, env, True))
    ranks._join(Options(), None)
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in env and env["NCCL_GRAPH_MIXING_SUPPORT"] == "1"


def test_groups_go_from_pairs_to_all_ranks():
    assert hardware.partitions(["a"]) == {}
    assert hardware.partitions([*"aaaabbbb"]) == {
        "pair in a node": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "one rank of each node": [[0, 4], [1, 5], [2, 6], [3, 7]],
        "one node": [[0, 1, 2, 3], [4, 5, 6, 7]],
        "all ranks": [list(range(8))],
    }
    assert hardware.partitions([*"abc"]) == {"pair across nodes": [[0, 1]], "all ranks": [[0, 1, 2]]}


def test_ranks_that_share_a_gpu_are_hosts_of_their_own_to_nccl():
    envs = [{"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"} for _ in range(2)]
    assert [ranks.shared_backend(rank, env) for rank, env in enumerate(envs)] == ["nccl"] * 2
    assert envs[0]["NCCL_HOSTID"] != envs[1]["NCCL_HOSTID"]
    assert (envs[0]["NCCL_SOCKET_IFNAME"], envs[0]["NCCL_IB_DISABLE"]) == ("lo", "1")
    assert ranks.shared_backend(0, {"NCCL_MULTI_RANK_GPU_ENABLE": "0"}) == "gloo"


@pytest.mark.parametrize("name", results.FUSED)
def test_the_fused_kernels_models_are_ones_that_the_trainer_takes(name):
    assert Case(2, f"{results.MODEL} {results.FUSED[name]} --fp8-format hybrid", precision="--bf16").config.compute.bf16


@pytest.mark.parametrize(
    ("gpus", "argv", "started"),
    [(0, [], [(2, 2)]), (1, [], [(1, 1), (2, 1)]), (8, [], [(8, 8)]), (2, ["--ranks", "4"], [(4, 2)])],
)
def test_how_many_ranks_start_on_how_many_devices(monkeypatch, gpus, argv, started):
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(ranks, "start_ranks", lambda _, *sizes: calls.append(sizes) or True)
    main(argv)
    assert calls == started


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "4"]])
def test_the_whole_command(launcher):
    done = subprocess.run([sys.executable, *launcher, SCRIPT], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok    PP 2, interleaved, tied, fp64" in done.stdout


@pytest.mark.slow
def test_a_check_that_takes_too_long_ends_with_stacks():
    argv = [sys.executable, SCRIPT, "--checks", "layouts", "--distributed-timeout-minutes", "0.00001"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "Timeout" in done.stderr and "results.py" in done.stderr


@pytest.mark.slow
def test_the_cluster_file_holds_what_a_dry_run_needs(two, tmp_path, capsys):
    (status, text), _ = two.run(check, ["--checks", "fused", "--cluster-file", str(path := tmp_path / "cluster.json")])
    cluster = read_cluster(str(path))
    assert (status, cluster.on_gpu, cluster.gpus_per_node, cluster.inter_node_bandwidth) == (0, False, 2, None)
    assert f"Wrote {path}" in text
    dry_run(job(f"--dry-run --world-size 2 --tensor-model-parallel-size 2 --cluster-file {path}"))
    assert f"2 a node, {cluster.intra_node_bandwidth:g} GB/s in a node" in capsys.readouterr().out

    refusals = two.run(check, ["--checks", "fused", "--cluster-file", str(tmp_path)])
    assert all(status.startswith("Cannot write --cluster-file") for status, _ in refusals)
