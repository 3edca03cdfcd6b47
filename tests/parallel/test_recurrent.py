"""Recurrent sublayers, on real ranks, against the oracle's loop over tokens."""

import math
from unittest import mock

import pytest
import torch

from megatron.engine.step import Engine
from megatron.model.recurrent import base
from megatron.model.recurrent.mamba import Mamba
from megatron.tools.selfcheck.compare import (
    DELTA_NET,
    DOCUMENTS,
    LATENT,
    LLAMA,
    MAMBA,
    Case,
    copies,
    errors,
    run_engine,
    run_oracle,
)
from tests.parallel.exact import BOTH_SPLITS, CP, EP, PP, SPLITS, TOLERANCE, TP, assemble, crossed

LONG = "--seq-length 150 --max-position-embeddings 150 --micro-batch-size 2"  # a slice ends inside its second chunk
MODELS = {
    "DeltaNet": f"{DELTA_NET} --layer-mixers GG --linear-allow-neg-eigval --norm-placement post --recurrent-pre-norm",
    "Mamba, one group": f"{MAMBA} --hybrid-layer-pattern M-M --num-layers 3 --mamba-conv-kernel-dim 3",
    "Mamba, groups": f"{MAMBA} --mamba-num-heads 6 --mamba-num-groups 2 --layer-mixers *M --gated-norm-epsilon 0.01",
    "convolution": "--layer-mixers CC --hidden-size 25",
}
ALL = f"{LLAMA} {DELTA_NET} {MAMBA} --num-layers 3 --layer-mixers GMC"
LAYOUTS = [
    (2, f"{TP} 2 {DOCUMENTS}"),
    (2, f"{CP} 2 --zero-stage 3 {DOCUMENTS}"),
    (2, f"{TP} 2 --sequence-parallel --recompute-activations --optimizer muon"),
    (4, f"{TP} 4 --activation-sharding hidden"),
    (4, f"{TP} 2 {CP} 2 --zero-stage 1"),
    (2, f"{PP} 2 --recompute-granularity full {DOCUMENTS}"),
    (2, f"{TP} 2 --pair-micro-batches on --weight-split-count 2"),
]


@pytest.mark.parametrize(("world", "layout", "model", "split"), list(crossed(LAYOUTS, MODELS, BOTH_SPLITS)))
def test_each_matches_one_process(pool, world, layout, model, split):
    pool.assert_exact(Case(world, f"{MODELS[model]} {layout} {BOTH_SPLITS[split]}", steps=1))


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        pytest.param(2, f"{TP} 2 {LONG} {SPLITS['seq2']}", id="several chunks"),
        pytest.param(1, f"{LONG} {DOCUMENTS} {SPLITS['seq2']}", id="documents in several chunks"),
        pytest.param(1, f"--seq-length 4 {SPLITS['seq3']} {DOCUMENTS}", id="slices shorter than the history"),
        pytest.param(2, f"{CP} 2 --mamba-num-heads 1 {SPLITS['seq2']}", id="a rank without heads"),
        pytest.param(2, f"{TP} 2 --optimizer muon --mtp-num-layers 1 {LATENT} --layer-mixers +GC", id="Muon"),
    ],
)
def test_edges(pool, world, flags):
    pool.assert_exact(Case(world, f"{ALL} {flags}", steps=1, micro_batches=1))


def in_short_blocks(case, mesh):
    with (
        mock.patch.object(base, "CPU_BLOCK", 5),
        mock.patch.object(Mamba, "mix", autospec=True, side_effect=Mamba.mix) as mix,
    ):
        outcome = run_engine(case, mesh)
    return outcome, {call.args[1][0].shape[1] for call in mix.call_args_list}


def test_a_long_row_is_mixed_in_blocks(pool):
    case = Case(1, f"{ALL} {DOCUMENTS} --seq-length 12", steps=1, micro_batches=1)
    ((outcome, lengths),) = pool.run(in_short_blocks, case)
    assert max(errors(outcome, run_oracle(case)).values()) < TOLERANCE and lengths == {5, 2}


def test_a_pattern_with_stages_experts_and_predictions(pool):
    pattern = "--hybrid-layer-pattern M|*EG-/GE --num-layers 5 --num-experts 3 --moe-aux-loss-coeff 0.1"
    case = Case(4, f"{LLAMA} {DELTA_NET} {MAMBA} {pattern} {PP} 2 {EP} 2 {SPLITS['seq2']}", steps=1)
    assert case.config.parallel.pipeline_model_parallel_layout == "Et|ttttmL"
    assert "mtp_1 loss of step 1" in pool.assert_exact(case)[0].numbers


def initial_weights(case, mesh):
    return copies(Engine(case.config, mesh).state()["weight"])


def test_initial_values_fill_their_ranges_alike_in_every_layout(pool):
    flags = f"{ALL} --mamba-num-heads 64 --linear-num-value-heads 63"
    alone, cut = (
        assemble(shard for rank in pool.run(initial_weights, case) for shard in rank)
        for case in (Case(1, flags), Case(2, f"{flags} {TP} 2"))
    )
    assert [name for name in alone if not torch.equal(alone[name], cut[name])] == []
    steps = torch.nn.functional.softplus(alone["layers.1.mamba.dt_bias.weight"])
    for values, low, high in (
        (alone["layers.0.delta_net.a_log.weight"].exp(), 1, 16),
        (steps.log(), math.log(0.001), math.log(0.1)),
        (alone["layers.1.mamba.conv_x.weight"], -0.5, 0.5),
    ):
        assert low <= values.min() < low + (high - low) / 5 and high - (high - low) / 5 < values.max() <= high
