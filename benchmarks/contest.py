"""The contenders of one run of benchmarks/overlap.py, built, warmed up and timed. Everything here is collective."""

import math
import os
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks import job
from benchmarks.contenders import Contender, is_limited, shape_of
from benchmarks.peers import Peer
from benchmarks.reference import Reference, set_rate
from benchmarks.report import BASELINE
from domino.trace import Trace
from domino.tuner import timed
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.engine.auto_split import race
from megatron.engine.trials import candidates, with_pairs
from megatron.errors import UserError
from megatron.launch import startup
from megatron.parallel.host_group import from_all_ranks
from megatron.spec.schedule import can_pair

MICRO_BATCHES = 8  # of a step, unless --global-batch-size or a pipeline sets them


def count_micro_batches(config: Config) -> int:
    layout = Layout.of(config, config.world_size)
    if "global_batch_size" in config.given:
        return config.run.full_batch(layout.dp) // (config.run.micro_batch_size * layout.dp)
    return 2 * layout.pp if layout.pp > 1 else MICRO_BATCHES


def waiting_shares(ranks: Sequence[Sequence[tuple[str, float, float]]]) -> tuple[float, float]:
    """Returns the shares of a step in which all ranks wait, and in which only some do.

    Only traffic that is not hidden causes the first. The second includes waits for a slower rank. Each rank gives
    its spans' kinds, starts and stops, and all have started together.
    """
    spans = [span for own in ranks for span in own]
    edges = sorted(edge for kind, start, stop in spans if kind == "waiting" for edge in ((start, 1), (stop, -1)))
    seconds, waiting = [0.0] * (len(ranks) + 1), 0
    for (time, change), (later, _) in pairwise(edges):
        waiting += change
        seconds[waiting] += later - time
    step = max(stop for _, _, stop in spans)
    return seconds[-1] / step, sum(seconds[1:-1]) / step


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
        self.tracing = tracing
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
                seconds = self._time(contender, tracing=True)
                if contender.name == BASELINE:
                    cold_bound = seconds / self.micro_batches
        if any(is_limited(contender.link) for contender in self.contenders):
            if self.mesh.layout.pp > 1:
                raise UserError("a pipeline has no reference link; use --links inf.")
            launches = [span.launch for span in self.traces[BASELINE].spans if span.kind == "in flight" and span.launch]
            self.reference = Reference(launches, cold_bound, self.mesh, self.micro_batches)

    def reference_mbit(self) -> float | None:
        """Returns the reference rate for the baseline's median so far, so that one slow step cannot set the link."""
        return self.reference.rate(statistics.median(self._bounds)) if self.reference else None

    def check_reference(self) -> dict[str, float] | None:
        """Replays the collectives at the rate that the run ended with, to show that it was the reference link."""
        if self.reference is None:
            return None
        bound = statistics.median(self._bounds)
        share = self.reference.replay(self.reference.rate(bound)) / bound
        return {"collectives": len(self.reference.sizes), "bytes": sum(self.reference.sizes), "share_of_bound": share}

    def turn(self, contender: Contender) -> float:
        """Returns a step's seconds. The baseline must have had a turn before a limited link is used."""
        self._use_link(contender.link)
        seconds = self._time(contender, self.tracing)
        if contender.name == BASELINE:
            self._bounds.append(seconds / self.micro_batches)
        return seconds

    def waits(self) -> dict[str, tuple[float, float]]:
        """Returns `waiting_shares` of each traced contender's latest step."""
        return {
            name: waiting_shares(from_all_ranks([(span.kind, span.start, span.stop) for span in trace.spans]))
            for name, trace in self.traces.items()
            if self.tracing and name != BASELINE
        }

    def auto_choice(self, link: str) -> str:
        """The name of the contender that `--input-split-dim auto` picks on this link."""
        self._use_link(link)
        splits = candidates(self.config, [self.config.parallel.input_split_count])
        pairs = with_pairs(splits) if can_pair(self.config, self.micro_batches) else []
        winner, _ = race(self.ours[()], [*splits, *pairs])
        return Contender(winner.dim, winner.count, link, paired=bool(winner.paired)).name

    def _use_link(self, link: str) -> None:
        set_rate(float(link) * (self.reference_mbit() or math.inf) if is_limited(link) else math.inf, self.mesh)

    def _time(self, contender: Contender, tracing: bool) -> float:
        if contender.peer:
            return timed(partial(self.peers[contender.kind].ask, "step"), self.device)
        trials = self.ours[contender.flags]
        trace = self.traces[contender.name] = Trace(trials.mesh.link, self.device)
        return trials.step(contender.setting, trace if tracing else None)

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
