"""Whole jobs in this process."""

import gc
import gzip
import json
import math
import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

from megatron.engine.step import Engine, Recipe
from megatron.errors import UserError
from megatron.model.block import Block
from megatron.model.residual_stream import value
from megatron.trainer.main import main, train
from tests.trainer.jobs import TINY, curve, flags, rows


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    main(flags(folder))
    return curve(folder)


@pytest.fixture
def before_step(monkeypatch):
    """Registers `action(engine)` to be called before an iteration's step."""
    step, actions = Engine.step, {}

    def hooked(engine, batches, iteration, rates):
        actions.pop(iteration, lambda _: None)(engine)
        return step(engine, batches, iteration, rates)

    monkeypatch.setattr(Engine, "step", hooked)
    return actions.__setitem__


def saved(folder):
    return sorted(int(path.name[5:]) for path in (folder / "save").glob("iter_*"))


def weight(engine, name):
    return next(shard.tensor for shard in engine.state()["weight"] if shard.name == name)


def test_a_job_learns_evaluates_logs_and_saves(tmp_path, capsys):
    main(flags(tmp_path, "--train-iters", 25, "--save-interval", 10, "--eval-iters", 2, "--eval-interval", 10))
    steps, out = rows(tmp_path), capsys.readouterr().out
    assert [row["iteration"] for row in steps] == list(range(1, 26))
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.3
    fixed = "iteration loss grad_norm lr consumed_samples step_time_s tokens_per_s exposed_comm_s slices params_held"
    assert {*fixed.split(), "data_wait_s", "peak_memory_bytes", "slowest_compute_s"} <= steps[0].keys()
    assert (steps[0]["lr"], steps[0]["consumed_samples"], steps[0]["slices"]) == (0.005, 8, 1)
    assert steps[3]["tokens_per_s"] == pytest.approx(8 * 8 / steps[3]["step_time_s"])
    assert steps[0]["params_held"] == 56 * 16 + 8 * 16 + 2 * (12 * 16 * 16 + 13 * 16) + 2 * 16
    assert [row["iteration"] for row in rows(tmp_path, "valid_loss")] == [10, 20, 25]
    (test,) = rows(tmp_path, "test_loss")
    assert f"at iteration 25 on test set | lm loss value: {test['test_loss']:.6E} |" in out
    assert f"lm loss: {steps[-1]['loss']:.6E} |" in out
    assert saved(tmp_path) == [10, 20, 25]
    assert not dist.is_initialized()


def test_an_exit_and_a_restart_change_nothing(tmp_path, capsys):
    evaluating = ["--eval-iters", 1, "--eval-interval", 2, "--deterministic-mode"]
    main(flags(tmp_path / "whole", *evaluating))
    broken = flags(tmp_path, *evaluating, "--exit-interval", 3, "--eval-at-start")
    main(broken)
    assert saved(tmp_path) == [2, 3] and not rows(tmp_path, "test_loss")
    assert "exiting after iteration 3" in capsys.readouterr().err
    assert "--exit-interval" in (tmp_path / "save" / "unfinished").read_text()
    main(broken)
    assert not (tmp_path / "save" / "unfinished").exists()
    assert curve(tmp_path) == curve(tmp_path / "whole")
    evaluations = rows(tmp_path, "valid_loss")
    assert [row["iteration"] for row in evaluations] == [0, 2, 3, 4, 6, 6]
    assert [row for row in evaluations if row["iteration"] not in (0, 3)] == rows(tmp_path / "whole", "valid_loss")
    assert not torch.are_deterministic_algorithms_enabled()


def test_files_ask_for_a_save_and_for_an_exit(tmp_path, before_step):
    before_step(1, lambda _: (tmp_path / "save" / "save-now").touch())
    before_step(3, lambda _: (tmp_path / "save" / "save-and-exit").touch())
    main(flags(tmp_path, "--save-interval", 100, "--async-save"))
    assert saved(tmp_path) == [1, 3] and len(rows(tmp_path)) == 3
    assert not {"save-now", "save-and-exit", "unfinished"} & set(os.listdir(tmp_path / "save"))


