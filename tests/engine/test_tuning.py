"""No test here judges a real timing: where one decides, it is scripted."""

import contextlib
import io
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from megatron.config import parse
from megatron.diagnostics.overlap_trace import TRACED_STEPS, OverlapTrace
from megatron.engine.auto_split import race
from megatron.engine.trials import Setting, Trials, candidates
from megatron.errors import UserError
from megatron.launch.startup import backend_timeout
from megatron.trainer.main import main
from tests.ranks import Ranks
from tests.trainer.jobs import TINY, TP2, curve, flags, rows

UNSPLIT, BATCH, SEQ = Setting(), Setting("batch", 2), Setting("seq", 2)
SMALLER = ["--num-layers", "1", "--global-batch-size", "4"]


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as processes:
        yield processes


def printed(argv):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        main(argv)
    return text.getvalue()


def with_winner(winner, argv):
    """Runs the real passes, and reports that `winner`'s were the fastest."""
    passes = Trials.passes

    def scripted(trials, setting):
        passes(trials, setting)
        return 5.0 if setting == winner else 10.0

    with mock.patch.object(Trials, "passes", scripted):
        return printed(argv)


def test_candidates_are_the_distinct_cuts():
    config = parse(TINY)
    assert candidates(config, [2, 4]) == [UNSPLIT, BATCH, SEQ, Setting("seq", 4)]
    assert candidates(config.replace(micro_batch_size=1), [2]) == [UNSPLIT, SEQ]


@pytest.mark.parametrize(
    ("seconds", "winner", "timings"),
    [
        ({UNSPLIT: 15, BATCH: 10, SEQ: 11}, BATCH, [2, 4, 4]),  # slow steps: the fewest rounds
        ({UNSPLIT: 0.10, BATCH: 0.11, SEQ: 0.2}, UNSPLIT, [16, 16, 2]),
        ({UNSPLIT: 2, BATCH: 2, SEQ: 1}, SEQ, [2, 2, 2]),
    ],
)
def test_a_race_drops_the_hopeless_and_ends(seconds, winner, timings):
    calls = []
    trials = SimpleNamespace(passes=lambda setting: calls.append(setting) or seconds[setting])
    assert race(trials, list(seconds))[0] == winner
    assert [calls.count(setting) for setting in seconds] == timings


@pytest.mark.parametrize(
    "layout",
    [
        " ".join(TP2),
        "--expert-model-parallel-size 2 --num-experts 4 --disable-bias-linear --zero-stage 1 "
        "--moe-router-score-function sigmoid --moe-router-enable-expert-bias",
    ],
)
def test_auto_trains_exactly_as_its_choice_would(ranks, tmp_path, layout):
    more = [*layout.split(), *SMALLER, "--train-iters", 3, "--input-split-dim"]  # dropout is on
    ranks.run(printed, flags(tmp_path / "fixed", *more, "seq"))
    said = ranks.run(with_winner, SEQ, flags(tmp_path / "auto", *more, "auto"))
    assert "auto: seq x 2 (unsplit has 50% of its speed; batch x 2 has 50% of its speed" in said[0]
    assert len(curve(tmp_path / "auto")) == 3
    assert curve(tmp_path / "auto") == curve(tmp_path / "fixed")


def test_a_checkpoint_keeps_the_choice_until_the_layout_changes(ranks, tmp_path):
    auto = flags(tmp_path, *SMALLER, "--input-split-dim", "auto", "--exit-interval", 2)
    ranks.run(with_winner, SEQ, [*auto, *TP2])
    assert "seq x 2 (kept from the checkpoint)" in ranks.run(with_winner, UNSPLIT, [*auto, *TP2])[0]
    assert "is not the checkpoint's" in ranks.run(with_winner, UNSPLIT, auto)[0]
    assert [row["slices"] for row in rows(tmp_path)] == [2, 2, 2, 2, 1, 1]


def with_room_only_unsplit(argv):
    with mock.patch("megatron.engine.auto_split.fitting", lambda config, mesh, ways: [*{UNSPLIT}.intersection(ways)]):
        return printed(argv)


def test_a_kept_choice_that_no_longer_fits_is_made_again(ranks, tmp_path):
    auto = flags(tmp_path, *TP2, *SMALLER, "--input-split-dim", "auto", "--exit-interval", 1)
    ranks.run(with_winner, SEQ, [*auto, "--optimizer-cpu-offload"])
    assert "seq x 2 may not fit" in ranks.run(with_room_only_unsplit, auto)[0]
    assert [row["slices"] for row in rows(tmp_path)] == [2, 1]


