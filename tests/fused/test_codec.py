"""The 8-bit codec's kernel under Triton's interpreter, against its definition."""

import math
from unittest import mock

import pytest
import torch

from domino.compression.codec import Codec, convert
from domino.fused import codec
from megatron.parallel.codec import choose_codec, round_trips
from megatron.tools.selfcheck.compare import CPU, Case


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(1, torch.float32), (24, torch.float16), (131, torch.float32), (576, torch.bfloat16), (2080, torch.float32)],
)
def test_every_way_through_it_gives_the_definitions_values(width, dtype):
    found, wanted = (round_trips(kernel, width, dtype, CPU) for kernel in (codec.convert, convert))
    assert (found - wanted).norm() < 0.002 * wanted.norm()  # a rounding is 0.006
    assert not found[:, 0, ::5].any()


def test_they_write_one_format_with_zeros_past_the_end_and_keep_what_is_not_finite():
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    x[0], x[400] = math.nan, -math.inf
    codes = Codec(codec.convert).encode(x, 5, 320)[None]
    found, wanted = Codec(codec.convert).decode(codes, 320, x * 0), Codec(convert).decode(codes, 320, torch.ones(1600))
    torch.testing.assert_close(found, wanted[:1000], equal_nan=True)
    assert (~found.isfinite()).nonzero().flatten().tolist() == [*range(128), *range(320, 448)]
    assert (found - x).nan_to_num().abs().max() < 0.05 and not wanted[1280:].any()


def test_nothing_is_launched_on_nothing():
    assert Codec(codec.convert).encode(torch.empty(0, 8), 0, 8).shape == (0, 10)


def test_start_up_checks_it():
    config, right = Case(1, "--fused-kernels on", precision="").config, codec.convert
    assert "agrees" in choose_codec(config, CPU, lambda failure: failure)[1]
    with mock.patch.object(codec, "convert", lambda x, *rest: right(x * 1.1 if x.is_floating_point() else x, *rest)):
        assert "slower operators run" in choose_codec(config, CPU, lambda failure: failure)[1]