def test_the_exit_signal(tmp_path, before_step):
    before_step(3, lambda _: signal.raise_signal(signal.SIGUSR1))
    main(flags(tmp_path, "--exit-signal-handler", "--exit-signal", "usr1"))
    assert saved(tmp_path) == [2, 3]
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_time_limits_stop_the_job(tmp_path, monkeypatch):
    main(flags(tmp_path, "--exit-duration-in-mins", 1e-6))
    assert saved(tmp_path) == [1]
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time())))
    with pytest.raises(SystemExit, match="75"):  # nothing says that the script expects an unfinished run
        main(flags(tmp_path))
    assert saved(tmp_path) == [1, 2] and "SLURM" in (tmp_path / "save" / "unfinished").read_text()
    main(flags(tmp_path, "--exit-signal-handler"))
    assert saved(tmp_path) == [1, 2, 3]
    main(flags(tmp_path, "--train-iters", 4, "--override-opt-param-scheduler"))  # a run that ends in time is finished


def test_skipped_iterations_consume_data_and_leave_the_schedule(tmp_path, unbroken):
    main(flags(tmp_path, "--iterations-to-skip", 2, 4))
    found = curve(tmp_path)
    assert list(found) == [1, 3, 5, 6] and saved(tmp_path) == [2, 4, 6]
    # The first update is at rate 0, and iteration 3 must see its own batch, not the one that was passed over.
    assert found[3][2:] == (unbroken[2][2], 24) and found[3][0] != unbroken[2][0]


def test_a_gradient_norm_past_the_threshold_skips_the_update(tmp_path, capsys):
    main(flags(tmp_path, "--skip-grad-norm", 1e-6, "--log-params-norm"))
    steps = rows(tmp_path)
    assert all(row["skipped"] and row["lr"] == 0 for row in steps)
    assert len({row["params_norm"] for row in steps}) == 1
    assert "number of skipped iterations:   1 | number of nan iterations:   0 |" in capsys.readouterr().out


def test_batch_size_ramps_up(tmp_path):
    argv = flags(tmp_path, "--rampup-batch-size", 4, 4, 8, "--train-samples", 30)
    del argv[argv.index("--train-iters") : argv.index("--train-iters") + 2]
    main(argv)
    assert [row["consumed_samples"] for row in rows(tmp_path)] == [4, 8, 16, 24]


def test_skip_train_only_evaluates(tmp_path):
    main(flags(tmp_path, "--eval-iters", 1))
    main(flags(tmp_path, "--eval-iters", 1, "--skip-train"))
    first, second = rows(tmp_path, "test_loss")
    assert first == second and len(rows(tmp_path)) == 6


def test_norms_and_expert_load(tmp_path, capsys):
    extra = "--log-layer-grad-norms --log-num-zeros-in-grad --num-experts 4 --moe-aux-loss-coeff 0.01"
    main(flags(tmp_path, *extra.split(), "--moe-per-layer-logging", "--train-iters", 3))
    row, out = rows(tmp_path)[-1], capsys.readouterr().out
    assert list(row["layer_grad_norms"]) == ["embedding", "positions", "layers.0", "layers.1", "final_norm"]
    assert math.hypot(*row["layer_grad_norms"].values()) == pytest.approx(row["grad_norm"], rel=1e-5)
    assert [sum(load) for load in row["expert_load"].values()] == pytest.approx([1, 1])
    assert f"load_balancing_loss: {row['load_balancing_loss']:.6E} |" in out and "expert load in layer 1" in out
    assert f"num zeros: {row['num_zeros']} |" in out


def test_a_non_finite_weight_is_named_and_the_restart_is_unharmed(tmp_path, before_step, unbroken):
    before_step(4, lambda engine: weight(engine, "layers.1.mlp.up.weight")[0, 0].fill_(math.nan))
    with pytest.raises(UserError, match=r"loss is nan at iteration 4.*is layers\.1: the weight layers.1.mlp.up.weight"):
        main(flags(tmp_path))
    assert saved(tmp_path) == [2]
    main(flags(tmp_path))
    assert curve(tmp_path) == unbroken


def test_an_overflow_from_finite_weights_names_the_first_layer_that_has_it(tmp_path, before_step):
    def inflate(engine):
        weight(engine, "layers.0.mlp.up.bias").fill_(1e30)
        weight(engine, "layers.0.mlp.down.weight").fill_(1e30)

    before_step(2, inflate)
    with pytest.raises(UserError, match=r"is layers\.0: its output.*--iteration 2.*--iterations-to-skip 2"):
        main(flags(tmp_path))


