"""--recompute-modules and --keep-attention-output: the results, what is stored, what runs again, and the overlap."""

import dataclasses
from itertools import pairwise

import pytest
import torch

from benchmarks.memory import on_meta
from megatron.errors import UserError
from megatron.spec.model import spec_of
from megatron.spec.sublayers import absent_modules
from megatron.tools.selfcheck.compare import (
    DELTA_NET,
    DOCUMENTS,
    LATENT,
    LLAMA,
    RATES,
    Case,
    build_engine,
    random_batches,
    run_engine,
)
from tests.parallel.events import record_step
from tests.parallel.exact import CP, EP, ETP, PP, SPLITS, TP, assemble
from tests.parallel.test_memory import leftovers
from tests.parallel.test_meta import Operators

MODULES = "--recompute-granularity selective --recompute-modules"
KEPT = "--recompute-granularity full --keep-attention-output"
MOE = "--num-experts 5 --moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01"
SHARED = "--moe-shared-expert-intermediate-size 11 --moe-shared-expert-gate"
PAIRS = "--pair-micro-batches on"
SEQ, BATCH = SPLITS["seq3"], SPLITS["batch2"]
DEEPSEEK = f"""{LLAMA} {LATENT} --qk-layernorm {MOE} {SHARED} --moe-layer-freq [0,1]
    {MODULES} mlp moe mla_up_proj layernorm"""


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (2, f"{TP} 2 --sequence-parallel --weight-split-count 2 {MODULES} mlp layernorm {BATCH}"),
        (2, f"{TP} 2 --activation-sharding hidden {LLAMA} {MODULES} mlp {PAIRS}"),
        (2, f"{EP} 2 {MOE} --moe-expert-capacity-factor 0.8 --zero-stage 3 {MODULES} moe {SEQ}"),
        (2, f"{EP} 2 {MOE} {SHARED} {MODULES} layernorm shared_experts moe_act {BATCH}"),
        (4, f"{TP} 2 {EP} 2 --sequence-parallel {DEEPSEEK} --mtp-num-layers 1 {SEQ} {PAIRS}"),
        (2, f"{TP} 2 {EP} 2 {ETP} 1 --sequence-parallel {DEEPSEEK} {BATCH}"),
        (2, f"{PP} 2 --pipeline-schedule zero-bubble {DEEPSEEK}"),
        (4, f"{CP} 4 {LATENT} --num-attention-heads 3 {MODULES} mla_up_proj core_attn {SEQ} {PAIRS}"),
        (2, f"{CP} 2 {DOCUMENTS} --softmax-type learnable {MODULES} core_attn {SEQ}"),
        (2, f"{CP} 2 {DELTA_NET} --layer-mixers GG {MODULES} gdn {SEQ}"),
        (2, f"{TP} 2 {DELTA_NET} --layer-mixers G* {MODULES} gdn_norm_out"),
        (2, f"{TP} 2 {KEPT} --recompute-num-layers 2 --softmax-type learnable {SEQ} {PAIRS}"),
        (2, f"{EP} 2 {LATENT} {MOE} --moe-expert-capacity-factor 0.8 --zero-stage 3 {KEPT} {BATCH}"),
    ],
)
def test_the_results_are_those_of_one_process(pool, world, flags):
    pool.assert_exact(Case(world, flags, steps=1))


def gradients(pool, case):
    return assemble([shard for outcome in pool.run(run_engine, case) for shard in outcome.shards["gradient"]])


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ("--attention-dropout 0.2 --hidden-dropout 0.1", "--fp64"),
        ("--fp8-format hybrid", "--bf16"),
    ],
)
def test_dropout_and_fp8_repeat(pool, flags, precision):
    plain = Case(2, f"{CP} 2 {LATENT} {MOE} {SHARED} --moe-layer-freq [0,1] {SEQ} {flags}", precision=precision)
    expected = gradients(pool, plain)
    for mode in (f"{MODULES} mlp moe mla_up_proj", f"{MODULES} core_attn shared_experts layernorm", KEPT):
        actual = gradients(pool, dataclasses.replace(plain, flags=f"{plain.flags} {mode}"))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-13)


