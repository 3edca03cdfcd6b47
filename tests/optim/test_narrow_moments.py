"""Adam's moments in bf16, against PyTorch's AdamW in float64."""

from functools import partial

import pytest
import torch

from megatron.fused import moments, reference
from megatron.fused.reference import AdamSettings, Span
from megatron.parallel.mesh import Mesh
from megatron.tools.selfcheck.compare import CPU, Case, build_engine, run_engine
from tests.optim.test_offload import NARROW
from tests.parallel.exact import TP, assemble, assert_replicas_identical

ADAMW = partial(reference.adamw, partial(moments.widening, reference.adam_kernel))


def errors_against_pytorch(steps=1000):
    """Gradients from 1e-9 to 1 fall tenfold after 100 steps, so the second moment must decay at a beta of 0.999."""
    generator, sizes = torch.Generator().manual_seed(0), torch.logspace(-9, 0, 512)
    span = Span(torch.zeros(512), torch.zeros(512), tuple(torch.zeros(2, 512, dtype=torch.bfloat16)), None)
    weight = torch.zeros(512, dtype=torch.float64, requires_grad=True)
    theirs = torch.optim.AdamW([weight], 1e-3, (0.9, 0.999), 1e-12, 0.1)
    for step in range(1, steps + 1):
        span.grad.copy_((torch.randn(512, generator=generator) + 0.5) * sizes * (1 if step <= 100 else 0.1))
        weight.grad = span.grad.double()
        theirs.step()
        ADAMW([span], AdamSettings(step, 1e-3, 0.9, 0.999, 0.1, 1e-12), torch.tensor(1.0), torch.tensor(0.0))
    second = span.moments[1] / theirs.state[weight]["exp_avg_sq"] - 1
    return second.abs().mean().item(), ((span.master - weight).norm() / weight.norm()).item()


def test_moments_follow_pytorch_s_where_rounding_to_nearest_stalls(monkeypatch):
    second, weights = errors_against_pytorch()
    assert second < 0.03 and weights < 0.01
    monkeypatch.setattr(moments, "dither", lambda step: 2**15)
    assert errors_against_pytorch()[0] > 1


def test_rounding_is_right_on_average_and_keeps_what_bf16_holds():
    values = torch.tensor([1e-30, -3.14159, 1.001, 0.0, 2.0, 1e30])
    rounded = torch.stack([moments.rounded(values.clone(), step) for step in range(1000)])
    assert torch.equal(rounded, rounded.bfloat16().float()) and (rounded[:, 3:5] == values[3:5]).all()
    torch.testing.assert_close(rounded.double().mean(0), values.double(), rtol=3e-5, atol=0)


@pytest.mark.parametrize(
    ("flags", "sizes"), [(NARROW, [2, 2]), ("--exp-avg-sq-dtype fp16", [4, 2]), ("--exp-avg-dtype bf16", [2, 4])]
)
def test_each_flag_stores_its_moment_in_16_bits(flags, sizes):
    case = Case(1, flags, precision="--bf16")
    state = build_engine(case, Mesh(case.config, CPU, alone=True)).optimizer.state()
    assert [shards[0].tensor.itemsize for shards in state.values()] == sizes


def test_layouts_round_alike(pool):
    one = Case(1, NARROW, steps=3)
    expected = assemble(run_engine(one, Mesh(one.config, CPU, alone=True)).shards["weight"])
    shards = [
        each for rank in pool.run(run_engine, Case(2, f"{NARROW} {TP} 2", steps=3)) for each in rank.shards["weight"]
    ]
    assert_replicas_identical(shards)
    torch.testing.assert_close(assemble(shards), expected, rtol=0, atol=1e-8)
