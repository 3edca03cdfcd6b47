"""Whole jobs with a user's own block, loss or dataset, and their checkpoints."""

from functools import partial

import pytest
import torch
from torch import nn

from megatron.api import Block, Recipe, UserError, train
from megatron.checkpoint.opening import open_existing
from megatron.tools import convert_checkpoint, generate
from tests.trainer.jobs import TINY, curve, flags, rows


class Stateful(Block):
    def __init__(self, builder, layer, scale=0.5):
        super().__init__(builder, layer)
        self.gate, self.scale, self.drop = nn.Parameter(torch.ones(16)), scale, nn.Dropout(0.5)
        self.fixed = nn.Parameter(torch.rand(3, 16).t(), requires_grad=False)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mask", torch.ones(2, dtype=torch.bool))
        self.register_buffer("scratch", torch.ones(1), persistent=False)

    def forward(self, x, context):
        self.calls = self.calls + self.training
        y = self.drop((yield from super().forward(x, context)) - x)
        return x + self.scale * self.gate * self.fixed[:, 0] * y * (1 + 0.01 * self.calls)


class Same(Block):
    pass


OWN = Recipe(Stateful)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    train(flags(folder), recipe=OWN)
    return folder


def weights(folder, step=None):
    return {name: stored.read() for name, stored in open_existing(str(folder), step).tensors["weight"].items()}


def from_step_2(run, folder, *more):
    return [*TINY, *map(str, ["--load", run / "save/iter_0000002", "--metrics-file", folder / "metrics.jsonl", *more])]


def test_buffers_and_random_numbers_survive_a_resume(run, tmp_path):
    train(from_step_2(run, tmp_path), recipe=OWN)
    assert curve(tmp_path) == {step: point for step, point in curve(run).items() if step > 2}
    first, last = weights(run / "save", 2), weights(run / "save")
    assert last["layers.1.calls"] == 3 * first["layers.1.calls"] > 0 and "layers.1.scratch" not in last
    assert torch.equal(first["layers.1.fixed"], last["layers.1.fixed"]) and last["layers.1.mask"].dtype == torch.bool


@pytest.mark.parametrize(
    ("recipe", "more", "words"),
    [
        (None, [], "the block Stateful, and this job has the stock block"),
        (None, ["--skip-train", "--eval-iters", 1], "the block Stateful"),
        (Recipe(partial(Stateful, scale=0.25)), [], r"this job has the block Stateful\(scale=0.25\)"),
    ],
)
def test_another_block_does_not_resume(run, tmp_path, recipe, more, words):
    with pytest.raises(UserError, match=f"{words}.*--allow-recipe-change"):
        train(from_step_2(run, tmp_path, *more), recipe=recipe)


@pytest.mark.parametrize("flag", ["--allow-recipe-change", "--finetune"])
def test_a_change_on_purpose_is_reported(run, tmp_path, capsys, flag):
    train(from_step_2(run, tmp_path, flag, "--exit-interval", 1), recipe=Recipe(loss=lambda losses, *_: losses))
    said = capsys.readouterr().err
    assert "the block Stateful, and this job has the stock block" in said and "has the loss <lambda>" in said
    assert "left behind: layers.*.calls, layers.*.fixed, layers.*.gate, layers.*.mask" in said


def test_the_tools_do_not_take_it_for_the_stock_model(run, tmp_path, capsys):
    load, save = ["--load", str(run / "save")], ["--save", str(tmp_path / "out")]
    for tool, more in [(generate, []), *((convert_checkpoint, [*save, "--to", to]) for to in ("hf", "megatron"))]:
        with pytest.raises(UserError, match=r"the block Stateful.*--allow-recipe-change"):
            tool.main([*load, *more])
    convert_checkpoint.main([*load, *save, "--to", "hf", "--allow-recipe-change"])
    assert "for the stock block, without layers.*.calls" in capsys.readouterr().err
    assert weights(tmp_path / "out").keys() == open_existing(load[1]).spec.weights.keys()


def test_an_average_keeps_the_block(run, tmp_path):
    steps = [run / "save" / f"iter_000000{step}" for step in (2, 4)]
    convert_checkpoint.main(["--average", *map(str, steps), "--save", str(tmp_path / "mean")])
    first, last, mean = map(weights, (*steps, tmp_path / "mean"))
    torch.testing.assert_close(mean["layers.0.gate"], (first["layers.0.gate"] + last["layers.0.gate"]) / 2)
    assert mean["layers.0.calls"] == last["layers.0.calls"]
    assert open_existing(str(tmp_path / "mean")).own_block == "Stateful"


