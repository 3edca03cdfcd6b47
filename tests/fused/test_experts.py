"""The experts' kernels against their references, and the references against loops, under the interpreter."""

from functools import partial

import pytest
import torch

from domino import private
from domino.fp8 import Fp8Matmuls
from megatron.fused import activation, expert_reference, grouped, reference, router, sorting
from megatron.fused.expert_reference import ExpertKernels, Rule, count
from megatron.fused.grouped_linear import Grouped, GroupedFp8
from tests.fused.test_kernels import BF16, F16, F32, assert_close, compare, random

FUSED = ExpertKernels(multiply=grouped.multiply, add_products=grouped.add_products)
RULES = [
    Rule(3, "softmax", None, 1.0),
    Rule(1, "pre_softmax", None, 2.5),
    Rule(4, "pre_softmax", (3, 2, 2), 1.0),
    Rule(1, "sigmoid", None, 1.0),
    Rule(3, "sigmoid", (5, 2, 2), 2.5),
    Rule(15, "softmax", None, 1.0),
]


@pytest.mark.parametrize("tokens", [0, 70])
@pytest.mark.parametrize(
    ("rule", "biased"),
    [*((rule, rule.scores == "sigmoid") for rule in RULES), (RULES[0], True), (RULES[2], True)],
    ids=str,
)
def test_the_router(rule, biased, tokens):
    logits, bias = random(tokens, 15), random(15) / 4 if biased else None
    compare(*(lambda x, f=f: f(x, bias, rule)[1] for f in (router.route, expert_reference.route)), logits, dtype=F32)
    torch.testing.assert_close(*(f(logits, bias, rule)[::2] for f in (router.route, expert_reference.route)))


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("rule", [RULES[0], RULES[2]], ids=str)
def test_equal_or_broken_logits_still_give_different_experts(rule, value):
    choices, weights, counts = router.route(torch.full((2, 15), value), None, rule)
    assert choices.tolist() == [list(range(rule.topk))] * 2 and counts.sum() == 2 * rule.topk
    assert weights.isfinite().all() == (value == 0)


@pytest.mark.parametrize(("tokens", "multiple", "spare"), [(0, 1, 0), (0, 16, 48), (37, 1, 0), (1500, 16, 50)])
def test_sorting_and_moving(tokens, multiple, spare):
    choices = torch.randint(7, (tokens, 3), generator=torch.Generator().manual_seed(0))
    choices[choices == 3] = 6  # of the experts 2 to 4, one gets nothing
    counts = count(choices, 7)[2:5]
    rows = int(counts.sum()) + spare
    order, flat = sorting.sort(choices, 2, counts, rows, multiple), choices.flatten().tolist()
    sources = []
    for expert in (2, 3, 4):
        sources += [len(flat)] * (-len(sources) % multiple) + [i for i, each in enumerate(flat) if each == expert]
    assert order.sources.tolist() == sources + [len(flat)] * (rows - len(sources))
    torch.testing.assert_close(order, expert_reference.sort(choices, 2, counts, rows, multiple))
    for width, dtype in ((1, F32), (5 if tokens > 100 else 1030, BF16)):
        x, y = random(tokens, width, dtype=dtype), random(rows, width, dtype=dtype)
        found = sorting.gather(False, x, order), sorting.combine(y, order)
        exact = expert_reference.gather(x.double(), order), expert_reference.combine(y.double(), order)
        assert_close(found, exact, dtype)
        torch.testing.assert_close((exact[0] * y).sum(), (exact[1] * x).sum())  # each is the other's transpose


@pytest.mark.parametrize(("rows", "width", "dtype"), [(0, 4, F32), (3, 1030, F32), (5, 7, BF16)])
def test_the_weighted_activation(rows, width, dtype):
    kernel, options = partial(activation.activation, "quick_geglu", False), {"limit": 1.0, "offset": 1.0}
    definition = partial(expert_reference.weighted, partial(reference.quick_geglu, **options))
    inputs = random(rows, 2 * width, dtype=dtype), random(rows, 1)
    compare(lambda x, weights: kernel(x, weights=weights, **options), definition, *inputs, dtype=dtype)