def attention_calls(case, mesh):
    engine = build_engine(case, mesh)
    with Operators() as operators:
        engine.step(random_batches(case.config, 1), 0, RATES)
    return operators.calls["_scaled_dot_product_flash_attention_for_cpu"]


@pytest.mark.parametrize(("split", "once"), [("none", 2), ("seq2", 6)])
def test_attention_runs_once_where_its_output_is_kept(pool, split, once):
    def calls(flags):
        return pool.run(attention_calls, Case(1, f"{LATENT} {SPLITS[split]} {flags}"))[0]

    assert calls("") == calls(KEPT) == calls(f"{MODULES} mla_up_proj") == once
    assert calls("--recompute-granularity full") == 2 * once


@pytest.mark.parametrize(
    ("world", "flags", "streams"),
    [(1, f"{MODULES} mlp", 2), (4, f"{TP} 4 --sequence-parallel {MODULES} mlp layernorm", 1 / 4)],
)
def test_a_recomputed_mlp_stores_only_its_input(world, flags, streams):
    def stored(layers):
        mlps = f"--hybrid-layer-pattern={'-' * layers} --num-layers {layers} --normalization LayerNorm"
        return on_meta(world, f"--seq-length 1024 {mlps} {flags}").stored

    assert stored(2) - stored(1) == pytest.approx(streams * 1024 * 4096 * 2, rel=0.02)


@pytest.mark.parametrize("overlap", [BATCH, SPLITS["seq2"], f"{SPLITS['none']} {PAIRS}"])
@pytest.mark.parametrize(
    ("flags", "group"), [(f"{EP} 2 {MOE} {MODULES} moe", "ep"), (f"{TP} 2 --sequence-parallel {MODULES} mlp", "tp")]
)
def test_compute_hides_the_collectives_of_a_rerun(pool, flags, group, overlap):
    """A rerun's collective is one of a forward pass that follows one of backward's."""
    count = 3 if PAIRS in overlap else 1
    for flights in pool.run(record_step, Case(2, f"--num-layers 4 {flags} {overlap}", micro_batches=count)):
        own = [each for each in flights if each.launch.group == group]
        pairs = pairwise(own)
        reruns = [b for a, b in pairs if a.launch.backward and not (b.launch.backward or b.launch.paired_forward)]
        inner = [each for each in reruns if each.launch.unit in ("layers.1", "layers.2")]
        assert len(inner) == (6 if PAIRS in overlap else 4)
        assert [each.launch for each in inner[:4] if not each.under] == []


@pytest.mark.parametrize("flags", [f"{EP} 2 {DEEPSEEK} {SEQ}", f"{CP} 2 {KEPT}"])
def test_no_tensor_waits_for_the_garbage_collector(pool, flags):
    for found in pool.run(leftovers, Case(2, flags, steps=6, micro_batches=1)):
        live = [size for size, _ in found]
        assert min(live[-2:]) <= min(live[1:3]) + 64


def test_names_are_checked_against_the_kinds_of_sublayer():
    with pytest.raises(UserError, match=r"has no 'mlp,moe'.* gdn_norm_out layernorm mla_up_proj mlp "):
        spec_of(Case(1, f"{MODULES} mlp,moe").config)
    config = Case(1, f"{MODULES} MLP moe_act mhc").config
    assert config.parallel.recomputes("mlp") and not config.parallel.recomputes_norms
    (line,) = absent_modules(config, spec_of(config).sublayers)
    assert line.startswith("Ignored in --recompute-modules: moe_act mhc.")


def test_moe_layer_recompute_adds_to_the_list():
    flags = Case(1, f"{MOE} --moe-layer-recompute --recompute-modules layernorm").config.parallel
    assert (flags.recompute_granularity, flags.recompute_modules) == ("selective", ("layernorm", "moe"))
