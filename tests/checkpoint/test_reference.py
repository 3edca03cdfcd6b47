"""From real Megatron's checkpoints and flags, our logits and training are Megatron's."""

import json
import math
import os

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.runs import logits, rows, tensors, train

LOGITS, LOSS, NORM = 5e-5, 1e-5, 1e-5
SPLITS = ("none", "batch", "seq")
DENSE = [(1, "--tensor-model-parallel-size 1")]
DENSE += [(2, f"--tensor-model-parallel-size 2 --input-split-dim {split}") for split in SPLITS]
SPARSE = [(ep, f"--expert-model-parallel-size {ep} --input-split-dim {split}") for ep in (1, 2) for split in SPLITS]
# Each model runs in every layout. Another format of one only changes how whole and cut weights are loaded.
FORMATS = [("gpt-2023", ""), ("llama-2025-bf16", ""), ("gpt", "--load torch_tp2"), ("llama", "--load torch_tp2")]
CHECKPOINTS = [
    *[(model, "", *layout) for model in ("gpt", "llama") for layout in DENSE],
    *[(*stored, *layout) for index, stored in enumerate(FORMATS) for layout in (DENSE[0], DENSE[2 + index % 2])],
    *[("moe", "", *layout) for layout in SPARSE],
]
# A variant runs in both kinds of slices, and with its experts on one rank and on two. Unsplit is the same code.
VARIANTS = [
    *[(False, number, *layout) for number in range(8) for layout in DENSE[2:]],
    *[(True, number, *SPARSE[index]) for number in range(6) for index in ((1, 5), (2, 4))[number % 2]],
]


def logits_and_training(folder, scratch, *extra):
    os.chdir(folder)
    flags = ((folder / "flags.txt").read_text(), *extra, "--data-cache-path", scratch / "cache")
    got = logits(load_file("logits.safetensors")["tokens"], *flags)
    train(*flags, "--metrics-file", scratch / "metrics.jsonl", "--save", scratch / "save", "--save-interval 10")
    return got


def assert_iterations(scratch, expected):
    got = rows(scratch / "metrics.jsonl")
    assert len(got) == len(expected)
    for row, wanted in zip(got, expected):
        assert row["loss"] == pytest.approx(wanted["lm_loss"], abs=LOSS, rel=0)
        assert row["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=NORM)
        for name in wanted.keys() & {"load_balancing_loss", "seq_load_balancing_loss", "z_loss"}:
            assert row[name] == pytest.approx(wanted[name], abs=LOSS, rel=0)


@pytest.mark.parametrize(("model", "load", "world", "layout"), CHECKPOINTS)
def test_logits_and_ten_iterations(reference, on_ranks, tmp_path, model, load, world, layout):
    folder = reference / "models" / model
    expected = json.loads((folder / "expected.json").read_text())
    for got in on_ranks(world, logits_and_training, folder, tmp_path, load, layout):
        torch.testing.assert_close(got, load_file(folder / "logits.safetensors")["logits"], atol=LOGITS, rtol=0)
    assert_iterations(tmp_path, expected["iterations"])
    valid = [row["valid_loss"] for row in rows(tmp_path / "metrics.jsonl", "valid_loss")]
    assert valid == pytest.approx(expected["validation_lm_loss"], abs=LOSS, rel=0)
    if model == "gpt-2023":  # its record has no final weights
        return
    weights = [tensor for (kind, _), tensor in tensors(tmp_path / "save").items() if kind == "weight"]
    norm = math.sqrt(sum(tensor.double().square().sum() for tensor in weights))
    assert norm == pytest.approx(expected["weights_l2_after"], rel=NORM)


@pytest.mark.parametrize(("sparse", "number", "world", "layout"), VARIANTS)
def test_variants(reference, on_ranks, tmp_path, sparse, number, world, layout):
    variants = [
        v for v in json.loads((reference / "models/variants.json").read_text()) if (v["model"] == "moe") == sparse
    ]
    assert len(variants) == (6 if sparse else 8), "a variant would go untested"
    variant = variants[number]
    extra = (variant["extra_flags"], layout, "--exit-interval 4")
    got = on_ranks(world, logits_and_training, reference / "models" / variant["model"], tmp_path, *extra)[0]
    digest = variant["logits"]
    torch.testing.assert_close(got[:, -1, :8], torch.tensor(digest["last_position_first_8"]), atol=LOGITS, rtol=0)
    assert got.double().square().sum().item() == pytest.approx(digest["sum_of_squares"], rel=NORM)
    assert_iterations(tmp_path, variant["iterations"])
