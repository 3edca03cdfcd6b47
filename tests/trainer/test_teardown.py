"""How a job's ranks and groups end."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from domino import private
from megatron.engine.step import Engine
from megatron.errors import UserError
from megatron.launch.launcher import find_launcher
from megatron.launch.place import Place
from megatron.parallel.mesh import Mesh
from megatron.trainer.main import main
from megatron.watch import monitor
from tests.ranks import run_ranks
from tests.trainer.jobs import TINY, TP2, flags, job, rows, wait_until


def ending(fails, world):
    """The calls that end a job's groups. NCCL is a stand-in from the first step on."""
    calls, abort, step = [], private.abort_process_group, Engine.step

    def first_step(engine, *args):
        patch.setattr(dist, "get_backend", lambda group=None: "nccl")
        if fails:
            raise UserError("on all ranks")
        return step(engine, *args)

    def aborting(group=None):
        calls.append(f"abort {group.group_desc if group else 'all'}")
        abort(group)

    def note(name):
        real = getattr(Mesh, name)
        patch.setattr(Mesh, name, lambda mesh: calls.append(name) or real(mesh))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "step", first_step)
        patch.setattr(private, "abort_process_group", aborting)
        note("close")
        note("release_graphs")
        try:
            main([*TINY, "--train-iters", "3", *(TP2 if world == 2 else [])])
        except UserError as error:
            assert str(error) == "on all ranks"
    return calls, dist.is_initialized()


def test_nccl_groups_are_aborted_after_a_failure_and_only_then():
    assert ending(True, 1) == (["release_graphs", "abort all"], False)
    assert ending(False, 1) == (["close", "release_graphs"], False)


@pytest.mark.slow
def test_a_callers_default_group_is_not_aborted():
    assert run_ranks(2, ending, True, 2) == [(["release_graphs", "abort tp"], True)] * 2


@pytest.mark.slow
def test_a_wrong_interface_names_gloos_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    with job(tmp_path, 2) as ranks:
        message = ranks.fail()
    assert "nosuch0" in message and "Set GLOO_SOCKET_IFNAME" in message and "Traceback" not in ranks.output


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


WATCH = """
import os, time
from megatron.launch.launcher import find_launcher
launcher = find_launcher(os.environ)
print(launcher.pid, launcher.alive, flush=True)
deadline = time.monotonic() + 60
while launcher.alive and time.monotonic() < deadline:
    time.sleep(0.01)
print(launcher.alive)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("between", [[], ["sh", "-c", '"$@"; true', "wrapper"]], ids=["direct", "through a script"])
def test_a_launchers_death_shows(between):
    launch = ["sh", "-c", 'TORCHELASTIC_RUN_ID=x "$@" & wait', "launcher", *between, sys.executable, "-c", WATCH]
    with subprocess.Popen(launch, stdout=subprocess.PIPE, text=True) as launcher:
        before = launcher.stdout.readline()
        launcher.kill()
        assert (before, launcher.stdout.read()) == (f"{launcher.pid} True\n", "False\n")


@pytest.mark.parametrize("signalled", [False, True])
def test_only_the_exit_signal_lets_a_rank_outlive_its_launcher(monkeypatch, signalled):
    monkeypatch.setattr(monitor, "LAUNCHER_POLL_S", 0.05)
    launcher, looks = SimpleNamespace(name="torchrun", alive=True), []
    previous = signal.signal(signal.SIGUSR2, lambda *_: None)
    watch = monitor.Monitor(Place(launcher=launcher), dist.HashStore(), 60, stack_signal=signal.SIGUSR1)
    watch.exit_signal, send, position, causes = signal.SIGUSR2, watch.line.send, watch._position, []
    watch.line.send = lambda **message: causes.append(message["cause"]) if "cause" in message else send(**message)
    watch._position = lambda: looks.append(1) or position()
    try:
        with watch:
            if signalled:
                signal.raise_signal(signal.SIGUSR2)
            launcher.alive = False
            looks.clear()
            wait_until(lambda: len(looks) > 5)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert len(causes) == (not signalled)


def test_a_job_started_by_hand_has_no_launcher_to_watch():
    assert find_launcher({"RANK": "0", "WORLD_SIZE": "2"}) is None


@pytest.mark.slow
def test_ranks_end_with_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", "-m", "megatron", *flags(tmp_path, "--train-iters", 10**6)]
    ranks = []
    with open(tmp_path / "log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as agent:
        try:
            wait_until(lambda: len(rows(tmp_path)) > 2 or agent.poll() is not None)
            ranks = [int(pid) for pid in subprocess.check_output(["pgrep", "-P", str(agent.pid)]).split()]
            agent.kill()
            wait_until(lambda: not any(map(running, ranks)), 30)
        finally:
            agent.terminate()
            for pid in filter(running, ranks):
                os.kill(pid, signal.SIGKILL)
    output = (tmp_path / "log").read_text()
    assert len(ranks) == 2 and output.count("error: ") == output.count("lost the launcher (torchrun)") == 1, output
