"""The 8-bit codec, and a group's collectives with it, against the same collectives without."""

import math

import pytest
import torch
import torch.distributed as dist

import domino
from domino.compression import coded_width
from domino.compression.codec import Codec
from tests.ranks import run_ranks

ONCE, TWICE = 0.008, 0.011  # the error of normal values, as a share of their norm


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def rounded(x):
    codec = Codec()
    return codec.decode(codec.encode(x, *x.shape)[None], x.shape[1], torch.empty_like(x))


def error(found, exact):
    return float((found.double() - exact).norm() / exact.double().norm().clamp(min=1e-300))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(40, 1), (9, 127), (5, 128), (3, 129), (3, 576), (3000, 200), (0, 8), (4, 0)])
def test_values_come_back_within_a_rounding(shape, dtype):
    x = drawn(0, *shape).to(dtype)
    assert error(rounded(x), x) < ONCE and rounded(x).dtype == dtype


def test_tokens_share_no_scale_and_an_outlier_sets_no_step():
    x = drawn(0, 6, 200) * 10.0 ** torch.tensor([-30, 30, 0, -10, 10, 0])[:, None]
    x[5] = 0
    assert max(map(error, rounded(x), x)) < ONCE and not rounded(x)[5].any()
    x = drawn(0, 64, 128)
    x[:, 0] = 1000
    assert error(rounded(x)[:, 1:], x[:, 1:]) < 0.4  # unrotated, a step of 8 would round all the others to 0


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("width", [256, 131])
def test_what_is_not_finite_stays_so_and_spoils_only_its_block(bad, width):
    x = drawn(0, 3, width)
    x[1, 5] = bad
    spoilt = torch.zeros_like(x, dtype=torch.bool)
    spoilt[1, :128] = True
    codec = Codec()
    summed = codec.add(torch.stack([codec.encode(each, 3, width) for each in (x, drawn(1, 3, width))]), width)
    for found in (rounded(x), codec.decode(summed[None], width, torch.empty_like(x))):
        assert torch.equal(~found.isfinite(), spoilt)


@pytest.mark.parametrize("width", [1, 80, 96, 131, 1024])
def test_a_zero_stays_zero_in_a_sum_and_the_rest_is_within_its_roundings(width):
    codec, terms = Codec(), drawn(0, 3, 40, width)
    everywhere = drawn(1, 40, width) > 2.3  # about one in a block
    everywhere.view(-1)[1000:1080] = True
    terms[:, everywhere] = 0
    terms[0, drawn(2, 40, width) > 2.3] = 0  # these blocks are rotated in some terms only
    codes = torch.stack([codec.encode(each, 40, width) for each in terms])
    for summed in (codes, codec.add(codes, width)[None]):
        found = codec.decode(summed, width, torch.empty(40, width))
        assert not found[everywhere].any() and error(found, terms.sum(0)) < TWICE


def test_autocast_changes_nothing():
    with torch.autocast("cpu"):
        found = rounded(drawn(0, 4, 128))
    assert torch.equal(found, rounded(drawn(0, 4, 128)))


def cases(ranks, rank):
    """A collective, its input's shape, its roundings, and whether all ranks get the same."""
    sizes = [(3 * each + 1) % 4 for each in range(ranks)]  # uneven, with a 0
    wide = [70 * size for size in sizes]
    yield lambda x, group: domino.all_reduce(x, group), (7, 200), 2, True
    yield lambda x, group: domino.all_reduce(x, group), (1, 2, 130), 2, True
    yield lambda x, group: domino.all_reduce(x, group), (9001,), 2, True
    yield lambda x, group: domino.all_reduce(x, group), (0, 8), 2, True
    yield lambda x, group: domino.all_gather(x, group, sizes), (sizes[rank], 2, 200), 1, True
    yield lambda x, group: domino.all_gather(x, group, wide, 1), (5, wide[rank]), 1, True
    yield lambda x, group: domino.all_gather(x, group), (300,), 1, True
    yield lambda x, group: domino.reduce_scatter(x, group, sizes), (sum(sizes), 200), 1, False
    yield lambda x, group: domino.reduce_scatter(x, group, wide), (sum(wide),), 1, False
    yield lambda x, group: domino.all_to_all(x, group, sizes, [sizes[rank]] * ranks), (sum(sizes), 200), 1, False
    yield lambda x, group: domino.all_to_all(x, group, wide, [wide[rank]] * ranks), (sum(wide),), 1, False


def check_collectives():
    group, same = domino.Group(dist.group.WORLD, codec="int8"), []
    for collective, shape, roundings, replicated in cases(group.size, group.rank):
        results = []
        for each in (group, group.exact):
            xs = [drawn(10 * group.rank + index, *shape).requires_grad_() for index in range(2)]
            ys = domino.run([collective(x, each) for x in xs])
            torch.autograd.backward(ys, [drawn(100 + group.rank, *y.shape) for y in ys])
            results.append([*(y.detach() for y in ys), *(x.grad for x in xs)])
        for found, exact in zip(*results):
            limit = TWICE if roundings == 2 and group.size > 2 else ONCE
            assert found.shape == exact.shape and (not found.numel() or 0 < error(found, exact) < 1.2 * limit), shape
        if replicated:
            same.append(results[0][0])

    counts = torch.tensor([10**9 + 1, 3])
    assert torch.equal(group.all_reduce(counts.clone()).wait(), counts * group.size)
    x, exact = drawn(group.rank, 5001), sum(drawn(rank, 5001) for rank in range(group.size))
    assert group.coded(x).all_reduce_rounding_once(x).wait() is x and 0 < error(x, exact) < ONCE
    x = drawn(0, 64, 256)
    x[3, 3] = math.inf if group.rank == 1 else 0
    assert not group.all_reduce(x).wait()[3, 3].isfinite() and group.link.unfinished == 0
    return same


@pytest.mark.parametrize("ranks", [2, 3, pytest.param(8, marks=pytest.mark.slow)])
def test_collectives_round_at_most_twice_and_all_ranks_get_the_same_bits(ranks):
    first, *others = run_ranks(ranks, check_collectives)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_row_takes_at_most_53_percent_of_its_bytes_in_bf16():
    assert max(coded_width(width) / (2 * width) for width in range(34, 20_000)) <= 0.53


def test_an_unknown_codec_is_named():
    with pytest.raises(ValueError, match="no codec 'int4'"):
        domino.Group(None, codec="int4")