def three_matmuls(matmuls, x, weight, bias, grad):
    into = torch.ones_like(weight, dtype=torch.promote_types(x.dtype, F32))
    (x, _), ready = matmuls.prepare_input(x, True), matmuls.prepare_grad(grad)
    matmuls.add_weight_grad(into, ready, x)
    return [matmuls.forward(x, weight, bias), matmuls.input_grad(ready, weight), into, matmuls.bias_grad(grad)]


@pytest.mark.parametrize(
    ("ends", "outs", "ins", "dtype"),
    [([0, 0], 3, 5, F32), ([0, 70, 70, 75], 67, 35, F32), ([130, 131, 131], 5, 133, BF16), ([9], 16, 16, F16)],
)
def test_grouped_matmuls(ends, outs, ins, dtype):
    shapes = (ends[-1], ins), (len(ends) * outs, ins), (len(ends) * outs,), (ends[-1], outs)
    inputs, ends = [random(*shape, dtype=dtype) for shape in shapes], torch.tensor(ends, dtype=torch.int32)
    exact = three_matmuls(Grouped(ends, ExpertKernels()), *(each.double() for each in inputs))
    found = three_matmuls(Grouped(ends, FUSED), *inputs)
    assert_close(found[:2], exact[:2], dtype)
    assert_close(found[2:], exact[2:], F32)  # gradients are never rounded to the operands' type


@pytest.mark.parametrize("kernels", [FUSED, ExpertKernels()])
def test_a_chunk_of_each_experts_outputs(kernels):
    ends, chunk = torch.tensor([3, 3, 75], dtype=torch.int32), slice(2, 7)
    x, weight, grad = random(75, 20), random(3 * 9, 20), torch.zeros(75, 9)
    grad[:, chunk] = random(75, 5)
    out, *grads, _ = three_matmuls(Grouped(ends, ExpertKernels()), x, weight, None, grad)
    matmuls, into = Grouped(ends, kernels, chunk), torch.ones_like(weight)
    matmuls.add_weight_grad(into, grad[:, chunk], x)
    found = [matmuls.forward(x, weight, None), matmuls.input_grad(grad[:, chunk], weight), into]
    assert_close(found, [out[:, chunk], *grads], F32)


@pytest.mark.parametrize(("tokens", "outs", "ins"), [(150, 7, 20), (5, 9 * 128 + 1, 130)])
def test_a_dense_fp8_weight_gradient_is_added_with_no_temporary(tokens, outs, ins, monkeypatch):
    """The second case has more tiles than one band."""
    x, grad, start = random(tokens, ins), random(tokens, outs), random(outs, ins)
    Fp8Matmuls().add_weight_grad(expected := start.clone(), grad, x)
    monkeypatch.delattr(private, "scaled_mm")
    Fp8Matmuls(add_product=grouped.add_fp8_product).add_weight_grad(found := start.clone(), grad, x)
    assert_close([found], [expected], F32)


def test_grouped_fp8():
    ends = torch.tensor([16, 16, 176], dtype=torch.int32)
    inputs = [random(*shape) for shape in ((176, 20), (3 * 7, 20), (3 * 7,), (176, 7))]
    found, expected = (three_matmuls(GroupedFp8(ends, k, Fp8Matmuls()), *inputs) for k in (FUSED, ExpertKernels()))
    assert_close(found, expected, F32)
    for rounded, exact in zip(found[:3], three_matmuls(Grouped(ends, ExpertKernels()), *inputs)):
        assert 0.01 < (rounded - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("groups", [None, (4, 2, 2)])
def test_of_equal_logits_both_routers_choose_the_first(groups):
    logits = torch.randint(3, (20, 32), generator=torch.Generator().manual_seed(0)).float()
    rule = Rule(3, "softmax", groups, 1.0)
    found, expected = (each.route(logits, None, rule)[0] for each in (router, expert_reference))
    assert torch.equal(found, expected)
