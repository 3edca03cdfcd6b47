"""`convert_checkpoint.py --average`."""

import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.pieces import Stored
from megatron.errors import UserError
from megatron.tools.convert_checkpoint import main as convert
from tests.checkpoint.runs import GPT, LLAMA_STYLE, assert_same, flip, keeping, names, rows, tensors, train, words

MODEL = f"{GPT} {LLAMA_STYLE}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("average") / "run"
    train(MODEL, *keeping(folder, 1))
    return folder


def at(run, *iterations):
    return [run / f"iter_{iteration:07d}" for iteration in iterations]


def mean_of(folders, kind="weight"):
    each = [{name: tensor for (k, name), tensor in tensors(folder).items() if k == kind} for folder in folders]
    return {("weight", name): torch.stack([one[name].double() for one in each]).mean(0).float() for name in each[0]}


@pytest.mark.parametrize("to", ["", "--to hf", "--to megatron"])
def test_the_mean_in_every_format(run, tmp_path, to):
    convert(words("--average", *at(run, 2, 3), run, "--save", tmp_path / "mean", to))
    assert_same(tensors(tmp_path / "mean"), mean_of(at(run, 2, 3, 4)), 2e-7)
    train(MODEL, "--load", tmp_path / "mean", "--metrics-file", tmp_path / "metrics", "--train-iters 2")
    assert [row["iteration"] for row in rows(tmp_path / "metrics")] == [1, 2]


def test_half_precision_in_other_formats_is_summed_in_fp32(run, tmp_path):
    for folder, form in zip(at(run, 2, 4), ("hf", "megatron")):
        convert(words("--load", folder, "--save", tmp_path / form, "--dtype bf16 --to", form))
    inputs = [tmp_path / "hf", tmp_path / "megatron"]
    convert(words("--average", *inputs, "--save", tmp_path / "mean"))
    assert_same(tensors(tmp_path / "mean"), mean_of(inputs))


def test_master_weights_are_taken_over_rounded_ones(reference, tmp_path):
    original = reference / "models/llama-2025-bf16/torch_dist"
    convert(words("--load", original, "--save", tmp_path / "copy", "--to native"))
    convert(words("--average", original, tmp_path / "copy", "--save", tmp_path / "mean"))
    assert_same(tensors(tmp_path / "mean"), mean_of([original], "master"))
    assert open_checkpoint(str(tmp_path / "mean")).progress is None


@pytest.mark.parametrize("to", ["native", "megatron"])
def test_few_tensors_are_held_at_a_time(run, tmp_path, monkeypatch, to):
    alive, counts, read = weakref.WeakValueDictionary(), [], Stored.read

    def watched(stored):
        tensor = read(stored)
        alive[id(tensor)] = tensor
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(Stored, "read", watched)
    monkeypatch.setattr("megatron.checkpoint.pieces.READERS", 1)
    convert(words("--average", *at(run, 1, 2, 3, 4), "--save", tmp_path / "mean", "--to", to))
    assert len(counts) > 80 and max(counts) <= 4


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("--num-layers 1", "--num-layers is 1"),
        ("--rotary-base 500", "--rotary-base is 500"),
        ("--vocab-size 60", "64 rows"),
        ("--vocab-size 51", "tokenizer has other tokens"),
    ],
)
def test_another_model_is_refused(run, tmp_path, other, message):
    train(MODEL, *keeping(tmp_path / "other", 4), other)
    with pytest.raises(UserError, match=f"other/iter_0000004 differs from the last.*{message}"):
        convert(words("--average", tmp_path / "other", run, "--save", tmp_path / "mean"))


def test_only_models_from_one_start_are_averaged(run, tmp_path):
    train(MODEL, *keeping(tmp_path / "tuned", 4), "--seed 2 --lr 0.002 --pretrained-checkpoint", run)
    train(MODEL, *keeping(tmp_path / "other", 4), "--seed 2")
    for name, folder in {"base": run, "tuned": tmp_path / "tuned", "other": tmp_path / "other"}.items():
        convert(words("--load", folder, "--save", tmp_path / f"{name}-hf", "--to hf"))
    convert(words("--average", tmp_path / "base-hf", tmp_path / "tuned-hf", "--save", tmp_path / "mean", "--to hf"))
    assert_same(tensors(tmp_path / "mean"), mean_of([run, tmp_path / "tuned"]), 2e-7)
    for other in ("other", "other-hf"):
        with pytest.raises(UserError, match="are unrelated"):
            convert(words("--average", tmp_path / other, run, "--save", tmp_path / "junk"))


@pytest.mark.parametrize(
    ("value", "flags", "message"),
    [
        (torch.nan, "--to native --load", "holds a NaN"),
        (-torch.inf, "--to megatron --load", "holds a NaN or an infinity"),
        (torch.nan, "--to hf --average {run}", "holds a NaN"),
        (-1e5, "--to hf --dtype fp16 --load", "reaches 100000"),
        (1e5, "--to megatron --dtype fp16 --load", "reaches 100000"),
    ],
)
def test_no_value_is_written_that_is_not_finite(run, tmp_path, value, flags, message):
    convert(words("--load", run, "--save", tmp_path / "odd", "--to hf"))
    weights = {key: each.clone() for key, each in load_file(tmp_path / "odd/model.safetensors").items()}
    weights["model.norm.weight"][3] = value
    save_file(weights, tmp_path / "odd/model.safetensors")
    with pytest.raises(UserError, match=f"final_norm.weight in .*odd {message}"):
        convert(words(flags.format(run=run), tmp_path / "odd", "--save", tmp_path / "out"))
    assert names(tmp_path) == ["odd"]


def test_bad_input(run, tmp_path):
    convert(words("--load", *at(run, 2), "--save", tmp_path / "damaged", "--to native"))
    flip(tmp_path / "damaged/iter_0000002/rank_00000.safetensors", -10)
    cases = [
        (("--average", run), "two or more"),
        (("--average", run, *at(run, 4)), "iter_0000004 twice"),
        (("--average", run, tmp_path / "absent"), "--average .*absent holds no checkpoint"),
        (("--average", tmp_path / "damaged", run), r"damaged/iter_0000002/rank_00000.safetensors is damaged[^.]*\."),
        (("--average", *at(run, 1, 2), "--load", run), "--load and --average"),
        (("--average", *at(run, 1, 2), "--dtype bf16"), "--dtype is for"),
        (("--to hf",), "Missing --load, or --average"),
        (("--load", run), "Missing --to"),
    ]
    for flags, message in cases:
        with pytest.raises(UserError, match=message):
            convert(words(*flags, "--save", tmp_path / "mean"))
    assert names(tmp_path) == ["damaged"]
