"""Whole steps on two ranks with the kernels on, under Triton's interpreter, against the one-process oracle."""

import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from domino.group import Group
from megatron.fused import activation
from megatron.model.kernels import choose_kernels
from megatron.tools.selfcheck.compare import (
    CPU,
    FAMILIES,
    LLAMA,
    Case,
    build_engine,
    errors,
    random_batches,
    run_engine,
    run_oracle,
)
from megatron.tools.selfcheck.results import LIMITS, ROUNDED
from tests.fused.interpreter import interpreter, round_as_a_gpu_does
from tests.parallel.exact import CP, EP, ETP, PP, TP, Pool, assert_replicas_identical, heads

ON = "--fused-kernels on"
TINY = "--seq-length 5 --micro-batch-size 1 --input-split-dim seq"
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def pool():
    with Pool() as pool:
        yield pool


def run(case, mesh):
    """The outcome and the launches of each kernel. Another test covers the start-up check, which is slow here."""
    round_as_a_gpu_does()
    launches, launch = Counter(), interpreter.InterpretedFunction.run

    def counted(kernel, *arguments, **options):
        launches[kernel.fn.__name__] += 1
        return launch(kernel, *arguments, **options)

    with (
        mock.patch.object(interpreter.InterpretedFunction, "run", counted),
        mock.patch("megatron.model.kernel_check.mismatch", return_value=None),
    ):
        return run_engine(case, mesh), launches


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        (f"{TP} 2 {LLAMA} {heads(3, 1)} --qk-layernorm", "fp32"),
        (f"{TP} 2 --sequence-parallel --squared-relu --apply-layernorm-1p --fp32-residual-connection", "bf16"),
        pytest.param(f"{CP} 2 {LLAMA} {heads(1)} --zero-stage 3 --rotary-percent 0.5", "fp32", marks=SLOW),
        pytest.param(f"{TP} 2 {LLAMA} --recompute-granularity full --weight-split-count 2", "fp32", marks=SLOW),
        pytest.param(f"{TP} 2 --activation-sharding hidden --no-bias-gelu-fusion", "fp32", marks=SLOW),
        pytest.param(f"{TP} 2 --norm-placement both --fp32-residual-connection", "bf16", marks=SLOW),
        pytest.param(f"{TP} 2 --norm-placement post --fp32-residual-connection", "bf16", marks=SLOW),
        pytest.param(f"{CP} 2 {FAMILIES['DeepSeek-V3']}", "fp32", marks=SLOW),
        *(pytest.param(f"{TP} 2 {flags}", "fp32", marks=SLOW, id=name) for name, flags in FAMILIES.items()),
        pytest.param(f"{PP} 2 --recompute-activations --logits-chunk-size 67", "fp16", marks=SLOW),
        pytest.param(f"{TP} 2 --apply-residual-connection-post-layernorm --optimizer sgd", "fp32", marks=SLOW),
        (f"{TP} 2 --sequence-parallel {EP} 2 {ETP} 1 --num-experts 3 --swiglu --num-layers 1", "fp32"),
        pytest.param(f"{EP} 2 --num-experts 3 --zero-stage 1 --recompute-activations", "fp32", marks=SLOW),
        pytest.param(f"{TP} 2 --num-experts 3 --moe-expert-capacity-factor 0.7 {LLAMA}", "fp32", marks=SLOW),
    ],
)
def test_a_step_matches_one_process(pool, flags, precision):
    case = Case(2, f"{TINY} {ON} {flags}", steps=1, micro_batches=1, precision=ROUNDED[precision])
    outcomes, launches = zip(*pool.run(run, case))
    expected = run_oracle(case)
    for outcome in outcomes:
        assert max(errors(outcome, expected).values()) < LIMITS[precision]
    assert_replicas_identical([shard for outcome in outcomes for shard in outcome.shards["weight"]])
    wanted = {"_forward", "_backward", "_activate", "_merge", "_summarise"}
    split = "_join" if case.config.model.multi_latent_attention else "_split"
    if case.config.model.rope_kind:
        wanted.add(split)
    if "sgd" not in flags:
        wanted.add("_adamw")
    if "experts" in flags:
        wanted.update(["_route", "_route_back", "_sort", "_move", "_multiply", "_add_products"])
    assert set(sum(launches, Counter())) == wanted


