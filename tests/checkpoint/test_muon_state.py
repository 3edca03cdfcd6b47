"""Muon's state moves between layouts, comes from Megatron, and is taken for no other optimizer's."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron.errors import UserError
from megatron.tools.selfcheck.compare import FAMILIES
from tests.checkpoint.runs import ANY_LAYOUT, GPT, NO_DROPOUT, assert_same, curve, keeping, tensors, train
from tests.checkpoint.test_megatron import common, random_weights, unstacked
from tests.checkpoint.test_resume import MOE, SPARSE, TP2

MUON = "--optimizer muon"
STAGES = "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout"


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("--swiglu --ffn-hidden-size 20", [(2, TP2), (2, "--optimizer dist_muon --zero-stage 3"), (1, "")]),
        pytest.param(MOE, SPARSE, marks=pytest.mark.slow),
        pytest.param(
            f"{FAMILIES['DeepSeek-V3']} --ffn-hidden-size 20",
            [(2, TP2), (4, f"{STAGES} Et|t|m|L --zero-stage 3"), (2, f"{STAGES} E|ttmL"), (1, "")],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dense", "moe", "predicting"],
)
def test_a_resume_in_another_layout_continues_the_curve(on_ranks, tmp_path, model, layouts):
    flags = (GPT, ANY_LAYOUT, MUON, model, NO_DROPOUT, f"--fp64 --train-iters {len(layouts)}")
    on_ranks(1, train, *flags, *keeping(tmp_path / "whole", 1))
    for step, (world, layout) in enumerate(layouts, 1):
        on_ranks(world, train, *flags, layout, *keeping(tmp_path / "moved"), "--exit-interval 1")
        assert curve(tmp_path / "moved")[-1] == pytest.approx(curve(tmp_path / "whole")[step - 1], rel=1e-9), layout
        assert_same(tensors(tmp_path / "moved", step), tensors(tmp_path / "whole", step), 1e-9)
    state = tensors(tmp_path / "moved")
    for name, kinds in {
        "layers.0.attention.out.weight": {"momentum"},
        "embedding.weight": {"exp_avg", "exp_avg_sq"},
    }.items():
        assert {kind for kind, each in state if each == name} == {"weight", *kinds}


@pytest.mark.parametrize(("saved", "wanted"), [("muon", "adam"), ("muon", "sgd"), ("adam", "muon")])
def test_another_optimizer_does_not_resume(tmp_path, saved, wanted):
    train(GPT, "--optimizer", saved, *keeping(tmp_path / "run"), "--exit-interval 1")
    with pytest.raises(UserError, match=f"trained with --optimizer {saved}, not {wanted}.*--no-load-optim"):
        train(GPT, "--optimizer", wanted, *keeping(tmp_path / "run"))
    train(GPT, "--optimizer", wanted, *keeping(tmp_path / "run"), "--no-load-optim --exit-interval 1")
    assert len(curve(tmp_path / "run")) == 2


def test_megatrons_momentum_is_read_beside_adams_moments(tmp_path):
    weights = random_weights(tmp_path / "shapes")
    theirs = unstacked(weights)

    def state(name, tensor, momentum):
        kinds = [momentum] if tensor.dim() > 1 and "embedding" not in name else ["exp_avg", "exp_avg_sq"]
        return [(kind, tensor * len(kind.removesuffix("_buffer"))) for kind in kinds]

    saved = {
        f"chained_{int(kind != 'momentum_buffer')}.optimizer.state.{kind}.{name}": values
        for name, tensor in theirs.items()
        for kind, values in state(name, tensor, "momentum_buffer")
    }
    dcp.save(theirs | saved, checkpoint_id=tmp_path / "run", no_dist=True)
    torch.save(common(optimizer="dist_muon"), tmp_path / "run/common.pt")
    wanted = {(kind, name): values for name, each in weights.items() for kind, values in state(name, each, "momentum")}
    assert_same(tensors(tmp_path / "run"), wanted | {("weight", name): each for name, each in weights.items()})
