import json
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
import torch

import domino
from domino.link import Link
from domino.trace import Trace
from tests.ranks import run_ranks

CPU = torch.device("cpu")


def trace_two_layers():
    group, traces = domino.Group(torch.distributed.group.WORLD, name="tp"), {}

    def layers(x):
        for _ in range(2):
            x = x + (yield from domino.all_reduce(x.sin(), group))
        return x.sum()

    for slices in (1, 2):
        trace, x = Trace(group.link, CPU), torch.ones(4, 3, requires_grad=True)
        with trace.record("one"):
            sum(domino.run([layers(part) for part in x.chunk(slices)], group.link)).backward()
        traces[slices] = trace.spans, trace.chrome()
    assert not group.link.observers
    return traces


@pytest.fixture(scope="module")
def traces():
    return run_ranks(2, trace_two_layers)[0]


@pytest.mark.parametrize("slices", [1, 2])
def test_compute_and_waits_cover_the_step_and_every_collective_is_drawn(traces, slices):
    step, *spans = traces[slices][0]
    host = [span for span in spans if span.kind != "in flight"]
    assert (host[0].start, host[-1].stop) == (step.start, step.stop)
    assert all(a.stop == b.start for a, b in pairwise(host))
    flights = [(span.slice, span.launch.backward, span.launch.bytes) for span in spans if span.kind == "in flight"]
    assert sorted(flights) == sorted([(i, back, 48 // slices) for i in range(slices) for back in (False, True)] * 2)


def test_another_slice_computes_under_each_collective(traces):
    spans = traces[2][0]
    for flight in (span for span in spans if span.kind == "in flight"):
        kind = "backward" if flight.launch.backward else "forward"
        under = {span.slice for span in spans if span.kind == kind and flight.start <= span.start < flight.stop}
        assert 1 - flight.slice in under


def test_chrome_lanes_are_named_by_slice(traces):
    events = json.loads(json.dumps(traces[2][1]))["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == [
        *("steps", "slice 0 computes", "slice 1 computes", "whole batch computes", "slice 0 sends", "slice 1 sends")
    ]


def test_collectives_that_overlap_get_lanes_of_their_own():
    link = Link()
    trace = Trace(link, CPU)
    with trace.record():
        for _ in range(2):
            for launch in [link.record("all_gather", "dp", (0, 1), 8) for _ in range(3)]:
                link.wait(launch, None, False)
    lanes = [event["tid"] for event in trace.chrome()["traceEvents"] if event.get("cat") == "in flight"]
    assert (len(lanes), len(set(lanes))) == (6, 3)


def test_a_gpus_times_come_from_its_events_and_not_from_the_host(monkeypatch):
    milliseconds, synchronised = count(0, 1000), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = next(milliseconds)

        def synchronize(self):
            synchronised.append(self.at)

        def elapsed_time(self, later):
            assert synchronised == [4000], "only the last event is waited for, and before any is read"
            return later.at - self.at

    monkeypatch.setattr(torch, "cuda", SimpleNamespace(Event=Event, current_stream=lambda device: None))
    link = Link()
    trace = Trace(link, torch.device("cuda", 0))
    with trace.record():
        link.wait(link.record("all_reduce", "tp", (0, 1), 8), None, True)
    times = {span.kind: (span.start, span.stop) for span in trace.spans}
    assert (times["step"], times["in flight"], times["waiting"]) == ((0, 4), (1, 3), (2, 3))


def test_a_failed_step_leaves_no_observer():
    link = Link()
    with pytest.raises(ZeroDivisionError), Trace(link, CPU).record():
        raise ZeroDivisionError
    assert not link.observers