def test_dropout_gives_the_references_gradients(pool):
    case = Case(2, f"{TINY} {TP} 2 --hidden-dropout 0.3", micro_batches=1, precision="")
    for (found, _), (expected, launches) in zip(
        pool.run(run, replace(case, flags=f"{case.flags} {ON}")), pool.run(run, case)
    ):
        assert not launches
        torch.testing.assert_close(
            *([s.tensor for s in each.shards["gradient"]] for each in (found, expected)), rtol=1e-4, atol=1e-6
        )


def test_fp8_scans_only_what_no_kernel_of_ours_wrote(pool):
    case = Case(1, f"{TINY} {LLAMA} --input-split-dim none --fp8-format hybrid", micro_batches=1, precision="")
    ((found, launches),), ((expected, _),) = (
        pool.run(run, replace(case, flags=f"{case.flags} {on}")) for on in (ON, "")
    )
    # Each of two layers has four weights, inputs and gradients. The weights and attention's output are scanned.
    assert (launches["_cast"], launches["_scan"]) == (2 * 12, 2 * 5)
    assert found.numbers["loss"] == pytest.approx(expected.numbers["loss"], rel=1e-3)
    ours, theirs = (torch.cat([s.tensor.flatten() for s in each.shards["gradient"]]) for each in (found, expected))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def copies_before_all_reduces(case, mesh):
    cloned, copied, clone, all_reduce = [], [], torch.Tensor.clone, Group.all_reduce

    def noted(group, x):
        if group.name == "tp" and mesh.link.backward:
            copied.append(any(x is each for each in cloned))
        return all_reduce(group, x)

    with mock.patch("megatron.model.kernel_check.mismatch", return_value=None):
        engine = build_engine(case, mesh)
    with (
        mock.patch.object(torch.Tensor, "clone", lambda x, **options: cloned.append(clone(x, **options)) or cloned[-1]),
        mock.patch.object(Group, "all_reduce", noted),
    ):
        engine.backward(random_batches(case.config, 1), 0)
    return copied


def test_backward_reduces_the_kernels_own_gradient_with_no_copy(pool):
    case = Case(2, f"{TINY} {TP} 2 {ON} --input-split-dim none", precision="")
    assert pool.run(copies_before_all_reduces, case)[0] == [False] * 4 + [True]  # the last is the embedding's


def notices(flags):
    case = Case(1, f"{ON} --hidden-dropout 0.1 --qk-layernorm {flags}", precision="")
    kernels = choose_kernels(case.config, CPU)
    return kernels.joins_spans, kernels.notices[1]


def test_start_up_compares_the_kernels():
    assert notices(f"{LLAMA} --bf16 --fp8-format hybrid") == (True, "Fused kernels: Triton's agree with PyTorch's.")


def test_without_triton_the_references_run_with_a_notice(monkeypatch):
    monkeypatch.setitem(sys.modules, "domino.fused.common", None)
    fused, line = notices("")
    assert not fused and "PyTorch's slower kernels run" in line and "need Triton 3.6 or later and a C compiler" in line


def broken_on_rank_1(case, mesh):
    right = activation.activation
    with mock.patch.object(activation, "activation", lambda *call: right(*call) * (1 + 1e-3 * dist.get_rank())):
        kernels = build_engine(case, mesh).builder.kernels
    return kernels.joins_spans, kernels.notices[1]


def test_a_kernel_that_is_wrong_on_one_rank_is_named_and_used_on_none(pool):
    for fused, line in pool.run(broken_on_rank_1, Case(2, ON, precision="")):
        assert not fused and "on rank 1, the kernel for the activation is off by 0.001" in line