def test_auto_may_choose_pairs_and_a_checkpoint_keeps_them(ranks, tmp_path):
    more, winner = [*TP2, *SMALLER, "--train-iters", 3, "--input-split-dim"], Setting(paired=True)
    ranks.run(printed, flags(tmp_path / "fixed", *more, "none", "--overlap-moe-expert-parallel-comm"))
    auto = flags(tmp_path / "auto", *more, "auto", "--exit-interval", 2)
    assert "auto: unsplit, paired (unsplit has 50%" in ranks.run(with_winner, winner, auto)[0]
    assert "unsplit, paired (kept from the checkpoint)" in ranks.run(with_winner, SEQ, auto)[0]
    assert [row["paired"] for name in ("auto", "fixed") for row in rows(tmp_path / name)] == [True] * 6
    assert curve(tmp_path / "auto") == curve(tmp_path / "fixed")


def compare(argv, limits=(), every_step=False):
    """Times are scripted, and each setting's first step is real. With `limits`, gloo groups stand in for NCCL's."""
    step, make, used, made, stepped = Trials.step, dist.new_subgroups_by_enumeration, {}, {}, set()

    def scripted(trials, setting):
        if setting not in stepped:
            step(trials, setting)
        if not every_step:
            stepped.add(setting)
        with trials.under(setting):
            used[setting.max_ctas] = trials.mesh.tp.process_group or trials.mesh.ep.process_group
        if setting.compression:
            return 5.0
        return 6.0 if setting.muted else 7.5 if setting.max_ctas == 8 else 8.0 if setting == SEQ else 12.0

    def limited(partition, timeout, pg_options):
        assert timeout == backend_timeout(parse(argv, dist.get_world_size()))
        made[pg_options.config.max_ctas], others = make(partition)
        return made[pg_options.config.max_ctas], others

    nccl = SimpleNamespace(Options=lambda: SimpleNamespace(config=SimpleNamespace()))
    with (
        mock.patch.multiple(Trials, step=scripted, thread_block_limits=lambda _: limits),
        mock.patch.multiple(dist, ProcessGroupNCCL=nccl, new_subgroups_by_enumeration=limited, create=True),
    ):
        text = printed([*argv, "--compare-splits"])
    assert made == {limit: used[limit] for limit in limits} and used[None] not in made.values()
    return text


def test_compare_splits_prints_a_table_and_writes_nothing(ranks, tmp_path):
    argv = flags(tmp_path, *TP2, "--tensorboard-dir", tmp_path / "events", "--overlap-trace", tmp_path / "trace.json")
    first, second = ranks.run(compare, [*argv, *SMALLER], (), True)
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in first.splitlines() if line.startswith("|")]
    assert [(row[0], row[1], row[4].split()[0]) for row in cells[2:]] == [
        ("unsplit, no communication", "6,000.0", "100%"),
        ("unsplit", "12,000.0", "50%"),
        ("batch x 2", "12,000.0", "50%"),
        ("seq x 2", "8,000.0", "75%"),
        ("seq x 4", "12,000.0", "50%"),
        ("unsplit, paired", "12,000.0", "50%"),
        ("batch x 2, paired", "12,000.0", "50%"),
        ("batch x 2, 8-bit activations", "5,000.0", "120%"),
    ]
    assert "--compress-activations int8, a step is 1.60 (1.60 to 1.60) times as fast" in first
    assert "Recommended: --input-split-dim seq --input-split-count 2\n" in first
    assert "Recommended" not in second
    assert not list(tmp_path.iterdir())


def test_compare_splits_takes_a_finished_runs_command(ranks, tmp_path):
    argv = flags(tmp_path, *TP2, *SMALLER, "--train-iters", 3)
    ranks.run(printed, argv)
    assert "Recommended: --input-split-dim seq" in ranks.run(compare, argv)[0]
    assert len(rows(tmp_path)) == 3


def test_compare_splits_tries_thread_block_limits_on_groups_of_their_own(ranks):
    assert "max_ctas: 8 for tp" in ranks.run(compare, [*TINY, *TP2, *SMALLER], (4, 8))[0]


def test_a_limited_group_has_all_the_ranks_that_a_token_travels_to(ranks):
    folded = ["--num-experts", "2", "--expert-tensor-parallel-size", "2"]
    assert "max_ctas: 8 for tp, cp and ep" in ranks.run(compare, [*TINY, *SMALLER, *folded], (8,))[0]


def test_a_trace_holds_the_first_steps_with_both_slices_in_both_passes(ranks, tmp_path):
    ranks.run(printed, [*TINY, *TP2, "--overlap-trace", str(tmp_path / "new" / "trace.json")])
    events = json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
    steps = [event["name"] for event in events if event.get("cat") == "step"]
    assert steps == [f"iteration {number + 1}" for number in range(TRACED_STEPS)]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    for name in ("layers.1 forward", "layers.1 backward"):
        used = {lanes[event["tid"]] for event in events if event["name"] == name}
        assert used == {"slice 0 computes", "slice 1 computes"}


def test_a_trace_that_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(UserError, match="cannot write --overlap-trace"):
        OverlapTrace(str(tmp_path), SimpleNamespace(rank=0, link=None, device=None))
