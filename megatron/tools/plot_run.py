"""Plots runs: loss curves from --metrics-file, and timelines of slices from --overlap-trace.

Give any number of either kind. Metrics files share one panel; each trace gets its own, in the order given and on
one time axis, so an unsplit run above a split one shows what the split hides.

    python tools/plot_run.py runs/a.jsonl runs/b.jsonl --output loss.png
    python tools/plot_run.py unsplit.json split.json --output timeline.png
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.errors import UserError, explaining

COLOURS = {
    "forward": "#4c78a8",
    "backward": "#1f3f66",
    "other": "#b8b8b8",
    "in flight": "#f2b84b",
    "waiting": "#d62728",
}


@dataclass(frozen=True)
class Losses:
    """Each is a loss by iteration."""

    train: dict[int, float]
    valid: dict[int, float]


@dataclass(frozen=True)
class Timeline:
    """One step: for each lane and kind of span, the (start, length) pairs in milliseconds."""

    lanes: dict[str, dict[str, list[tuple[float, float]]]]
    length: float
    waiting: float


def read(path: Path) -> Losses | Timeline:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; give the file as the trainer wrote it.") from None
    if '"traceEvents"' not in text:
        return read_losses(path, text)
    try:
        return read_timeline(json.loads(text)["traceEvents"])
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{path} is not a whole trace from --overlap-trace; record it again.") from None


def read_losses(path: Path, text: str) -> Losses:
    """A resumed run repeats the iterations since its checkpoint, and its later rows win."""
    losses, lines = Losses({}, {}), text.split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            iteration = int(row["iteration"])
            for key, curve in (("loss", losses.train), ("valid_loss", losses.valid)):
                if row.get(key) is not None:
                    curve[iteration] = float(row[key])
        except (ValueError, KeyError, TypeError, OverflowError):
            if number == len(lines) and losses.train:  # no newline yet: a run is still writing it
                break
            raise UserError(f"{path}, line {number}: not a row of --metrics-file, with an iteration.") from None
    if not losses.train and not losses.valid:
        raise UserError(f"{path} has no losses; give a file from --metrics-file or --overlap-trace.")
    return losses


def read_timeline(events: list[dict]) -> Timeline:
    """The trace's last step, which is the one furthest from the warm-up."""
    step = [event for event in events if event.get("cat") == "step"][-1]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    lanes: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for event in sorted(events, key=lambda event: event.get("tid", 0)):
        if event.get("cat") in COLOURS and event["ts"] >= step["ts"]:
            span = (event["ts"] - step["ts"]) / 1000, event["dur"] / 1000
            lanes.setdefault(names[event["tid"]], {}).setdefault(event["cat"], []).append(span)
    waiting = sum(length for lane in lanes.values() for _, length in lane.get("waiting", ()))
    return Timeline(lanes, step["dur"] / 1000, waiting)


def draw_losses(axes: Any, runs: list[tuple[str, Losses]]) -> None:
    for number, (label, losses) in enumerate(runs):
        for curve, style, suffix in ((losses.train, "-", ""), (losses.valid, "o--", ", validation")):
            if curve:
                axes.plot(*zip(*sorted(curve.items())), style, color=f"C{number}", markersize=4, label=label + suffix)
    axes.set(xlabel="iteration", ylabel="loss")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(axes.lines, [line.get_label() for line in axes.lines], frameon=False)


def draw_timeline(axes: Any, label: str, timeline: Timeline, longest: float) -> None:
    for row, lane in enumerate(timeline.lanes.values()):
        for kind, spans in lane.items():
            axes.broken_barh(spans, (row - 0.4, 0.8), color=COLOURS[kind], linewidth=0, label=kind)
    axes.set_yticks(range(len(timeline.lanes)), list(timeline.lanes))
    axes.tick_params(left=False)
    axes.set(xlim=(0, longest), ylim=(len(timeline.lanes) - 0.5, -0.5))
    axes.spines["left"].set_visible(False)
    share = timeline.waiting / timeline.length
    axes.set_title(f"{label}: {timeline.length:,.0f} ms a step, {share:.0%} of it waiting", loc="left", fontsize=11)


def plot(runs: list[tuple[str, Losses | Timeline]], output: Path) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
    except ImportError:
        raise UserError('plots need matplotlib: run `pip install ".[plot]"` in the checkout.') from None

    curves = [(label, run) for label, run in runs if isinstance(run, Losses)]
    timelines = [(label, run) for label, run in runs if isinstance(run, Timeline)]
    heights = ([4.0] if curves else []) + [0.7 + 0.28 * len(timeline.lanes) for _, timeline in timelines]
    # A file's name is shown as it is, even with dollar signs in it.
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(11, sum(heights) + 0.6), layout="constrained")
        panels = list(figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0])
        if curves:
            draw_losses(panels.pop(0), curves)
        for axes, (label, timeline) in zip(panels, timelines):
            draw_timeline(axes, label, timeline, max(other.length for _, other in timelines))
        if timelines:
            panels[-1].set_xlabel("milliseconds")
            keys = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
            figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        if output.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise UserError(f"--output {output} does not name an image; end it in .png, .svg or .pdf.")
        with explaining(f"cannot write --output {output}"):
            figure.savefig(output, dpi=140)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="Metrics files and traces.")
    parser.add_argument("--output", "-o", type=Path, default=Path("run.png"), help="The image. Default: run.png.")
    parser.add_argument("--labels", nargs="+", metavar="TEXT", help="One for each file. Default: the files' names.")
    args = parser.parse_args(argv)
    labels = args.labels or [str(path) for path in args.files]
    if len(labels) != len(args.files):
        raise UserError(f"--labels has {len(labels)} for {len(args.files)} files; give one for each.")
    plot([(label, read(path)) for label, path in zip(labels, args.files)], args.output)
    print(args.output)
