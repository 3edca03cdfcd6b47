"""A resumed run is the unbroken run, in the same layout or any other."""

import pytest
import torch

from megatron.checkpoint import open_checkpoint
from megatron.errors import UserError
from megatron.tools.selfcheck.compare import DELTA_NET, MAMBA
from tests.checkpoint.runs import (
    ANY_LAYOUT,
    GPT,
    LLAMA_STYLE,
    NO_DROPOUT,
    RUN,
    assert_same,
    curve,
    keeping,
    rows,
    tensors,
    train,
)

TP2 = "--tensor-model-parallel-size 2"
FP16 = "--fp16 --initial-loss-scale 1048576 --loss-scale-window 2 --train-iters 8"
MOE = (
    f"{LLAMA_STYLE} --num-layers 4 --num-experts 3 --moe-aux-loss-coeff 0.1 --moe-shared-expert-intermediate-size 8 "
    f"--moe-router-score-function sigmoid --moe-router-enable-expert-bias {ANY_LAYOUT}"
)


@pytest.mark.parametrize("extra", ["", "--bf16", FP16, "--optimizer sgd", "--async-save --use-distributed-optimizer"])
def test_resuming_is_bit_identical_with_dropout(on_ranks, tmp_path, extra):
    flags = (GPT, "" if "--async-save" in extra else TP2, "--deterministic-mode", extra)
    on_ranks(2, train, *flags, *keeping(tmp_path / "whole"))
    for _ in range(3 if extra == FP16 else 2):
        on_ranks(2, train, *flags, *keeping(tmp_path / "broken"), "--exit-interval 3")
    assert str(curve(tmp_path / "broken")) == str(curve(tmp_path / "whole"))  # as text, since an overflow is NaN
    assert_same(tensors(tmp_path / "broken"), tensors(tmp_path / "whole"))
    broken, whole = (open_checkpoint(str(tmp_path / name)).counters for name in ("broken", "whole"))
    assert broken == whole
    if extra == FP16:
        scales = {open_checkpoint(str(tmp_path / "whole"), n).counters["loss_scale"]["scale"] for n in (2, 4, 6, 8)}
        assert 0 < whole["steps"] < 8 and len(scales) > 1, "steps must have overflowed, and the scale moved"


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("--hybrid-layer-pattern MG-C --num-layers 4",) * 2,
        ("--layer-mixers G*", "--experimental-attention-variant gdn --linear-attention-freq 2"),
    ],
)
def test_a_hybrid_model_resumes_in_another_layout_and_spelling(on_ranks, tmp_path, first, later):
    flags = GPT, NO_DROPOUT, DELTA_NET, MAMBA, "--fp64 --micro-batch-size 2 --global-batch-size 4 --train-iters 2"
    on_ranks(2, train, *flags, first, TP2, *keeping(tmp_path / "whole"))
    on_ranks(2, train, *flags, first, TP2, *keeping(tmp_path / "broken"), "--exit-interval 1")
    on_ranks(2, train, *flags, later, "--zero-stage 3", *keeping(tmp_path / "broken"))
    assert_same(tensors(tmp_path / "broken"), tensors(tmp_path / "whole"), 1e-9)


# Each layout takes one step from the checkpoint of the one before it.
DENSE = [
    (2, TP2),
    (3, "--tensor-model-parallel-size 3 --no-fused-qkv"),
    (3, ANY_LAYOUT),
    (2, "--context-parallel-size 2"),
    (2, f"{TP2} --sequence-parallel"),
    (3, f"{ANY_LAYOUT} --zero-stage 1"),
    (2, f"{TP2} --activation-sharding hidden"),
    (2, "--zero-stage 2 --async-save"),
    (4, f"{TP2} --context-parallel-size 2"),
    (3, f"{ANY_LAYOUT} --zero-stage 3"),
    (4, f"{ANY_LAYOUT} --spmd-2d-sharding 2"),
    (2, "--pipeline-model-parallel-size 2"),
    (2, "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout E||tt|L"),
    (3, f"{ANY_LAYOUT} --pipeline-model-parallel-size 3 --account-for-loss-in-pipeline-split"),
    (1, ""),
]
SPARSE = [
    (2, "--expert-model-parallel-size 2"),
    (3, "--pipeline-model-parallel-size 3"),
    (3, "--expert-model-parallel-size 3 --zero-stage 3"),
    (4, "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 --expert-model-parallel-size 2"),
    (2, f"{TP2} --sequence-parallel --expert-model-parallel-size 2 --expert-tensor-parallel-size 1"),
    (4, f"{TP2} --expert-model-parallel-size 2 --zero-stage 1"),
    (4, f"{TP2} --expert-model-parallel-size 2 --expert-tensor-parallel-size 1 --zero-stage 3"),
    (1, ""),
]


