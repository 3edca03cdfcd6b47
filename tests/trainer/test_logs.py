import io
import json
import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from megatron.config import parse
from megatron.config.run import LoggingConfig
from megatron.planner.gpus import peak_tflops
from megatron.reporting.logline import LogLine, evaluation_lines
from megatron.reporting.records import Evaluation, Step
from megatron.spec.model import flops_per_token
from megatron.trainer.main import main
from tests.trainer.jobs import TINY, flags, rows

STEP = Step(
    iteration=1,
    loss=4.0,
    grad_norm=1.23456,
    lr=3e-4,
    consumed_samples=8,
    step_time_s=0.1,
    tokens_per_s=640,
    exposed_comm_s=0.01,
    slices=2,
    paired=False,
    params_held=1,
    global_batch_size=8,
    loss_scale=1.0,
    skipped=False,
    tflops_per_device=30,
    mfu=0.4,
    data_wait_s=0,
    peak_memory_bytes=0,
    slowest_rank=0,
    slowest_compute_s=0.09,
)
OVERFLOW = replace(STEP, skipped=True, grad_norm=math.inf)


def test_the_line_is_megatrons():
    step = replace(STEP, extra={"load_balancing_loss": 1.0, "z_loss": 2.0}, num_zeros=5.0, params_norm=7.0)
    line, ours = LogLine(LoggingConfig(log_throughput=True), 100).add(step)
    assert re.fullmatch(r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\]", line[:29])
    assert line[29:] == (
        " iteration        1/     100 | consumed samples:            8 | elapsed time per iteration (ms): 100.0 |"
        " throughput per GPU (TFLOP/s/GPU): 30.0 | learning rate: 3.000000E-04 | global batch size:     8 |"
        " lm loss: 4.000000E+00 | load_balancing_loss: 1.000000E+00 | z_loss: 2.000000E+00 | loss scale: 1.0 |"
        " grad norm: 1.235 | num zeros: 5.0 | params norm: 7.000 | number of skipped iterations:   0 |"
        " number of nan iterations:   0 |"
    )
    assert ours == "   tokens per second: 640 | MFU: 40.0% | exposed communication (ms): 10.0 (10.0%) | slices: 2 |"


def logged(interval, steps):
    log = LogLine(LoggingConfig(log_interval=interval), 100)
    return [line for index, step in enumerate(steps, 1) for line in log.add(replace(step, iteration=index))]


def losses(lines):
    return [float(found[1]) if (found := re.search(r"lm loss: (\S+)", line)) else None for line in lines]


def test_means_follow_megatrons_clearing():
    steps = [replace(STEP, loss=loss) for loss in (1, 3, 5, 7)]
    assert losses(logged(1, steps)) == [1, 2, 5, 7]
    assert losses(logged(2, steps)) == [1, 2, 6]


def test_skipped_iterations_are_left_out():
    lines = logged(1, [OVERFLOW, STEP, OVERFLOW])
    assert losses(lines) == [None, 4, 0]
    assert ["grad norm" in line for line in lines] == [False, True, False]


def test_the_evaluation_line():
    dashes, line, _ = evaluation_lines(Evaluation(10, 80, "valid", "", False, 25.0))
    assert line == " validation loss at iteration 10 | lm loss value: 2.500000E+01 | lm loss PPL: 4.851652E+08 | "
    assert set(dashes) == {"-"}


def test_flops_equal_the_published_closed_forms():
    config = parse(TINY).replace(num_layers=96, hidden_size=12288, seq_length=2048, padded_vocab_size=51200)
    layers, h, s, vocabulary = 96, 12288, 2048, 51200
    full = 72 * layers * h * h * (1 + s / (6 * h) + vocabulary / (12 * h * layers))
    assert flops_per_token(config.model, config.moe, causal=False) == pytest.approx(full)
    assert flops_per_token(config.model, config.moe, causal=True) == pytest.approx(full - 6 * layers * h * s)
    mixtral = config.replace(num_layers=32, hidden_size=4096, num_attention_heads=32, ffn_hidden_size=14336)
    mixtral = mixtral.replace(swiglu=True, group_query_attention=True, num_query_groups=8, num_experts=8)
    mixtral = mixtral.replace(padded_vocab_size=32000, seq_length=0)
    # 12.9 billion active parameters, less the embedding, which multiplies nothing.
    assert flops_per_token(mixtral.model, mixtral.moe, causal=False) / 6 == pytest.approx(12.88e9 - 32000 * 4096, 1e-3)
    assert (peak_tflops("NVIDIA H100 80GB HBM3"), peak_tflops("NVIDIA H100 PCIe"), peak_tflops("?")) == (989, 756, None)


def test_a_terminal_gets_a_progress_bar_with_the_time_left(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    main(TINY)
    assert re.search(r"[1-6]/6 \[\d\d:\d\d<\d\d:\d\d.*loss ", sys.stderr.getvalue())


def test_tensorboards_reader_sees_one_run_across_a_restart(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    more = "--exit-interval 4 --eval-iters 1 --log-timers-to-tensorboard --log-validation-ppl-to-tensorboard"
    for _ in range(2):
        main(flags(tmp_path, "--tensorboard-dir", tmp_path / "board", "--peak-tflops", 1, *more.split()))
    events = reader.EventAccumulator(str(tmp_path / "board")).Reload()

    def points(name):
        return {event.step: event.value for event in events.Scalars(name)}

    names = {"lm loss": "loss", "learning-rate": "lr", "grad-norm": "grad_norm", "batch-size": "global_batch_size"}
    for name, key in names.items():
        assert points(name) == pytest.approx({row["iteration"]: row[key] for row in rows(tmp_path)})
        assert points(f"{name} vs samples") == pytest.approx(
            {row["consumed_samples"]: row[key] for row in rows(tmp_path)}
        )
    assert list(points("iteration-time")) == list(points("mfu")) == [1, 2, 3, 4, 5, 6]
    (valid,) = rows(tmp_path, "valid_loss")
    assert points("lm loss validation") == pytest.approx({6: valid["valid_loss"]})
    assert points("lm loss validation ppl") == pytest.approx({6: math.exp(valid["valid_loss"])})


@pytest.mark.slow
def test_an_offline_wandb_run_holds_the_values_under_one_id(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    argv = flags(tmp_path, "--wandb-project", "tests", "--wandb-exp-name", "tiny", "--exit-interval", 4)
    for _ in range(2):
        subprocess.run([sys.executable, "-m", "megatron", *argv], check=True, timeout=300)

    files = sorted((tmp_path / "save" / "wandb").glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    history = [Record.FromString(data).history for file in files for data in wandb_records(file.read_bytes())]
    points = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.item} for each in history]
    assert {point["_step"]: point["lm loss"] for point in points if point} == {
        row["iteration"]: row["loss"] for row in rows(tmp_path)
    }


def wandb_records(log):
    """LevelDB's log format: blocks of 32 KiB, and fragments with a 7-byte header, as has the file."""
    at, record = 7, b""
    while at + 7 <= len(log):
        if (room := -at % 32768) < 7:
            at += room
        length, kind = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        record += log[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield record
            record = b""
