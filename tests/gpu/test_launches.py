"""Full-size jobs as graphs cost the host few launches, and the allocator what the plan says."""

import os
import subprocess
import sys

import pytest

from benchmarks import launches


def measured(job, flags=""):
    """Returns the job's figures by column, as it runs eagerly and as graphs."""
    environment = os.environ | {"SIMGPU": "shapes", "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, launches.__file__, "--jobs", job, *flags.split()]
    printed = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=900
    ).stdout
    rows = [line.strip("| ").split("|") for line in printed.splitlines()[-2:]]
    assert [row[1].strip() for row in rows] == ["eager", "graphs"]
    return [dict(zip(launches.HEADER[2:], (float(x.replace(",", "")) for x in row[2:]))) for row in rows]


@pytest.mark.parametrize("job", launches.JOBS)
def test_graphs_save_nine_launches_in_ten_and_keep_to_the_plan(job):
    eager, graphs = measured(job)
    assert graphs["launches"] <= eager["launches"] / 10
    assert graphs["peak GiB"] <= 1.1 * eager["peak GiB"]
    for row in (eager, graphs):
        assert row["peak GiB"] == pytest.approx(row["plan"], rel=0.05)


def test_whole_pairs_reuse_the_memory_of_a_rounds_sliced_ends():
    for row in measured("domino_gpt3_13b", "--num-layers 24 --global-batch-size 128 --pair-micro-batches on"):
        assert row["peak GiB"] == pytest.approx(row["plan"], rel=0.05)


def test_a_shallow_jobs_gathers_and_gradient_sums_reuse_the_memory_of_its_activations():
    _, graphs = measured("llama3_70b", "--num-layers 8 --pipeline-model-parallel-size 1")
    assert graphs["peak GiB"] == pytest.approx(graphs["plan"], rel=0.05)
