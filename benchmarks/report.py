"""Prints the tables of a results file of benchmarks/overlap.py, finished or not, and plots a sweep of links.

python -m benchmarks.report results.json --plot sweep.png
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from domino.tuner import Quartiles, fastest, speed
from megatron.errors import run_command
from megatron.text import table

BASELINE = "bound"


def link_name(link: str) -> str:
    return {"off": "off", "inf": "no limit"}.get(link, f"{link} x reference")


def on_link(results: dict, link: str, peer: bool) -> list[str]:
    return [name for name, entry in results["contenders"].items() if (entry["link"], entry["peer"]) == (link, peer)]


def links(results: dict) -> list[str]:
    """The real links that were used, slowest first."""
    return sorted({entry["link"] for entry in results["contenders"].values()} - {"off"}, key=float)


def unsplit_wins(results: dict, link: str) -> bool:
    """Says whether splits ran on this link, and none of them beat the unsplit step of its own round, in the median."""
    steps, ours = [timings["step_s"] for timings in results["rounds"]], on_link(results, link, peer=False)
    unsplit = [name for name in ours if results["contenders"][name]["label"] == "none"]
    return 0 < len(unsplit) < len(ours) and fastest(steps, unsplit + ours) in unsplit


def summary(results: dict) -> str:
    steps = [timings["step_s"] for timings in results["rounds"]]
    lines = [results["job"], results["hardware"], f"Medians of {len(steps)} rounds, with quartiles."]
    if rates := [timings["reference_mbit"] for timings in results["rounds"] if timings["reference_mbit"]]:
        lines.append(f"Reference link: {Quartiles.of(rates):.0f} Mbit/s.")
    if replay := results.get("reference"):
        lines[-1] += (
            f" Alone on it, the layers' {replay['collectives']} collectives ({replay['bytes'] / 1e6:.0f} MB) "
            f"took {replay['share_of_bound']:.0%} of the baseline's time."
        )
    lines += ["", shares(results), ""]
    for name in results["rounds"][0].get("waits", ()):
        every, some = map(Quartiles.of, zip(*(timings["waits"][name] for timings in results["rounds"])))
        lines.append(f"In {name} all ranks wait for {every:.1%} of a step, and only some for {some:.1%}.")
    for link in links(results):
        ours = on_link(results, link, peer=False)
        for peer in on_link(results, link, peer=True):
            lines += [f"{name} is {speed(steps, name, peer):.2f} times as fast as {peer}" for name in ours]
        if chosen := results["auto"].get(link):
            best = fastest(steps, ours)
            lines.append(f"At {link_name(link)} auto chose {chosen}; the best fixed choice was {best}.")
            if chosen in ours:
                inside = speed(steps, chosen, BASELINE).median >= speed(steps, best, BASELINE).low
                lines[-1] += f" Its median is {'within' if inside else 'below'} the quartiles of the best."
    if (theory := results.get("idle_in_theory")) is not None:
        for name in results["contenders"]:
            if name != BASELINE:
                idle = Quartiles.of(1 - seconds[BASELINE] / seconds[name] for seconds in steps)
                lines.append(f"{name} idles for {idle:.1%} of a step; 1F1B's theory is {theory:.1%}.")
    return "\n".join(lines).rstrip()


def shares(results: dict) -> str:
    steps = [timings["step_s"] for timings in results["rounds"]]
    rows = [["contender", "link", "step, s", "share of the baseline"]]
    for name, entry in results["contenders"].items():
        seconds = Quartiles.of(timings[name] for timings in steps)
        rows.append(
            [entry["label"], link_name(entry["link"]), f"{seconds.median:.3f}", f"{speed(steps, name, BASELINE):.1%}"]
        )
    return table(rows)


def plot_sweep(results: dict, path: Path) -> None:
    """Each contender's share of the baseline against the link's speed. Links on which no split wins are shaded."""
    from matplotlib.figure import Figure

    steps, used = [timings["step_s"] for timings in results["rounds"]], links(results)
    curves: dict[str, dict[int, Quartiles]] = {}
    for name, entry in results["contenders"].items():
        if entry["link"] != "off":
            curves.setdefault(entry["label"], {})[used.index(entry["link"])] = speed(steps, name, BASELINE)
    peers = {entry["label"] for entry in results["contenders"].values() if entry["peer"]}

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for number, (label, curve) in enumerate(curves.items()):
        places = sorted(curve)
        points = [curve[x] for x in places]
        bars = [[100 * (q.median - q.low) for q in points], [100 * (q.high - q.median) for q in points]]
        beside = 0.025 * (number - (len(curves) - 1) / 2)  # so that the bars do not cover each other
        axes.errorbar(
            [x + beside for x in places],
            [100 * q.median for q in points],
            bars,
            fmt="s--" if label in peers else "o-",
            elinewidth=0.8,
            label="unsplit" if label == "none" else label,
        )
    shade = "no clear gain\nfrom slicing"
    for x, link in enumerate(used):
        if unsplit_wins(results, link):
            axes.axvspan(x - 0.5, x + 0.5, color="0.92", zorder=0, linewidth=0, label=shade)
            shade = "_"  # one entry in the legend
    rate = Quartiles.of(timings["reference_mbit"] or 0 for timings in results["rounds"]).median
    ticks = [link_name(link) + (f"\n{float(link) * rate:,.0f} Mbit/s" if link != "inf" else "") for link in used]
    axes.set_xticks(range(len(used)), ticks)
    axes.axhline(100, color="black", linewidth=0.8)
    axes.set(ylabel="speed, % of the baseline", xlim=(-0.3, len(used) - 0.7))
    axes.set_title(f"{results['job']}\nmedians and quartiles of {len(steps)} rounds", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(path, dpi=150)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=argparse.FileType(), help="The --json file of benchmarks/overlap.py.")
    parser.add_argument("--plot", type=Path, help="Draw the sweep of links into this image.")
    args = parser.parse_args(argv)
    with args.results:
        results = json.load(args.results)
    print(summary(results))
    if args.plot:
        plot_sweep(results, args.plot)


if __name__ == "__main__":
    run_command(main)