def test_a_nan_in_backward_names_the_layer_where_it_starts(tmp_path, before_step):
    def poison(module, inputs, step):
        output = yield from step
        value(output).register_hook(lambda grad: grad * math.nan)
        return output

    before_step(2, lambda engine: engine.model.units["layers.0"].register_forward_hook(poison))
    with pytest.raises(UserError, match=r"gradient norm is nan.*in backward is layers\.0"):
        main(flags(tmp_path))


def test_without_the_check_non_finite_steps_are_counted(tmp_path, before_step, capsys):
    before_step(6, lambda engine: weight(engine, "final_norm.weight").fill_(math.inf))
    with pytest.raises(UserError, match=r"Cannot save iteration 6.*final_norm.weight holds a NaN or an infinity"):
        main(flags(tmp_path, "--no-check-for-nan-in-loss-and-grad"))
    assert rows(tmp_path)[-1]["loss"] is None and saved(tmp_path) == [2, 4]
    assert capsys.readouterr().out.endswith("number of nan iterations:   1 |\n")


def test_fp16_skips_overflows_but_not_for_ever(tmp_path, before_step):
    main(flags(tmp_path / "good", "--fp16", "--hysteresis", 1, "--train-iters", 3))
    assert [(row["skipped"], row["loss_scale"]) for row in rows(tmp_path / "good")] == [
        (True, 2**n) for n in (31, 30, 29)
    ]

    def spoil(engine):
        weight(engine, "layers.0.mlp_norm.weight").fill_(math.nan)
        engine.weights_changed()

    before_step(1, spoil)
    with pytest.raises(UserError, match=r"at iteration 3.*layers\.0"):
        main(flags(tmp_path, "--fp16", "--hysteresis", 1, "--initial-loss-scale", 8, "--save-interval", 100))


def test_out_of_memory_suggests_flags_that_are_not_yet_set(tmp_path, before_step):
    before_step(1, lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="Out of memory") as caught:
        main(flags(tmp_path, "--recompute-activations"))
    assert "--micro-batch-size below 2" in str(caught.value) and "--recompute-granularity full" in str(caught.value)
    assert "--recompute-activations" not in str(caught.value) and "--zero-stage" not in str(caught.value)


def test_an_unwritable_metrics_file_is_refused(tmp_path):
    with pytest.raises(UserError, match=f"--metrics-file {re.escape(str(tmp_path))} cannot be written"):
        main([*TINY, "--metrics-file", str(tmp_path)])


def test_a_torn_metrics_row_does_not_spoil_the_next(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"iteration": 1, "lo')
    main(flags(tmp_path, "--train-iters", 3))
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1])["iteration"] == 1


def test_profile_and_manual_gc(tmp_path, before_step, monkeypatch):
    monkeypatch.chdir(tmp_path)
    collecting = []
    before_step(2, lambda _: collecting.append(gc.isenabled()))
    main([*TINY, "--profile", "--profile-step-start", "2", "--profile-step-end", "4", "--manual-gc"])
    events = json.loads(gzip.decompress((tmp_path / "torch_profile" / "rank-0.json.gz").read_bytes()))["traceEvents"]
    assert sum(event["name"] == "aten::_foreach_norm" for event in events) == 2  # the gradient norm, once a step
    assert collecting == [False] and gc.isenabled()


def test_own_datasets_and_recipe(tmp_path):
    argv = [word for word in flags(tmp_path, "--train-iters", 3) if word != "--mock-data"]
    recipe = Recipe(loss=lambda losses, normalisers, labels: 0 * losses + labels)
    train(argv, recipe=recipe, datasets=(torch.full((24, 9), 7), None, None))
    assert [row["loss"] for row in rows(tmp_path)] == [7, 7, 7]


def test_a_block_may_change_its_norms(tmp_path):
    class Tied(Block):
        def __init__(self, builder, layer):
            super().__init__(builder, layer)
            self.mlp_norm.weight = self.attention_norm.weight

    for block in (Block, Tied):
        train(flags(tmp_path / block.__name__, "--train-iters", 3), recipe=Recipe(block=block))
    plain, tied = ([row["loss"] for row in rows(tmp_path / name)] for name in ("Block", "Tied"))
    assert plain[0] == tied[0] and plain[-1] != tied[-1]


def test_a_resume_draws_no_initial_weights(tmp_path, monkeypatch):
    train(flags(tmp_path, "--exit-interval", 2))
    monkeypatch.setattr("megatron.parallel.store.initialise", None)
    train(flags(tmp_path))
    assert len(rows(tmp_path)) == 6