def test_a_block_with_more_parameters_starts_from_stock_weights(tmp_path, capsys):
    train(flags(tmp_path, "--exit-interval", 2))
    with pytest.raises(UserError, match=r"did not train layers\.\*\.gate.*--finetune"):
        train(flags(tmp_path), recipe=OWN)
    still = "--lr", 0, "--exit-interval", 1
    train(flags(tmp_path / "tuned", "--pretrained-checkpoint", tmp_path / "save", *still), recipe=OWN)
    assert "initial values: layers.*.calls, layers.*.fixed, layers.*.gate, layers.*.mask" in capsys.readouterr().err
    stock, tuned = weights(tmp_path / "save"), weights(tmp_path / "tuned" / "save")
    torch.testing.assert_close({name: tuned[name] for name in stock}, stock, rtol=0, atol=0)
    assert tuned["layers.1.gate"].tolist() == [1] * 16


def test_evaluation_is_in_eval_mode_and_leaves_each_module_as_it_was():
    modes = []

    class Watched(Block):
        def __init__(self, builder, layer):
            super().__init__(builder, layer)
            self.teacher = nn.Dropout().eval()

        def forward(self, x, context):
            modes.append((torch.is_grad_enabled(), self.training, self.teacher.training))
            return super().forward(x, context)

    train([*TINY, "--train-iters", "3", "--eval-iters", "1", "--eval-interval", "1"], recipe=Recipe(Watched))
    assert set(modes) == {(True, True, False), (False, False, False)}


def test_packed_examples_have_the_loss_that_they_have_apart(tmp_path):
    def example(ids, **more):
        return {"tokens": ids + [0] * (8 - len(ids)), "labels": ids[::-1] + [-100] * (8 - len(ids)), **more}

    first, second = example([3, 1, 4]), example([1, 5, 9, 2])
    packed = {key: first[key][:3] + second[key][:5] for key in first} | {"cu_seqlens": [0, 3, 7]}
    job = [word for word in TINY if word != "--mock-data"] + ["--exit-interval", "1", "--fp64"]
    job += ["--attention-dropout", "0", "--hidden-dropout", "0", "--metrics-file", str(tmp_path / "metrics.jsonl")]
    train(job, datasets=([first, second] * 24, None, None))
    apart = rows(tmp_path)[-1]
    train([*job, "--dataloader-inter-document-masking"], datasets=([packed] * 48, None, None))
    for key in ("loss", "grad_norm"):
        assert rows(tmp_path)[-1][key] == pytest.approx(apart[key], rel=1e-12)


def with_forward(forward):
    return Recipe(type("Mine", (Block,), {"forward": forward}))


def yields_a_step(self, x, context):
    yield self.mlp(x, context)


def returns_a_step(self, x, context):
    return self.mlp((yield from self.attention(x, context)), context)


def freezes(self, x, context):
    self.mlp.requires_grad_(False)
    return Block.forward(self, x, context)


def hooks_late(self, x, context):
    if self.mlp.up.weight.any():  # only once start-up's trial is over
        self.mlp.up.register_forward_hook(print)
    return Block.forward(self, x, context)


def replaces_the_mlp(builder, layer):
    block = Same(builder, layer)
    block.mlp = nn.Linear(16, 16)
    return block


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (with_forward(lambda self, x, context: x + self.mlp(x, context)), "Mine.forward, in layers.0, .*`yield from`"),
        (with_forward(lambda self, x, context: self.mlp_norm(Block.forward(self, x, context))), "`yield from`"),
        (with_forward(yields_a_step), "yields a generator.*`yield from`"),
        (with_forward(returns_a_step), "returned a generator.*`yield from`"),
        (with_forward(lambda self, x, context: None), "returned a NoneType"),
        (with_forward(lambda self, x, context: x[None]), r"returned shape \[1, "),
        (with_forward(lambda self, x, context: self.mlp(x[None], context)), "A sublayer got shape"),
        (with_forward(lambda self, x: x), r"take `\(x, context\)`"),
        (with_forward(freezes), "layers.0.mlp.up.weight was made, frozen or unfrozen"),
        (with_forward(hooks_late), "hooks or patches layers.0.mlp.up"),
        (Recipe(replaces_the_mlp), "write the forward too"),
        (Recipe(lambda builder, layer: Block(builder, 0)), "Two tensors .* layers.0"),
        (Recipe(lambda builder, layer: None), "Return an nn.Module"),
        (Recipe(loss=lambda losses, *_: losses.mean()), "each token's loss"),
    ],
)
def test_a_slip_gets_a_message(recipe, words):
    with pytest.raises(UserError, match=words):
        train(TINY, recipe=recipe)
