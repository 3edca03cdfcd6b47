"""The benchmarks' logic, and (slow) each of them once at a toy size. No test judges a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import job, overlap, private_link, report
from benchmarks.contenders import read_contenders
from benchmarks.contest import waiting_shares
from benchmarks.peers import PEERS_PYTHON
from megatron.engine.trials import BASELINE, STANDSTILL
from megatron.errors import UserError
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
TOY = "--num-layers 2 --hidden-size 256 --seq-length 256 --rounds 1"
ALONE = "--tensor-model-parallel-size 1"
HALF_THE_POSITIONS = 256 * 256 // 2  # at TP 2 we cut the toy's table of learned positions, and the peers keep it whole


def test_contenders_are_timed_once_each_with_the_bound_first():
    words = ["batch", "batch:2@1.0", "seq:3@off", "none@off", "megatron@inf", "batch@1 --weight-split-count 2"]
    assert [each.name for each in read_contenders(words, ["1", ".5"])] == [
        *("bound", "batch@1", "batch@0.5", "seq:3@off", "megatron@inf", "batch --weight-split-count 2@1")
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--contenders bach", "not a contender"),
        ("--links fast", "not a link"),
        ("--links nan", "not a link"),
        ("--rounds 0", "1 or more"),
        ("--contenders batch --micro-batch-size 1", "use seq"),
        ("--contenders deepspeed --micro-batch-size 1", "2 or more"),
        ("--contenders dtensor --swiglu", "own model"),
        ("--contenders fsdp2", "data-parallel group"),
        ("--contenders dtensor@off", "cannot be turned off"),
        ("--mock-data --input-split-dim seq", "--input-split-dim, --mock-data would do nothing"),
        ("--hiden-size 8", "--hidden-size"),
    ],
)
def test_bad_flags_are_refused_before_any_rank_starts(monkeypatch, flags, message):
    monkeypatch.setattr(private_link, "launch", None)
    with pytest.raises(UserError, match=message):
        overlap.main(flags.split())


@pytest.mark.skipif(sys.platform != "linux", reason="network namespaces are Linux's")
def test_only_a_private_link_is_ever_limited(monkeypatch):
    monkeypatch.setattr(private_link, "subprocess", None)
    for outer in (None, os.readlink("/proc/self/ns/net")):
        if outer:
            monkeypatch.setenv(private_link.OUTER_NAMESPACE, outer)
        with pytest.raises(UserError, match="private link"):
            private_link.limit(100)


def test_the_report_gives_medians_of_each_rounds_ratios(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    contenders = read_contenders(["none", "batch", "megatron"], ["1"])
    seconds = [(1, 1.5, 1.25, 2.5), (2, 3, 2, 3), (10, 15, 20, 20)]
    results = {
        "job": "a job",
        "hardware": "a machine",
        "contenders": {each.name: {"label": each.label, "link": each.link, "peer": each.peer} for each in contenders},
        "rounds": [
            {"step_s": {each.name: s for each, s in zip(contenders, row)}, "reference_mbit": 800} for row in seconds
        ],
        "auto": {"1": "none@1"},
    }
    (tmp_path / "results.json").write_text(json.dumps(results))
    report.main([str(tmp_path / "results.json"), "--plot", str(tmp_path / "sweep.png")])
    printed = capsys.readouterr().out
    assert "80.0% (65.0% to 90.0%)" in printed
    assert "batch@1 is 1.50 (1.25 to 1.75) times as fast as megatron@1" in printed
    assert "auto chose none@1; the best fixed choice was batch@1. Its median is within" in printed
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert not report.unsplit_wins(results, "1")
    results["rounds"][1]["step_s"]["batch@1"] = 3.1  # now it loses two rounds of three
    assert report.unsplit_wins(results, "1")


def test_waits_are_told_apart_by_whether_all_ranks_share_them():
    def rank(*waits):
        return [("step", 0, 20), *(("waiting", *each) for each in waits)]

    assert waiting_shares([rank((1, 4), (4, 5), (10, 12)), rank((3, 6), (15, 16))]) == (2 / 20, 6 / 20)


def skips_with_communication_off(layouts):
    size = "--num-layers 2 --hidden-size 16 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8"
    skipped = []
    for layout in layouts:
        trials = job.build(job.configure(f"{size} --micro-batch-size 2 {layout}".split(), 2), torch.device("cpu"), 2)
        with trials.under(BASELINE):
            if trials.engine.step(trials.batches, 1, STANDSTILL).skipped:
                skipped.append(layout)
    return skipped


def test_the_bound_does_the_update_too():
    layouts = [f"--{axis}-parallel-size 2" for axis in ("tensor-model", "context", "pipeline-model")]
    layouts += [f"{layouts[0]} --sequence-parallel", "--zero-stage 3"]
    layouts += ["--expert-model-parallel-size 2 --num-experts 4 --disable-bias-linear"]
    assert run_ranks(2, skips_with_communication_off, layouts) == [[], []]


def run(script, flags):
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / script, *flags.split()], capture_output=True, text=True
    )
    if "a limited link needs" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    return done.stdout


def results_of(folder, flags):
    printed = run("overlap.py", f"{TOY} {flags} --json {folder}/results.json")
    return json.loads((folder / "results.json").read_text()), printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "collectives"),
    [
        ("", 2 * 4),
        ("--sequence-parallel", 2 * 10),
        (f"{ALONE} --context-parallel-size 2", 2 * 4),
        (f"{ALONE} --expert-model-parallel-size 2 --num-experts 4 --disable-bias-linear", 2 * 4),
    ],
)
def test_the_reference_link_replays_the_layers_collectives(tmp_path, flags, collectives):
    results, printed = results_of(tmp_path, f"{flags} --links 1 --contenders batch none+pairs --traces {tmp_path}")
    assert "In none+pairs@1 all ranks wait for" in printed
    assert results["reference"]["collectives"] == collectives
    (timings,) = results["rounds"]
    assert list(timings["step_s"]) == ["bound", "batch@1", "none+pairs@1"]
    assert "slice 1 sends" in (tmp_path / "batch@1.json").read_text()
    assert "paired forward, slice 0 sends" in (tmp_path / "none+pairs@1.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "copies"),
    [
        ("--contenders dtensor", HALF_THE_POSITIONS),
        (f"{ALONE} --zero-stage 3 --links 1 --contenders none fsdp2", 0),
        pytest.param(
            "--contenders megatron deepspeed deepspeed-intra",
            HALF_THE_POSITIONS,
            marks=pytest.mark.skipif(not PEERS_PYTHON.exists(), reason="run benchmarks/peers/install.sh first"),
        ),
    ],
)
def test_peers_hold_the_same_parameters_as_we_do(tmp_path, flags, copies):
    results, _ = results_of(tmp_path, flags)
    assert {peer["params_held"] for peer in results["peers"].values()} == {results["params_held"] + copies}


@pytest.mark.slow
def test_an_interleaved_pipeline_is_set_beside_its_theory(tmp_path):
    pipeline = "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2"
    _, printed = results_of(tmp_path, f"{ALONE} {pipeline} --num-layers 4 --micro-batch-size 1 --contenders none")
    assert "theory is 11.1%" in printed


@pytest.mark.slow
def test_host_cost_has_a_row_for_each_layer_and_split():
    assert len([line for line in run("host_cost.py", "--rounds 1").splitlines() if line.startswith("| Llama")]) == 5
