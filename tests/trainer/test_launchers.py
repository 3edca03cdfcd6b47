"""Each launcher starts a real job, and all give the same losses."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.trainer.jobs import TINY, TP2, curve, flags, free_port, job, rows, wait_until

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "examples" / "slurm_requeue.sbatch"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
LONG = [*TP2, "--global-batch-size", "2", "--train-iters", "150", "--save-interval", "10"]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with job(folder, 2, *LONG) as ranks:
        ranks.succeed(600)
    return curve(folder)


def program(name, *folders):
    path = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    return path or pytest.skip(f"{name} is not installed")


def run(command, timeout=600):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_mpirun(tmp_path, unbroken):
    mpirun = [program("mpirun"), "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 2]
    port = ["-x", f"MASTER_PORT={free_port()}"]
    run([*mpirun, *port, sys.executable, "pretrain_gpt.py", *flags(tmp_path, *LONG, "--exit-interval", 4)])
    assert curve(tmp_path) == {iteration: unbroken[iteration] for iteration in range(1, 5)}


@pytest.mark.slow
def test_deepspeed(tmp_path, unbroken, monkeypatch):
    """The launcher may live in the peers' environment. It passes --local_rank to whatever it starts."""
    launcher = program("deepspeed", Path(sys.executable).parent, ROOT / ".venv-peers" / "bin")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    (tmp_path / "train").write_text(f'#!/bin/sh\nexec "{sys.executable}" pretrain_gpt.py "$@"\n')
    (tmp_path / "train").chmod(0o755)
    options = ["--num_accelerators", 2, "--master_addr", "127.0.0.1", "--master_port", free_port(), "--no_python"]
    run([launcher, *options, tmp_path / "train", *flags(tmp_path, *LONG, "--exit-interval", 4)])
    assert curve(tmp_path) == {iteration: unbroken[iteration] for iteration in range(1, 5)}


def children(pid):
    return [int(each) for each in subprocess.check_output(["pgrep", "-P", str(pid)]).split()]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_torchrun_restarts_from_the_last_checkpoint(tmp_path, unbroken, number):
    argv = flags(tmp_path, *LONG, "--distributed-timeout-minutes", 0.3)
    command = [*TORCHRUN, "--nproc-per-node", "2", "--max-restarts", "1", "-m", "megatron", *argv]
    with open(tmp_path / "log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as agent:
        try:
            wait_until(lambda: len(rows(tmp_path)) > 15 or agent.poll() is not None, 600)
            os.kill(children(agent.pid)[-1], number)
            status = agent.wait(600)
        finally:
            agent.terminate()
    output = (tmp_path / "log").read_text()
    assert status == 0 and "resumed from" in output, output
    assert output.count("stopped responding") == 1, output
    assert curve(tmp_path) == unbroken


SUBMIT = """
set -e
folder=$1; shift
job=$(sbatch --parsable --ntasks-per-node 1 --gpus-per-node 1 --cpus-per-task 1 --output "$folder/log" "$@")
until [ -s "$folder/metrics.jsonl" ] || [ -z "$(squeue --noheader)" ]; do sleep 0.2; done
scancel --batch --signal USR1 "$job"
while [ -n "$(squeue --noheader)" ]; do sleep 1; done
scontrol show job "$job"
"""


@pytest.mark.slow
def test_slurm_signals_the_script_which_saves_requeues_and_finishes(tmp_path, unbroken, monkeypatch):
    for name in ("slurmctld", "slurmd", "munged", "ip"):
        program(name)
    if os.geteuid() != 0:
        pytest.skip("a private cluster needs root")
    monkeypatch.setenv("PYTHON", sys.executable)
    submission = [SCRIPT, tmp_path / "save", *TINY, *LONG, "--metrics-file", tmp_path / "metrics.jsonl"]
    with tempfile.TemporaryDirectory() as cluster:  # a short path, for the sockets in it
        inside = ["bash", "-c", SUBMIT, "submit", tmp_path, *submission]
        record = run(["bash", Path(__file__).with_name("slurm_cluster.sh"), cluster, *inside], 900)
    log = (tmp_path / "log").read_text()
    assert "JobState=COMPLETED" in record and "Restarts=1" in record and "NodeList=n[1-2]" in record, record + log
    assert "a rank got the exit signal" in log and "resumed from" in log
    assert curve(tmp_path) == unbroken and len(rows(tmp_path)) == len(unbroken)


@pytest.mark.parametrize(
    ("variable", "words"),
    [("CONTAINER_IMAGE", ["--container-image=my image"]), ("APPTAINER_IMAGE", ["apptainer", "exec", "my image"])],
)
def test_the_script_puts_the_job_in_a_container(tmp_path, monkeypatch, variable, words):
    """srun is a stand-in that prints its arguments, and fails: the script must pass that on, and not requeue."""
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\nexit 3\n')
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "unfinished").touch()
    env = os.environ | {variable: "my image", "PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_END_TIME": "1"}
    done = subprocess.run(["bash", SCRIPT, tmp_path, "--split", "9, 1"], env=env, capture_output=True, text=True)
    arguments = done.stdout.splitlines()
    assert done.returncode == 3 and set(words) <= set(arguments[: arguments.index("megatron")])
    assert arguments[-2:] == ["--split", "9, 1"]
