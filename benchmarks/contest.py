"""The contenders of one run of benchmarks/overlap.py, built, warmed up and timed. Everything here is collective."""

import math
import os
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path

from benchmarks import job
from benchmarks.contenders import Contender, is_limited, shape_of
from benchmarks.peers import Peer
from benchmarks.reference import Reference, set_rate
from benchmarks.report import BASELINE
from domino.trace import Span, Trace
from domino.tuner import slowest, timed
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.engine.auto_split import race
from megatron.engine.trials import candidates
from megatron.errors import UserError
from megatron.launch import startup
from megatron.parallel.host_group import from_all_ranks


def count_micro_batches(config: Config) -> int:
    """Where gradients are summed once a step there are two, so that the first can be timed without that sum."""
    layout = Layout.of(config, config.world_size)
    if "global_batch_size" in config.given:
        return config.run.full_batch(layout.dp) // (config.run.micro_batch_size * layout.dp)
    if layout.pp > 1:
        return 2 * layout.pp
    return 2 if layout.dp * layout.cp > 1 and layout.zero_stage < 3 else 1


def first_micro_batch_end(spans: Sequence[Span], micro_batches: int) -> float:
    """When the second micro-batch began, in one step's spans. Recompute gives each several forward passes."""
    if micro_batches == 1:
        return spans[0].stop
    passes = groupby((span for span in spans if span.kind in ("forward", "backward")), key=lambda span: span.kind)
    starts = [next(run).start for kind, run in passes if kind == "forward"]
    assert len(starts) % micro_batches == 0, "every micro-batch runs the same passes"
    return starts[len(starts) // micro_batches]


class Contest:
    def __init__(
        self, configs: dict[tuple[str, ...], Config], contenders: list[Contender], tracing: bool, cleanup: ExitStack
    ) -> None:
        """`configs` has the job under each contender's own flags. With `tracing`, every step of ours is recorded."""
        self.config, self.contenders = configs[()], contenders
        self.device, self.micro_batches = startup.start(self.config), count_micro_batches(self.config)
        self.peers = self._start_peers(cleanup)
        self.ours = {flags: job.build(config, self.device, self.micro_batches) for flags, config in configs.items()}
        self.mesh = self.ours[()].mesh
        for trials in self.ours.values():
            cleanup.callback(trials.mesh.release_graphs)
        # A pipeline's micro-batches interleave, so there only the whole step has a meaning.
        self.times_micro_batch = self.micro_batches > 1 and self.mesh.layout.pp == 1
        self.tracing = tracing or self.times_micro_batch
        self.traces: dict[str, Trace] = {}
        self.reference: Reference | None = None
        self._bounds: list[float] = []

    def prepare(self) -> None:
        """Warms up, on an unlimited link, and finds the reference link.

        On a CPU one step warms an engine for all its splits. A GPU chooses and loads kernels for each shape.
        """
        warm = set()
        for contender in self.contenders:
            apart = contender.peer or self.device.type == "cuda"
            if (key := (contender.label if apart else "", contender.flags)) not in warm:
                warm.add(key)
                timing = self._time(contender, tracing=True)
                if contender.name == BASELINE:
                    cold_bound = timing.get("micro_batch_s", timing["step_s"])
        if any(is_limited(contender.link) for contender in self.contenders):
            if self.mesh.layout.pp > 1:
                raise UserError("a pipeline has no reference link; use --links inf.")
            spans = self.traces[BASELINE].spans
            end = first_micro_batch_end(spans, self.micro_batches)
            launches = [span.launch for span in spans if span.kind == "in flight" and span.launch and span.start < end]
            self.reference = Reference(launches, cold_bound, self.mesh)

    def reference_mbit(self) -> float | None:
        """It follows the median of the baseline so far, so that one slow step cannot set the link for a whole run."""
        return self.reference.rate(statistics.median(self._bounds)) if self.reference else None

    def check_reference(self) -> dict[str, float] | None:
        """Replays the collectives at the rate that the run ended with, to show that it was the reference link."""
        if self.reference is None:
            return None
        bound = statistics.median(self._bounds)
        share = self.reference.replay(self.reference.rate(bound)) / bound
        return {"collectives": len(self.reference.sizes), "bytes": sum(self.reference.sizes), "share_of_bound": share}

    def turn(self, contender: Contender) -> dict[str, float]:
        """The baseline must have had a turn before a limited link is used."""
        self._use_link(contender.link)
        timing = self._time(contender, self.tracing)
        if contender.name == BASELINE:
            self._bounds.append(timing.get("micro_batch_s", timing["step_s"]))
        return timing

    def auto_choice(self, link: str) -> str:
        """The name of the contender that `--input-split-dim auto` picks on this link."""
        self._use_link(link)
        winner, _ = race(self.ours[()], candidates(self.config, [self.config.parallel.input_split_count]))
        return Contender(winner.dim, winner.count, link).name

    def _use_link(self, link: str) -> None:
        set_rate(float(link) * (self.reference_mbit() or math.inf) if is_limited(link) else math.inf, self.mesh)

    def _time(self, contender: Contender, tracing: bool) -> dict[str, float]:
        if contender.peer:
            return {"step_s": timed(partial(self.peers[contender.kind].ask, "step"), self.device)}
        trials = self.ours[contender.flags]
        trace = self.traces[contender.name] = Trace(trials.mesh.link, self.device)
        timing = {"step_s": trials.step(contender.setting, trace if tracing else None)}
        if self.times_micro_batch:
            timing["micro_batch_s"] = slowest(first_micro_batch_end(trace.spans, self.micro_batches), self.device)
        return timing

    def _start_peers(self, cleanup: ExitStack) -> dict[str, Peer]:
        names = list(dict.fromkeys(contender.kind for contender in self.contenders if contender.peer))
        if not names:
            return {}
        if self.device.type != "cpu" or os.environ.get("LOCAL_WORLD_SIZE") != str(self.config.world_size):
            raise UserError("the peers are set up for the CPUs of one machine; leave them out, or hide the GPUs.")
        folder = from_all_ranks(cleanup.enter_context(tempfile.TemporaryDirectory()))[0]
        peers = {}
        for name in names:
            peers[name] = Peer(name, shape_of(self.config, self.micro_batches), Path(folder, name))
            cleanup.callback(peers[name].close)
        return peers