@pytest.mark.parametrize(
    ("model", "layouts"), [("", DENSE), (LLAMA_STYLE, DENSE), (MOE, SPARSE)], ids=["gpt", "llama", "moe"]
)
def test_a_checkpoint_moves_from_layout_to_layout(on_ranks, tmp_path, model, layouts):
    flags = (GPT, model, NO_DROPOUT, f"--fp64 --train-iters {len(layouts)}")
    on_ranks(1, train, *flags, *keeping(tmp_path / "whole", 1))
    for step, (world, layout) in enumerate(layouts, 1):
        on_ranks(world, train, *flags, layout, *keeping(tmp_path / "moved"), "--exit-interval 1")
        assert curve(tmp_path / "moved")[-1] == pytest.approx(curve(tmp_path / "whole")[step - 1], rel=1e-9), layout
        assert_same(tensors(tmp_path / "moved", step), tensors(tmp_path / "whole", step), 1e-9)


@pytest.fixture
def half(tmp_path):
    """The folder of a run that stopped at iteration 2 of 4."""
    train(GPT, *keeping(tmp_path / "run"), "--exit-interval 2")
    return tmp_path / "run"


def weights(folder, step=None):
    return {key: tensor for key, tensor in tensors(folder, step).items() if key[0] == "weight"}


def test_finetune_takes_the_weights_alone(half, tmp_path):
    new = tmp_path / "new"
    train(GPT, *keeping(new, 1), "--load", half, "--finetune --exit-interval 1 --seed 3")
    assert_same(weights(new), weights(half))  # the first update of a warmup is at rate 0
    source = open_checkpoint(str(new))
    assert (source.progress["iteration"], source.progress["consumed_train_samples"], source.counters["steps"]) == (
        1,
        12,
        1,
    )
    assert source.run_id != open_checkpoint(str(half)).run_id


def test_pretrained_checkpoint_counts_only_until_the_run_has_saved(half, tmp_path):
    for _ in range(2):
        train(GPT, *keeping(tmp_path / "new"), "--pretrained-checkpoint", half, "--exit-interval 2")
    train(GPT, *keeping(tmp_path / "whole"), "--load", half, "--finetune")
    assert curve(tmp_path / "new") == curve(tmp_path / "whole")
    with pytest.raises(UserError, match=r"--pretrained-checkpoint .* holds no checkpoint"):
        train(GPT, "--pretrained-checkpoint", tmp_path / "nothing")


def test_bf16_weights_alone_also_set_the_master_copies(tmp_path):
    fast = (GPT, NO_DROPOUT, "--bf16 --lr 0.03 --train-iters 30")
    train(*fast, *keeping(tmp_path / "run", 30))
    train(*fast, "--lr 1e-4 --lr-warmup-iters 0 --exit-interval 2 --finetune --load", tmp_path / "run",
          "--metrics-file", tmp_path / "tuned")  # fmt: skip
    assert rows(tmp_path / "tuned")[1]["loss"] < curve(tmp_path / "run")[0][1] - 1


def test_use_checkpoint_args_supplies_model_and_tokenizer(tmp_path):
    model = (LLAMA_STYLE, "--norm-epsilon 0.01 --rotary-base 50 --hidden-dropout 0.2")
    train(GPT, *model, *keeping(tmp_path / "whole"))
    train(GPT, *model, *keeping(tmp_path / "run"), "--exit-interval 2")
    train(RUN, *keeping(tmp_path / "run"), "--use-checkpoint-args")
    assert curve(tmp_path / "run") == curve(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--num-attention-heads 4 --finetune", "--num-attention-heads is 6 in the checkpoint and 4 here"),
        ("--num-layers 3 --use-checkpoint-args", "--num-layers is 2 in the checkpoint and 3 here"),
        ("--apply-layernorm-1p", "--apply-layernorm-1p is off in the checkpoint and on here"),
        ("--norm-epsilon 0.1", "--norm-epsilon is 1e-05 in the checkpoint and 0.1 here.*--finetune"),
        ("--optimizer sgd", "--optimizer adam, not sgd.*--no-load-optim"),
        ("--lr 0.02", "--lr is 0.01 in the checkpoint and 0.02 here.*--override-opt-param-scheduler"),
        ("--seed 1", "sample order.*--seed.*--allow-data-change"),
        ("--vocab-size 70", "56 embedding rows, but the tokenizer has 70.*--extend-vocab"),
        ("--padded-vocab-size 52", "would cut the 56 embedding rows"),
        ("--ckpt-step 1", "--ckpt-step 1 is not in .* iterations 2"),
    ],
)
def test_flags_that_do_not_fit_are_refused(half, change, message):
    before = tensors(half)
    with pytest.raises(UserError, match=message):
        train(GPT, *keeping(half), change)
    assert_same(tensors(half), before)
    assert len(curve(half)) == 2


