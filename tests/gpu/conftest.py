"""These tests run only under scripts/test_gpu.sh."""

import os

import pytest

if "SIMGPU" not in os.environ:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def gpus():
    from tests.gpu.harness import Gpus

    with Gpus() as gpus:
        yield gpus
