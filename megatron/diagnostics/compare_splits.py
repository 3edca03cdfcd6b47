"""`--compare-splits`: a table of this job's speed and memory under each split, and with pairs."""

import operator
import sys
from dataclasses import replace
from functools import partial
from itertools import product

from domino.tuner import Quartiles, fastest, speed, take_turns
from megatron.batch import Batch
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.config.parallel import Compression
from megatron.engine.step import Engine
from megatron.engine.trials import (
    BASELINE,
    FEWEST_ROUNDS,
    MOST_ROUNDS,
    Setting,
    Trials,
    candidates,
    with_pairs,
)
from megatron.parallel.mesh import Mesh
from megatron.spec.schedule import can_pair
from megatron.text import table

COMPARE_SECONDS = 120.0  # spent on rounds, unless the fewest rounds take longer


def compare_splits(config: Config, mesh: Mesh, engine: Engine, batches: list[Batch]) -> None:
    """Prints this job's speed under each split. The engine is not fit for training afterwards."""
    splits = candidates(config, sorted({2, 4, config.parallel.input_split_count}))
    engine.pair(False)
    paired = with_pairs(splits) if can_pair(config, len(batches)) else []
    fewest = 2 * mesh.layout.pp if paired else mesh.layout.pp
    trials = Trials(mesh, engine, batches[:fewest])
    trials.step(Setting())  # allocates the optimizer's state, so that no split is charged for it
    # Limits on NCCL's thread blocks are tried on the default split only, since each needs its own NCCL buffers.
    limited = [replace(splits[:2][-1], max_ctas=limit) for limit in trials.thread_block_limits()]
    # So is each other choice of what to compress, which is never recommended: it changes the result.
    sent = Layout.compressible(config)
    choices = [Compression(*choice) for choice in product(*({False, each} for each in sent))]
    own = Compression(*map(min, config.compute.compression, sent))
    others = [replace(splits[:2][-1], compression=choice) for choice in sorted(choices) if choice != own]
    baseline = replace(BASELINE, compression=Compression()) if any(own) else BASELINE
    settings = [baseline, *splits, *paired, *limited, *others]
    # As many micro-batches as let the warm-up and the fewest rounds end in time.
    affordable = COMPARE_SECONDS / (trials.passes(Setting()) * len(settings) * (FEWEST_ROUNDS + 1))
    trials.batches = batches[: fewest * max(1, int(affordable))]
    peaks = {setting: trials.peak_bytes(setting) for setting in settings}  # also the warm-up
    host = {setting: trials.host_seconds(setting) for setting in settings}
    most_rounds = MOST_ROUNDS if trials.prepare(*settings) else FEWEST_ROUNDS

    rounds: list[dict[Setting, float]] = []
    for seconds in take_turns({setting: partial(trials.step, setting) for setting in settings}, most_rounds):
        rounds.append(seconds)
        if mesh.rank == 0:
            print(f"--compare-splits: round {len(rounds)} done", file=sys.stderr, flush=True)
        if len(rounds) >= FEWEST_ROUNDS and sum(sum(each.values()) for each in rounds) >= COMPARE_SECONDS:
            break
    if mesh.rank != 0:
        return

    rows = [["split", "step, ms", "host, ms a micro-batch", "memory of a step, MiB", "share of the baseline"]]
    for setting in settings:
        step = Quartiles.of(seconds[setting] for seconds in rounds).median
        figures = f"{step * 1000:,.1f}", f"{host[setting] * 1000:,.1f}", f"{peaks[setting] / 2**20:,.1f}"
        rows.append([str(setting), *figures, f"{speed(rounds, setting, baseline):.0%}"])
    winner = fastest(rounds, [*splits, *paired, *limited])
    if config.parallel.pair_micro_batches == "on" and not winner.paired:
        winner_flags = replace(winner, paired=False).flags
    else:
        winner_flags = winner.flags
    timed_part = f"{len(trials.batches)} of a step's {len(batches)} micro-batches"
    print(f"Medians of {len(rounds)} rounds, with quartiles, on {timed_part}.")
    print(table(rows))
    print(f"Recommended: {winner_flags}")
    if winner.max_ctas:
        print(f"and max_ctas: {winner.max_ctas} for tp, cp and ep in the file of --nccl-communicator-config-path")
    if more := [each for each in others if each.compression and min(map(operator.ge, each.compression, own))]:
        best = fastest(rounds, more)
        assert best.compression is not None
        print(
            f"With {best.flags} {best.compression.flags}, a step is {speed(rounds, best, winner):.2f} times as fast as "
            "that. Compression changes the result slightly, and is never turned on for you."
        )
    sys.stdout.flush()
