"""FP8 matmuls on CPU, held to the rules of the GPU's kernel."""

import weakref
from collections import Counter

import pytest
import torch

from domino import private
from domino.fp8 import ALIGNMENT, E4M3, E5M2, Fp8Matmuls, quantise
from domino.linear import Affine, Operand, linears


@pytest.fixture(autouse=True)
def products_seen(monkeypatch):
    """The CPU's kernel takes any layout and size, so the GPU's checks are made here."""
    scaled_mm, seen = private.scaled_mm, []

    def checked(a, b, scale_a, scale_b, **options):
        assert a.is_contiguous() and b.t().is_contiguous()
        assert a.shape[1] % 16 == b.shape[1] % 16 == 0
        assert scale_a.dtype == scale_b.dtype == torch.float32 and scale_a.numel() == scale_b.numel() == 1
        seen.append((a.dtype, b.dtype))
        return scaled_mm(a, b, scale_a, scale_b, **options)

    monkeypatch.setattr(private, "scaled_mm", checked)
    return seen


def layer(tokens, inputs, outputs, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, inputs), (outputs, inputs), (outputs,), (tokens, outputs)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def run(matmuls, x, weight, bias, grad, rows=None):
    x, weight.grad = x.detach().requires_grad_(), None
    (out,) = linears(Operand(x), [Affine(weight, bias, rows)], matmuls=matmuls)
    out.backward(grad)
    return [out, x.grad, weight.grad]


def rounded(x, dtype):
    scale = x.abs().max() / torch.finfo(dtype).max
    return (x / scale).to(dtype).float() * scale


@pytest.mark.parametrize("format, grad_dtype", [("e4m3", E4M3), ("hybrid", E5M2)])
@pytest.mark.parametrize("sizes", [(32, 48, 16), (13, 40, 23), (1, 1, 1)])
def test_each_product_is_the_exact_product_of_the_rounded_matrices(format, grad_dtype, sizes, products_seen):
    x, weight, bias, grad = layer(*sizes)
    found = run(Fp8Matmuls(format), x, weight, bias, grad)
    x8, weight8, grad8 = rounded(x, E4M3), rounded(weight, E4M3), rounded(grad, grad_dtype)
    torch.testing.assert_close(found, [x8 @ weight8.T + bias, grad8 @ weight8, grad8.T @ x8], rtol=1e-5, atol=1e-5)
    assert products_seen == [(E4M3, E4M3), (grad_dtype, E4M3), (grad_dtype, E4M3)]
    assert found[0].is_contiguous() and found[1].is_contiguous()


@pytest.mark.parametrize("dtype, size", [(torch.bfloat16, 1e-12), (torch.bfloat16, 1e12), (torch.float16, 1.0)])
def test_results_stay_within_the_formats_precision_at_any_magnitude(dtype, size):
    x, weight, _, grad = layer(40, 32, 24, dtype)
    x = x * size
    found = run(Fp8Matmuls(), x, weight, None, grad)
    x, weight, grad = (t.double() for t in (x, weight, grad))
    for ours, exact in zip(found, [x @ weight.T, grad @ weight, grad.T @ x]):
        assert ours.dtype == dtype
        assert 0.005 < (ours - exact).norm() / exact.norm() < 0.08


def test_zeros_stay_zero_and_an_overflow_stays_visible():
    x, weight, _, grad = layer(16, 16, 16)
    assert all(t.count_nonzero() == 0 for t in run(Fp8Matmuls(), x, weight, None, grad * 0)[1:])
    grad.detach()[3, 5] = torch.inf
    assert not any(t.isfinite().all() for t in run(Fp8Matmuls(), x, weight, None, grad)[1:])


@pytest.mark.parametrize("sizes", [(0, 16, 16), (4, 0, 16), (4, 16, 0)])
def test_an_expert_without_tokens_and_a_rank_without_heads(sizes):
    x, weight, bias, grad = layer(*sizes)
    found = run(Fp8Matmuls(), x, weight, bias, grad)
    torch.testing.assert_close(found, [x @ weight.T + bias, grad @ weight, grad.T @ x])


def test_a_weight_is_quantised_once_for_all_slices_until_it_changes():
    x, weight, _, grad = layer(10, 32, 48)
    shapes = []
    matmuls = Fp8Matmuls(quantise=lambda t, into: shapes.append(t.shape) or quantise(t, into))
    halves = slice(0, 24), slice(24, 48)
    outs = [run(matmuls, part, weight, None, grad[:5, :24], rows)[0] for part in x.chunk(2) for rows in halves]
    assert Counter(shapes) == {(24, 32): 2, (5, 32): 4, (5, 24): 4}  # each half, and each call's input and gradient
    assert not torch.equal(outs[0], outs[1])
    weight.data.mul_(2)
    matmuls.forget()
    torch.testing.assert_close(run(matmuls, x[:5], weight, None, grad[:5, :24], halves[0])[0], 2 * outs[0])


def test_capacity_drops_the_oldest_weight():
    x, *weights = torch.randn(4, 16, 16).unbind()
    count = []
    matmuls = Fp8Matmuls(capacity=2, quantise=lambda t, into: count.append(t is not x) or quantise(t, into))
    for index in (0, 1, 0, 1, 2, 1, 0):
        matmuls.forward(x, weights[index], None)
    assert sum(count) == 4


def test_no_temporary_copy_outlives_its_pass():
    """A CUDA graph would otherwise read a copy that lies in another graph's memory."""
    weight = layer(16, 16, 16)[1]
    for capacity, kept in ((2, False), (None, True)):
        matmuls = Fp8Matmuls(capacity=capacity)
        copy = weakref.ref(matmuls.weight(weight, by_row=True).by_row)
        matmuls.pass_ended()
        assert (copy() is not None) == kept


def test_copies_lie_in_the_reserved_memory_while_it_lasts():
    x, weight, _, grad = layer(10, 40, 50)
    matmuls, chunks = Fp8Matmuls(), [slice(0, 17), slice(17, 34), slice(34, 50)]
    matmuls.reserve([weight.shape], x.device, len(chunks))
    for rows in (*chunks, slice(0, 50)):
        found, expected = (run(each, x, weight, None, grad[:, rows], rows) for each in (matmuls, Fp8Matmuls()))
        assert all(map(torch.equal, found, expected))
    pieces = [each for rows in chunks for each in matmuls.weight(weight[rows], by_row=True)[:3]]
    assert len({each.untyped_storage().data_ptr() for each in pieces}) == 1
    assert {each.storage_offset() * each.itemsize % ALIGNMENT for each in pieces} == {0}


def test_nothing_is_read_back_from_the_device():
    x, weight, bias, grad = layer(13, 32, 48, torch.bfloat16, "meta")
    assert [t.shape for t in run(Fp8Matmuls(), x, weight, bias, grad)] == [grad.shape, x.shape, weight.shape]
