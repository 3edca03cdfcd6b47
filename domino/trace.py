"""A timeline of slices and their collectives, made by observing a Link.

    trace = Trace(link, device)
    with trace.record("step 1"):
        train()
    Path("trace.json").write_text(json.dumps(trace.chrome()))  # for chrome://tracing or Perfetto

Each slice has a lane in which it computes or waits, and one for its collectives. The forward pass of a pair has lanes
of its own, beside those of the backward pass that it runs under. A collective is drawn from its launch to the end of
the wait for it; its data may have arrived earlier. On a GPU the host runs far ahead of the kernels, so times come from
events on the compute stream, and a wait is as long as that stream stalled.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from domino.link import Event, Launch, Link


@dataclass(frozen=True)
class Span:
    """Times are seconds since the trace's first recording began."""

    kind: Literal["step", "forward", "backward", "other", "waiting", "in flight"]
    name: str
    slice: int | None
    start: float
    stop: float
    launch: Launch | None = None
    paired_forward: bool = False


@dataclass(frozen=True)
class _Mark:
    event: Event
    launch: Launch | None
    slice: int | None
    unit: str
    backward: bool
    paired_forward: bool
    stamp: Any  # seconds, or a CUDA event


class Trace:
    def __init__(self, link: Link, device: torch.device) -> None:
        self.link, self.device = link, device
        self.spans: list[Span] = []
        self._origin: float | None = None

    @contextmanager
    def record(self, name: str = "step") -> Iterator[None]:
        """Adds the spans of the work inside. At its end it waits for the device."""
        marks: list[_Mark] = []
        on_gpu = self.device.type == "cuda"

        def observe(event: Event, launch: Launch | None) -> None:
            stamp: Any = torch.cuda.Event(enable_timing=True) if on_gpu else time.perf_counter()
            if on_gpu:
                stamp.record(torch.cuda.current_stream(self.device))
            marks.append(_Mark(event, launch, *self.link.place, self.link.backward, self.link.paired_forward, stamp))

        now = time.perf_counter()
        origin = self._origin = now if self._origin is None else self._origin
        observe("turn", None)
        self.link.observers.append(observe)
        try:
            yield
        finally:
            self.link.observers.remove(observe)
        observe("turn", None)
        first = marks[0].stamp
        if on_gpu:
            marks[-1].stamp.synchronize()
        offsets = [first.elapsed_time(mark.stamp) / 1000 if on_gpu else mark.stamp - first for mark in marks]
        self.spans += _spans(name, marks, [now - origin + offset for offset in offsets])

    def chrome(self) -> dict[str, Any]:
        """The spans in Chrome's trace format. Spans that overlap go into separate lanes, as the format demands."""
        lanes: dict[tuple[int, bool, float, int], list[Span]] = {}
        for span in sorted(self.spans, key=lambda span: span.start):
            section = {"step": 0, "in flight": 2}.get(span.kind, 1)
            key = section, span.paired_forward, float("inf") if span.slice is None else span.slice, 0
            while key in lanes and lanes[key][-1].stop > span.start:
                key = *key[:3], key[3] + 1
            lanes.setdefault(key, []).append(span)

        events: list[dict[str, Any]] = []
        for number, ((section, paired, _, _), spans) in enumerate(sorted(lanes.items())):
            owner = "whole batch" if spans[0].slice is None else f"slice {spans[0].slice}"
            if paired:
                owner = f"paired forward, {owner}"
            lane = {"pid": 0, "tid": number}
            title = ("steps", f"{owner} computes", f"{owner} sends")[section]
            events.append({"ph": "M", "name": "thread_name", "args": {"name": title}, **lane})
            for span in spans:
                times = {"ts": span.start * 1e6, "dur": (span.stop - span.start) * 1e6}
                details = {"number": span.launch.number, "bytes": span.launch.bytes} if span.launch else {}
                events.append({"ph": "X", "name": span.name, "cat": span.kind, "args": details, **times, **lane})
        return {"traceEvents": events, "displayTimeUnit": "ms"}


def _spans(name: str, marks: list[_Mark], times: list[float]) -> list[Span]:
    """The step, then its other spans in the order of their ends. Compute and waits cover the step with no gap."""
    spans = [Span("step", name, None, times[0], times[-1])]
    launched: dict[int, float] = {}
    opened, since = marks[0], times[0]
    for mark, now in zip(marks[1:], times[1:]):
        launch = mark.launch
        if launch and mark.event == "launch":
            launched[launch.number] = now
            continue
        if launch and mark.event == "done":
            what = f"{launch.kind} on {launch.group}"
            spans.append(Span("waiting", f"wait for {what}", opened.slice, since, now, launch, opened.paired_forward))
            began = launched.pop(launch.number, times[0])
            spans.append(Span("in flight", what, launch.slice, began, now, launch, launch.paired_forward))
        else:
            kind: Any = "other" if opened.slice is None else "backward" if opened.backward else "forward"
            spans.append(
                Span(kind, f"{opened.unit} {kind}".strip(), opened.slice, since, now, None, opened.paired_forward)
            )
        opened, since = mark, now
    return spans
