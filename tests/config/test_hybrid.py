"""The flags that choose a hybrid model's layers."""

from dataclasses import asdict

import pytest

from megatron.config import parse
from megatron.errors import UserError
from megatron.spec.model import spec_of
from megatron.tools.selfcheck.compare import DELTA_NET, MAMBA, SMALL, Case
from tests.config.test_effects import compared

GDN = "--experimental-attention-variant gdn"


def job(flags):
    return Case(1, f"{DELTA_NET} {MAMBA} {flags}").config


def kinds(config):
    return [[branch.sublayer.name.split(".")[2] for branch in layer.branches] for layer in spec_of(config).layers]


def test_megatrons_pattern_gives_one_sublayer_a_layer_and_their_number():
    spec = "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec --is-hybrid-model"
    flags = f"{SMALL.replace('--num-layers 2', '')} {MAMBA} {spec} --position-embedding-type none --num-experts 2"
    config = parse([*flags.split(), "--hybrid-override-pattern", "M*|-E/*E/*E"])
    assert kinds(config) == [["mamba"], ["attention"], ["mlp"], ["moe"], ["attention", "moe"], ["attention", "moe"]]


def test_the_three_spellings_of_one_model_are_no_difference():
    jobs = [job(f"{flags} --num-layers 4") for flags in ("--layer-mixers G*G*", f"{GDN} --linear-attention-freq 2")]
    jobs.append(job(f"{GDN} --linear-attention-freq [1,0]*2 --num-layers 4"))
    for other in jobs:
        assert [layer[0] for layer in kinds(other)] == ["delta_net", "attention"] * 2
        assert compared(jobs[0].model, jobs[0].moe, **asdict(other.model)) == ([], [])
    assert "G*G* with MLPs" in compared(jobs[0].model, jobs[0].moe, layer_mixers="*G*G")[0][0]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--hybrid-layer-pattern MD", "G for delta_net, M for mamba"),
        ("--hybrid-layer-pattern M-M", "--num-layers 3, which contradicts --num-layers 2"),
        ("--hybrid-layer-pattern ME", "must have an E if --num-experts is given, and only then"),
        ("--hybrid-layer-pattern M- --num-experts 2", "must have an E if --num-experts is given"),
        ("--hybrid-layer-pattern M-/M/*", "the same symbols must follow each /"),
        ("--hybrid-layer-pattern M-/-M", "one that mixes tokens and then - or E"),
        ("--hybrid-layer-pattern M+", r"write \+ for attention if --multi-latent-attention is given"),
        ("--layer-mixers MMM", "lists 3 layers, but --num-layers is 2"),
        (f"--layer-mixers MM {GDN}", "each choose the layers"),
        (GDN, "needs --linear-attention-freq"),
        ("--layer-mixers GG --linear-num-key-heads 4", "--linear-num-key-heads 4 must divide"),
        ("--layer-mixers GG --normalization LayerNorm", "give --normalization RMSNorm"),
        ("--layer-mixers MM --mamba-num-groups 2", "--mamba-num-groups 2 must divide Mamba's 5 heads"),
    ],
)
def test_a_slip_is_named(flags, named):
    with pytest.raises(UserError, match=named):
        job(flags)
