"""Attention across slices on CPU, against dense attention and finite differences."""

import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from domino.attention import AttentionMask, DocumentLimits, attend
from domino.attention import slices as attention
from domino.attention.check import check_attention, dense, random_documents, sliced
from domino.attention.tile_kernels import Cpu, Math, Scores
from domino.slices import Slice, split

CPU = torch.device("cpu")


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(attention, "CPU_EDGE", 5)


def qkv(rows, length, heads=4, groups=2, width=4, dtype=torch.float64, device=CPU):
    """Strided views of one tensor, as a fused projection gives them."""
    generator = torch.Generator().manual_seed(length)
    fused = torch.randn(rows, length, heads + 2 * groups, width, generator=generator).to(device, dtype)
    return fused.requires_grad_().split([heads, groups, groups], dim=2)


def with_gradients(out, inputs):
    grad = torch.randn(out.shape, dtype=out.dtype, generator=torch.Generator().manual_seed(0))
    return [out, *torch.autograd.grad(out, inputs, grad)]


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.operators = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.append(func)
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def test_the_dense_oracle_is_pytorchs_attention_under_the_mask_written_out():
    q, k, v = qkv(1, 5)
    visible = torch.tensor([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 1, 1]]).bool()
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), visible, enable_gqa=True)
    torch.testing.assert_close(dense(q, k, v, 1, torch.tensor([[0, 0, 0, 3, 3]])), expected.transpose(1, 2))


