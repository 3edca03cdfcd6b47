"""Full-size jobs as graphs cost the host few launches, and the allocator what the plan says."""

import os
import subprocess
import sys

import pytest

from benchmarks import launches


@pytest.mark.parametrize("job", launches.JOBS)
def test_graphs_save_nine_launches_in_ten_and_keep_to_the_plan(job):
    environment = os.environ | {"SIMGPU": "shapes", "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, launches.__file__, "--jobs", job]
    printed = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=900
    ).stdout
    rows = [line.strip("| ").split("|") for line in printed.splitlines()[-2:]]
    assert [row[1].strip() for row in rows] == ["eager", "graphs"]
    eager, graphs = (dict(zip(launches.HEADER[2:], (float(x.replace(",", "")) for x in row[2:]))) for row in rows)
    assert graphs["launches"] <= eager["launches"] / 10
    assert graphs["peak GiB"] <= 1.1 * eager["peak GiB"]
    for row in (eager, graphs):
        assert row["peak GiB"] == pytest.approx(row["plan"], rel=0.05)
