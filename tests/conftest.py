"""Fixtures that every test can use."""

import gc
import os
from pathlib import Path

import pytest

from tests.ranks import preload_what_is_used, skip_disk_waits

# Set before torch is imported. The tests' models are tiny, and a second thread only competes with other ranks.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The suite runs on CPUs on every machine, and Triton's kernels in its interpreter. benchmarks/gpu.py tests a GPU.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
# A gloo socket thread that wakes and pre-empts the holder of its lock spins for a whole time slice. With more ranks
# than cores that doubles the tests' time. Under this policy, which children inherit, waking threads do not pre-empt.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
skip_disk_waits()
# Hypothesis parses the source for constants and keeps them here, where ranks in scratch folders find them too.
os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(Path(__file__).parents[1] / ".hypothesis"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million lasting objects. Looking for garbage among them takes 0.3 s each time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The monitor's tests wait for timeouts. At the start, the other worker's ranks can use the core meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_watch.py")


def pytest_collection_finish():
    preload_what_is_used()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """For `-n auto`. Some slow tests time a link or start a cluster, so those run one at a time."""
    return 2 if config.option.markexpr == "not slow" else 0


@pytest.fixture(scope="session")
def reference() -> Path:
    """The read-only folder of files that real Megatron made: data/, models/ and launch-flags/."""
    folder = os.environ.get("MEGATRON_REFERENCE_DIR")
    if not folder:
        pytest.skip("MEGATRON_REFERENCE_DIR is unset: it names the folder of real Megatron's reference files")
    if not Path(folder).is_dir():
        pytest.fail(f"MEGATRON_REFERENCE_DIR is {folder}, which is not a folder", pytrace=False)
    return Path(folder).resolve()
