import json

import pytest
import torch

from domino.link import Link
from domino.trace import Span, Trace
from megatron.errors import UserError
from megatron.tools.plot_run import Losses, main, read

ROWS = [
    {"iteration": 1, "loss": 5.0},
    {"iteration": 2, "loss": 9.0},
    {"iteration": 2, "loss": 4.0},  # again, after a resume
    {"iteration": 2, "valid_loss": 4.5},
    {"iteration": 2, "test_loss": 4.6},
]
METRICS = "".join(json.dumps(row) + "\n" for row in ROWS)


def trace_text():
    trace = Trace(Link(), torch.device("cpu"))
    trace.spans = [Span("step", "iteration 1", None, 0, 9), Span("forward", "forward", 0, 0, 9)]
    trace.spans += [Span("step", "iteration 2", None, 10, 14), Span("forward", "forward", 0, 10, 13)]
    trace.spans += [Span("waiting", "wait", 0, 13, 14), Span("in flight", "all_reduce on tp", 0, 12, 14)]
    return json.dumps(trace.chrome())


def saved(folder, text, name="run.jsonl", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize(
    "text", [METRICS, "\ufeff" + METRICS.replace("\n", "\r\n\r\n"), METRICS + '{"iteration": 3, "lo']
)
def test_losses_as_saved_and_while_being_written(tmp_path, text):
    assert read(saved(tmp_path, text)) == Losses({1: 5.0, 2: 4.0}, {2: 4.5})


def test_a_timeline_is_the_last_step(tmp_path):
    timeline = read(saved(tmp_path, trace_text()))
    assert (timeline.length, timeline.waiting) == (4000, 1000)
    assert timeline.lanes == {
        "slice 0 computes": {"forward": [(0, 3000)], "waiting": [(3000, 1000)]},
        "slice 0 sends": {"in flight": [(2000, 2000)]},
    }


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("", "utf-8", "has no losses"),
        (METRICS + "iteration 3 | lm loss: 4\n", "utf-8", "line 6: not a row"),
        ("[1]\n", "utf-8", "line 1: not a row"),
        (METRICS, "utf-16", "not UTF-8"),
        ('{"traceEvents": [', "utf-8", "not a whole trace"),
        ('{"traceEvents": []}', "utf-8", "not a whole trace"),
    ],
)
def test_bad_files(tmp_path, text, encoding, message):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path, text, encoding=encoding))


def test_one_image_holds_both_kinds_and_labels_stay_text(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    files = [str(saved(tmp_path, METRICS)), str(saved(tmp_path, trace_text(), "trace.json"))]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        main([*files, "--labels", "_$\\bad{$", "split", "--output", str(tmp_path / "out.svg")])
    drawn = (tmp_path / "out.svg").read_text()
    for text in ("_$\\bad{$, validation", "split: 4,000 ms a step, 25% of it waiting", "slice 0 sends"):
        assert f">{text}<" in drawn


def test_bad_flags(tmp_path):
    path = str(saved(tmp_path, METRICS))
    with pytest.raises(UserError, match="cannot read"):
        main([str(tmp_path / "absent")])
    with pytest.raises(UserError, match="2 for 1 files"):
        main([path, "--labels", "a", "b"])
    with pytest.raises(UserError, match="does not name an image"):
        main([path, "--output", path])
    assert read(tmp_path / "run.jsonl").train
