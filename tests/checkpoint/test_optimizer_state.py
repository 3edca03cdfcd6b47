"""A checkpoint depends neither on where the optimizer's state lies nor on the type of its moments."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.checkpoint.runs import GPT, assert_same, curve, keeping, rows, tensors, train

JOB = f"{GPT} --num-layers 1 --micro-batch-size 2 --global-batch-size 2"
OFFLOAD = "--optimizer-cpu-offload --async-save --log-params-norm"
NARROW = "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"


@pytest.mark.parametrize("flags", ["--bf16", NARROW])
def test_a_run_may_take_up_the_offload_and_drop_it(tmp_path, flags):
    train(JOB, flags, *keeping(tmp_path / "unbroken", 4))
    for stop, offload in ((1, ""), (2, OFFLOAD), (4, "")):
        train(JOB, flags, offload, *keeping(tmp_path / "run", 1), "--exit-interval", stop)
    assert curve(tmp_path / "run") == curve(tmp_path / "unbroken")
    assert_same(tensors(tmp_path / "run"), tensors(tmp_path / "unbroken"))


def test_a_restart_that_adds_the_offload_goes_on_with_its_run(tmp_path):
    train(JOB, *keeping(tmp_path / "base"), "--exit-interval 1")
    start = JOB, *keeping(tmp_path / "run", 1), "--load", tmp_path / "base", "--finetune"
    train(*start, "--exit-interval 2")
    train(*start, OFFLOAD, "--optimizer-offload-fraction 0.5 --no-pin-cpu-params")
    assert [point[0] for point in curve(tmp_path / "run")] == [1, 2, 3, 4]


@pytest.mark.parametrize(("first", "then"), [(NARROW, ""), ("", NARROW)])
def test_moments_load_in_the_other_type(tmp_path, first, then):
    train(JOB, *keeping(tmp_path / "wide", 4))
    train(JOB, first, *keeping(tmp_path / "run"), "--exit-interval 2")
    train(JOB, then, *keeping(tmp_path / "run"))
    found, expected = tensors(tmp_path / "run"), tensors(tmp_path / "wide")
    for key in (key for key in expected if key[0] != "weight" and key[1] == "embedding.weight"):
        assert found[key].dtype == (torch.bfloat16 if then else torch.float32)
        assert (found[key] - expected[key]).norm() < 0.02 * expected[key].norm()


@pytest.mark.parametrize("version", [1, 3])
def test_each_format_resumes_with_offloaded_16_bit_moments(tmp_path, version):
    run = shutil.copytree(Path(__file__).with_name(f"format_{version}"), tmp_path / "run")
    record = json.loads((run / "expected.json").read_text())
    train(record["flags"], NARROW, "--optimizer-cpu-offload --load", run, "--metrics-file", tmp_path / "metrics")
    assert [row["loss"] for row in rows(tmp_path / "metrics")] == pytest.approx(record["losses_after"], abs=1e-3)


def test_a_run_may_take_up_remainders_and_drop_them(tmp_path):
    split = "--use-precision-aware-optimizer --log-params-norm"
    train(JOB, "--bf16", split, *keeping(tmp_path / "unbroken", 4))
    for stop, flags in ((1, split), (2, f"{split} --async-save"), (3, ""), (4, split)):
        train(JOB, "--bf16", flags, *keeping(tmp_path / "run", 1), "--exit-interval", stop)
    assert curve(tmp_path / "run") == curve(tmp_path / "unbroken")
    assert_same(tensors(tmp_path / "run"), tensors(tmp_path / "unbroken"))
    assert {values.dtype for values in tensors(tmp_path / "run").values()} == {torch.float32}
