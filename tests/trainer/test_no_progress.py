"""Runs that learn or measure nothing must say so."""

from dataclasses import replace

import pytest
import torch

from megatron.config import parse
from megatron.diagnostics.skips import MOST_AT_FLOOR, WARN_AFTER, WARN_EVERY, Skips
from megatron.engine.step import StepResult
from megatron.errors import UserError
from megatron.trainer.main import main, train
from tests.trainer.jobs import TINY, flags, rows

STUCK = ["--fp16", "--initial-loss-scale", 1e9, "--min-loss-scale", 1e9, "--global-batch-size", 2]
GOOD = StepResult(4.0, 1.0, False, True, 1.0, 0.0, 1, False, {}, {})
OVERFLOW = replace(GOOD, grad_norm=torch.inf, skipped=True, finite=False)


@pytest.mark.parametrize(("length", "last"), [(100, MOST_AT_FLOOR), (3, 3)])
def test_fp16_that_overflows_at_its_lowest_scale_fails(tmp_path, length, last):
    with pytest.raises(UserError, match=rf"last {last} updates.*all skipped.*--min-loss-scale 1e\+09.*--bf16"):
        main(flags(tmp_path, *STUCK, "--train-iters", length, "--save-interval", 100))
    assert len(rows(tmp_path)) == last


@pytest.mark.parametrize(
    ("more", "fix"), [(["--fp16"], "Lower --initial-loss-scale"), (["--skip-grad-norm", 1e-6], "--skip-grad-norm")]
)
def test_a_short_job_with_no_update_warns(tmp_path, capsys, more, fix):
    main(flags(tmp_path, *more, "--exit-interval", 2))
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("warning: The last 2 updates") and fix in last


def warned_at(results, *more):
    skips = Skips(parse([*TINY, *more]), 1.0)
    found = [iteration for iteration, result in enumerate(results, 1) if skips.after(result, iteration)]
    assert not skips.at_end(len(results), never_updated=False)
    return found


def test_overflows_between_updates_pass_and_a_long_streak_warns():
    assert warned_at(([OVERFLOW] * (MOST_AT_FLOOR - 1) + [GOOD]) * 5, "--fp16") == []
    streak = [GOOD, *[OVERFLOW] * (WARN_EVERY + WARN_AFTER)]
    assert warned_at(streak, "--fp16", "--no-check-for-nan-in-loss-and-grad") == [1 + WARN_AFTER, len(streak)]


def test_masked_data_has_no_loss(tmp_path, capsys):
    ids = torch.ones(8, dtype=torch.int64)
    masked = [{"tokens": ids, "labels": ids, "loss_mask": torch.zeros(8)}] * 24
    argv = [word for word in flags(tmp_path, "--train-iters", 3, "--eval-iters", 1) if word != "--mock-data"]
    train(argv, datasets=(masked, masked, [torch.arange(9)]))
    out, err = capsys.readouterr()
    assert rows(tmp_path, "valid_loss")[0]["valid_loss"] is None and rows(tmp_path, "test_loss")[0]["test_loss"] > 1
    assert "on validation set | lm loss value: NAN | lm loss PPL: NAN |" in out
    assert err.count("warning: the valid set has no loss") == err.count("every gradient of iteration") == 1
    assert "the test set" not in err