@pytest.mark.parametrize("backend", ["cpu", "math"])
def test_random_shapes_cuts_and_masks_match_dense_attention(backend, small_tiles):
    rng = random.Random(0)
    for case in range(120):
        rows, length, groups = rng.randint(1, 3), rng.randint(1, 26), rng.randint(1, 3)
        inputs = qkv(rows, length, groups * rng.choice([1, 2, 7]), groups, rng.choice([1, 3, 8]))
        cuts = [0, *sorted(rng.sample(range(1, length), rng.randint(0, min(3, length - 1)))), length]
        pieces = [Slice(i, len(cuts) - 1, range(rows), range(*ends)) for i, ends in enumerate(pairwise(cuts))]
        window = rng.choice([None, rng.randint(0, length)])
        documents = random_documents(rows, length, rng.choice([1, 4, 20]), torch.Generator().manual_seed(case))
        mask = window, rng.choice([None, documents])
        limits = rng.choice([None, DocumentLimits.of(documents)])
        found = with_gradients(sliced(*inputs, pieces, *mask, backend=backend, limits=limits), inputs)
        torch.testing.assert_close(found, with_gradients(dense(*inputs, *mask), inputs), rtol=0, atol=1e-12)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_larger_limits_change_no_bit(dropout, small_tiles):
    inputs, pieces = qkv(2, 31, dtype=torch.float32), split(2, 31, "seq")
    documents = (torch.arange(31) // 4 * 4).expand(2, 31)
    assert DocumentLimits.of(documents) == (16, 4)
    tight, loose = (
        with_gradients(sliced(*inputs, pieces, None, documents, dropout, limits=DocumentLimits(*limits)), inputs)
        for limits in ((16, 4), (64, 32))
    )
    torch.testing.assert_close(tight, loose, rtol=0, atol=0)


def test_tiles_follow_the_longest_document_without_reading_the_bounds():
    first_keys = torch.empty(1, 32768, dtype=torch.long, device="meta")
    mask = AttentionMask(split(1, 32768, "seq")[1], "meta", None, first_keys, DocumentLimits(128, 512))
    assert [len(band.tiles) for band in mask.bands((16384, 16384), 256)] == [3] * 64


def test_a_batch_slice_reads_its_own_rows_of_the_document_starts():
    q, k, v = qkv(5, 12)
    documents = random_documents(5, 12, 3, torch.Generator().manual_seed(0))
    outs = [
        attend(p.of(q), [p.of(k)], [p.of(v)], AttentionMask(p, CPU, None, documents)) for p in split(5, 12, "batch", 3)
    ]
    torch.testing.assert_close(torch.cat(outs), dense(q, k, v, None, documents), rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_every_type_passes_the_device_check(dtype, monkeypatch):
    monkeypatch.setattr(attention, "CPU_EDGE", 16)
    checks = list(check_attention(CPU, dtype, length=40, width=8))
    assert {check.name.split(",")[0] for check in checks} == {"cpu", "math"}
    assert [check for check in checks if not check.passed] == []


def test_the_device_check_catches_lost_keys_and_a_second_dropout_mask(monkeypatch):
    bands, backward = AttentionMask.bands, Math.backward
    monkeypatch.setattr(
        AttentionMask, "bands", lambda *args: [band._replace(tiles=band.tiles[:1]) for band in bands(*args)]
    )
    monkeypatch.setattr(Math, "backward", lambda *args: backward(*args[:8], torch.tensor(5)))
    failed = {check.name for check in check_attention(CPU, torch.float32, length=40, width=8) if not check.passed}
    assert "cpu, float32, causal, 3 slices" in failed
    assert "math, float32, causal, 1 slices, backward uses forward's dropout" in failed


@pytest.mark.parametrize("causal", [False, True])
def test_the_private_cpu_operator_agrees_with_the_public_fallback(causal):
    q, k, v = (x.detach() for x in qkv(2, 9))
    scores = Scores(0.3, 0.0, None, causal, None if causal else torch.randn(2, 1, 9, 9, dtype=torch.float64))
    private, public = (kernel.forward(q, k, v, scores) for kernel in (Cpu(), Math()))
    torch.testing.assert_close(private, public, rtol=0, atol=1e-12)
    # Not this tile's own output and log-sum-exp: backward must use what it is given.
    merged = torch.randn_like(q), public[1] + 1
    private, public = (kernel.backward(q.cos(), q, k, v, *merged, scores, None) for kernel in (Cpu(), Math()))
    torch.testing.assert_close(private, public, rtol=0, atol=1e-12)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("mask", [(None, None), (4, torch.tensor([[0, 0, 0, 3, 3, 3, 3, 3, 3, 3, 10]]))])
def test_gradients_with_dropout_match_finite_differences(count, mask, small_tiles):
    inputs = [x.detach().clone().requires_grad_() for x in qkv(1, 11, 2, 1, 2)]
    pieces = split(1, 11, "seq", count)
    assert torch.autograd.gradcheck(lambda *x: sliced(*x, pieces, *mask, 0.1, 7), inputs, atol=1e-8, fast_mode=True)


def test_dropout_drops_its_share_independently_in_every_tile(monkeypatch):
    monkeypatch.setattr(attention, "CPU_EDGE", 16)
    zeros, identity = torch.zeros(2, 64, 4, 64), torch.eye(64)[None, :, None].expand(2, 64, 2, 64)
    before = torch.get_rng_state()
    # With equal scores and V = I, the output is the matrix of weights itself.
    weights = sliced(zeros, zeros[:, :, :2], identity, split(2, 64, "seq"), dropout=0.25)
    assert torch.equal(before, torch.get_rng_state())
    kept = (weights * torch.arange(1, 65)[:, None, None] * 0.75).transpose(1, 2)
    torch.testing.assert_close(kept, kept.round())
    assert kept.triu(1).sum() == 0
    assert kept.sum() / (8 * 64 * 65 / 2) == pytest.approx(0.75, abs=0.015)
    tiles = kept[:, :, 32:, :32].round().unfold(2, 16, 16).unfold(3, 16, 16).reshape(-1, 256)
    assert len(tiles.unique(dim=0)) == len(tiles)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("window, mean", [(None, None), (100, None), (None, 200)])
def test_nothing_grows_faster_than_the_length(window, mean, dropout, monkeypatch):
    monkeypatch.setattr(attention, "CPU_EDGE", 64)
    length = 512
    inputs = qkv(1, length, 1, 1, 4, torch.float32)
    documents = mean and random_documents(1, length, mean, torch.Generator().manual_seed(0))
    saved = []
    with Allocations() as seen, torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        sliced(*inputs, split(1, length, "seq"), window, documents, dropout).sum().backward()
    assert seen.largest <= 3 * length * 4  # the fused input itself
    # Beside views of the inputs, backward keeps the outputs and one log-sum-exp a query.
    own = inputs[0].untyped_storage().data_ptr()
    assert sum(x.numel() for x in saved if x.untyped_storage().data_ptr() != own) == length * (4 + 1)


def test_documents_at_32k_allocate_nothing_larger_than_the_input():
    inputs = qkv(1, 32768, 1, 1, 4, torch.float32)
    documents = random_documents(1, 32768, 300, torch.Generator().manual_seed(0))
    with Allocations() as seen:
        out = sliced(*inputs, split(1, 32768, "seq"), None, documents)
        out.sum().backward()
    assert seen.largest <= 3 * 32768 * 4
    start = int(documents[0, 16384])  # this document crosses the cut
    assert start < 16384
    own = slice(start, start + int((documents == start).sum()))
    torch.testing.assert_close(out[:, own], dense(*(x[:, own] for x in inputs), None, None))


def test_a_window_at_32k_takes_tiles_in_proportion_to_the_length():
    piece = split(1, 32768, "seq")[1]
    bands = AttentionMask(piece, CPU, window=512).bands((16384, 16384), 256)
    assert [len(band.tiles) for band in bands] == [3] * 64


def test_one_plain_block_runs_the_same_operators_as_bare_attention():
    q, k, v = qkv(2, 16)
    mask = AttentionMask(split(2, 16, "none")[0], CPU, window=15, first_keys=torch.zeros(2, 16, dtype=torch.long))
    with Allocations() as ours:
        attend(q, [k], [v], mask).sum().backward()
    with Allocations() as bare:
        out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True)
        out.transpose(1, 2).sum().backward()
    assert len(ours.operators) <= len(bare.operators)


def test_a_rank_without_heads_still_sends_gradients_to_every_block():
    inputs = [torch.zeros(1, 4, 0, 8, requires_grad=True) for _ in range(5)]
    out = attend(inputs[0], inputs[1:3], inputs[3:], AttentionMask(split(1, 8, "seq")[1], CPU))
    assert [grad.shape for grad in torch.autograd.grad(out.sum(), inputs)] == [out.shape] * 5


def test_bad_calls_are_refused():
    q, k, v = qkv(1, 4)
    first, second = (AttentionMask(piece, CPU) for piece in split(1, 8, "seq"))
    with pytest.raises(ValueError, match=r"do not fit the slice at range\(4, 8\)"):
        attend(q, [k], [v], second)
    with pytest.raises(ValueError, match="less than 1"):
        attend(q, [k], [v], first, dropout=1.0)
    with pytest.raises(ValueError, match="choose from auto, flash"):
        attend(q, [k], [v], first, backend="quick")
    with pytest.raises(ValueError, match="pass None"):
        AttentionMask(split(1, 8, "none")[0], CPU, window=-1)
    with pytest.raises(ValueError, match="keep it on the host, or pass its DocumentLimits"):
        AttentionMask(split(1, 8, "none")[0], "meta", first_keys=torch.zeros(1, 8, device="meta"))


@pytest.mark.parametrize("backend", ["auto", "math"])
@pytest.mark.parametrize(
    ("count", "window", "value_width", "lse"), [(1, None, 3, False), (1, None, 5, True), (3, 4, 9, True)]
)
def test_a_scale_other_values_and_the_log_sum_exp(count, window, value_width, lse, backend):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 11, 4, 5), (2, 11, 2, 5), (2, 11, 2, value_width), (2, 11, 4, value_width), (2, 4, 11)
    q, k, v, *grads = (torch.randn(s, dtype=torch.float64, generator=generator, requires_grad=True) for s in shapes)
    behind = torch.arange(11)[:, None] - torch.arange(11)
    scores = 0.7 * torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2))
    scores = scores.masked_fill((behind < 0) | (behind > (window or 11)), -torch.inf)
    expected = [torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v.repeat_interleave(2, 2)), scores.logsumexp(3)]

    slices, results = split(2, 11, "seq", count), []
    for each in slices:
        blocks = ([part.of(x) for part in slices[: each.index + 1]] for x in (k, v))
        mask = AttentionMask(each, "cpu", window)
        results.append(attend(each.of(q), *blocks, mask, backend=backend, scale=0.7, return_lse=lse))
    found = [torch.cat(parts, dim) for parts, dim in zip(zip(*results) if lse else [results], (1, 2))]
    sides = [
        [*outs, *torch.autograd.grad(outs, (q, k, v), grads[: len(found)])] for outs in (found, expected[: len(found)])
    ]
    torch.testing.assert_close(*sides, rtol=0, atol=1e-12)
