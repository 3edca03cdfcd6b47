"""Finds the ranks that stall a job, and writes the report."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from megatron.watch.lines import Process

MOST_NAMED = 8
MOST_STACKS = 4
TIMED_PHASES = ("connecting", "reading data", "training", "evaluation")
ADVICE = "Check that host, or leave it out, and start the job again: it resumes from the last checkpoint in --load."
DIED = "its process ended (killed, crashed, or out of host memory)"
SIGTERM = "got SIGTERM. To save first, pass --exit-signal-handler."
ORPHANED = "lost the launcher ({}), which was killed. Start the job again: it resumes from --load."
SILENT = "no heartbeat for {:g} s (a frozen process, host or network)"
STUCK = "it is alive, but the others have waited {:g} s for it (--distributed-timeout-minutes)"


@dataclass(frozen=True)
class Status:
    """Says where a rank's main thread is."""

    iteration: int = 0
    phase: str = "start-up"
    stage: int = 0
    launched: int = 0  # collectives so far, of those that all ranks of a pipeline stage launch
    waiting: str | None = None  # the collective that it is blocked in
    idle_s: float = 0.0  # since it last moved
    stacks: str = ""

    def stalled(self, timeout_s: float) -> bool:
        """Building an index or writing a file may take any time, so long as nobody waits for it.

        On a GPU the host runs ahead of its collectives and blocks at the step's synchronisation, so in a step a
        rank that does not move counts as stalled even outside a collective.
        """
        return self.idle_s > timeout_s and (self.waiting is not None or self.phase in TIMED_PHASES)


def laggards(statuses: Mapping[int, Status]) -> list[int]:
    """Live ranks that the others are waiting for. Empty if all are at the same point."""
    furthest: dict[int, int] = defaultdict(int)
    for status in statuses.values():
        furthest[status.stage] = max(furthest[status.stage], status.launched)
    free = [rank for rank, status in statuses.items() if status.waiting is None]
    behind = [rank for rank in free if statuses[rank].launched < furthest[statuses[rank].stage]]
    return behind or (free if len(free) < len(statuses) else [])


def rank_list(ranks: Iterable[int]) -> str:
    """Writes ranks as 'rank 3' or 'ranks 0-2, 5'."""
    members = set(ranks)
    firsts = sorted(rank for rank in members if rank - 1 not in members)
    lasts = sorted(rank for rank in members if rank + 1 not in members)
    words = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts)]
    more = ", ..." if len(words) > MOST_NAMED else ""
    return ("rank " if len(members) == 1 else "ranks ") + ", ".join(words[:MOST_NAMED]) + more


def grouped(texts: Mapping[int, str], most: int | None) -> list[tuple[str, str]]:
    """Returns (ranks, text) for each distinct text, the commonest first."""
    ranks = defaultdict(list)
    for rank, text in texts.items():
        ranks[text].append(rank)
    return [(rank_list(ranks[text]), text) for text in sorted(ranks, key=lambda text: -len(ranks[text]))[:most]]


def whereabouts(statuses: Mapping[int, Status]) -> list[str]:
    places = {
        rank: f"iteration {s.iteration}, {s.phase}, " + (f"waiting in {s.waiting}" if s.waiting else "in no collective")
        for rank, s in statuses.items()
    }
    return [f"  {ranks}: {text}" for ranks, text in grouped(places, MOST_NAMED)]


def stacks(statuses: Mapping[int, Status], most: int | None = MOST_STACKS) -> list[str]:
    texts = {rank: status.stacks for rank, status in statuses.items() if status.stacks}
    return [f"Python stacks of {ranks}:\n{text}" for ranks, text in grouped(texts, most)]


def stall_report(lost: Mapping[int, str], statuses: Mapping[int, Status], processes: Mapping[int, Process]) -> str:
    """`lost` says what became of each culprit. `statuses` come from the ranks that still answer."""
    lines = [
        f"rank {rank} on {processes[rank].host} stopped responding: {lost[rank]}." for rank in sorted(lost)[:MOST_NAMED]
    ]
    if len(lost) > MOST_NAMED:
        lines.append(f"In all, {len(lost)} ranks did: {rank_list(lost)}.")
    if lost:
        lines += [*whereabouts(statuses), ADVICE]
    else:
        lines += ["The job stands still, yet every rank answers and none is behind the others.", *whereabouts(statuses)]
        lines.append(
            "Suspect a GPU, the network or the file system. If it is only slow, raise --distributed-timeout-minutes."
        )
    culprits = {rank: status for rank, status in statuses.items() if rank in lost}
    others = {rank: status for rank, status in statuses.items() if rank not in lost}
    return "\n".join(lines + stacks(culprits) + stacks(others))