@pytest.mark.parametrize(
    ("flag", "peak"), [("--override-opt_param-scheduler", 0.04), ("--use-checkpoint-opt_param-scheduler", 0.01)]
)
def test_the_scheduler_flags_choose_the_rate_that_is_applied(half, flag, peak, capfd):
    train(GPT, *keeping(half, 1), "--lr 0.04", flag)
    assert any("schedule overrides" in line and "--lr" in line for line in capfd.readouterr().err.splitlines())
    before, after = (tensors(half, step) for step in (2, 3))
    name = "final_norm.bias"  # no weight decay, so the update is the rate times Adam's ratio
    ratio = after["exp_avg", name] / (1 - 0.9**3) / ((after["exp_avg_sq", name] / (1 - 0.999**3)).sqrt() + 1e-8)
    torch.testing.assert_close(
        before["weight", name] - after["weight", name], peak * 2 / 3 * ratio, rtol=1e-4, atol=1e-8
    )


def test_without_optimizer_state_the_position_stays_and_warmup_restarts(tmp_path):
    run = tmp_path / "run"
    train(GPT, *keeping(run), "--exit-interval 2 --no-save-optim --no-save-rng")
    assert {kind for kind, _ in tensors(run)} == {"weight"}
    with pytest.raises(UserError, match=r"saved with --no-save-optim.*--no-load-optim"):
        train(GPT, *keeping(run))
    train(GPT, *keeping(run, 1), "--no-load-optim --no-load-rng --exit-interval 3")
    assert_same(weights(run, 3), weights(run, 2))
    source = open_checkpoint(str(run))
    assert (source.progress["consumed_train_samples"], source.counters["steps"]) == (36, 1)


def test_a_larger_tokenizer_gets_mean_rows_on_request(on_ranks, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    train(GPT, LLAMA_STYLE, *keeping(old))
    on_ranks(2, train, GPT, LLAMA_STYLE, TP2, *keeping(new), "--load", old, "--vocab-size 70 --extend-vocab --finetune",
             "--exit-interval 1")  # fmt: skip
    for name in ("embedding.weight", "output.weight"):
        before, after = (tensors(folder)["weight", name] for folder in (old, new))
        assert torch.equal(after[:50], before[:50])  # rows 50 to 55 were padding
        torch.testing.assert_close(after[50:], before[:50].mean(0).expand(22, -1))


def test_a_missing_checkpoint_in_save_is_a_first_start_or_exits(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="--exit-on-missing-checkpoint"):
        train(GPT, *keeping("runs/first"), "--exit-on-missing-checkpoint")
    train(GPT, "--load runs/first --save runs/first --save-interval 4")  # spelled like a name on the hub
    assert "holds no checkpoint; starting from random weights" in capfd.readouterr().err


def test_a_checkpoint_keeps_its_model_where_a_new_run_would_get_another(tmp_path):
    """Earlier releases gave the router no bias, and heeded --rotary-percent under YaRN."""
    model = f"{GPT} --num-experts 2 --kv-channels 8 --position-embedding-type yarn --rotary-percent 0.5"
    earlier = "--no-moe-router-bias --heed-rope-flags"
    train(model, earlier, *keeping(tmp_path / "whole"))
    train(model, earlier, *keeping(tmp_path / "parts"), "--exit-interval 2")
    train(model, *keeping(tmp_path / "parts"), "--verify-integrity")
    assert_same(tensors(tmp_path / "parts"), tensors(tmp_path / "whole"))
