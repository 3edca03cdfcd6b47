"""benchmarks/gpu.py, as far as it goes without a GPU."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import gpu
from domino.link import Launch

SCRIPT = """
import sys, time
from benchmarks.gpu_parts import report
report(sys.argv[2], "a figure")
{"1b": lambda: 1 / 0, "8b": lambda: time.sleep(600)}.get(sys.argv[2], int)()
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "part.py").write_text(SCRIPT)
    monkeypatch.setattr(gpu, "__file__", str(tmp_path / "part.py"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


def test_a_part_that_crashes_hides_neither_its_own_rows_nor_the_others(script, capsys):
    with pytest.raises(SystemExit, match="1"):
        gpu.main(["--only", "1b", "fp8"])
    printed = capsys.readouterr().out
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines()[-3:]]
    assert cells == [["1b", "a figure", "", ""], ["1b", "exit status 1", "", "FAILED"], ["fp8", "a figure", "", ""]]
    assert "ZeroDivisionError" in printed


def test_a_part_that_the_clock_cuts_short_is_skipped_and_one_that_hangs_has_failed(script, monkeypatch):
    monkeypatch.setattr(gpu, "SHORTEST_S", 0.1)
    assert [row.verdict for row in gpu.run_part("8b", [], time.monotonic())] == ["skipped"]
    assert gpu.run_part("8b", [], time.monotonic() + 0.3, hung_s=60)[-1].verdict == "skipped"
    assert gpu.run_part("8b", [], time.monotonic() + 60, hung_s=0.3)[-1].verdict == "FAILED"


def test_a_killed_command_takes_its_parts_and_their_ranks_with_it():
    """They hold this test's pipe, which therefore ends only when they all have."""
    part = [*gpu.TETHERED, "sh", "-c", "sleep 60 & echo started; wait"]
    start = f"import subprocess as s; s.Popen({part}, stdin=s.PIPE, start_new_session=True).wait()"
    with subprocess.Popen([sys.executable, "-c", start], stdout=subprocess.PIPE) as command:
        assert command.stdout.readline() == b"started\n"
        command.kill()
        assert command.communicate(timeout=30)[0] == b""


def test_sets_and_parts_may_be_named_together():
    assert gpu.chosen(["8b", "selfcheck", "1b"]) == {"selfcheck": ["kernels", "layouts"], "goals": ["1b", "8b"]}
    assert sum(map(len, gpu.SETS.values())) == len(gpu.PARTS) and not gpu.SETS.keys() & gpu.PARTS.keys()


def test_the_emulated_link_takes_a_collectives_bytes_over_the_bus_bandwidth():
    wire = pytest.importorskip("benchmarks.gpu_parts.wire")
    launch = Launch(0, "all_reduce", "tp", tuple(range(8)), 360_000_000, 0, "", False)
    assert wire.nanoseconds(launch, 360) == 1_760_000
    assert wire.nanoseconds(launch._replace(kind="all_gather"), 360) == 885_000


@pytest.mark.slow
def test_the_whole_command_rehearses():
    done = subprocess.run([sys.executable, gpu.__file__], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| ok ") == 25 and "skipped" not in done.stdout
