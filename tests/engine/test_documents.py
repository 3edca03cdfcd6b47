"""The document limits for which graphs are captured."""

from unittest import mock

import torch

from megatron.batch import Batch
from megatron.engine.documents import PERIOD, DocumentPadding

ONE_RANK = mock.Mock(**{"dp.size": 1, "tp.size": 1, "cp.size": 1})


def batch(each, length=96):
    """One row of documents that are `each` tokens long."""
    positions = torch.arange(length)[None]
    return Batch(positions, positions, positions, positions, positions // each * each).to(torch.device("meta"))


def after(padding, steps, *batches):
    for _ in range(steps):
        padding.update(batches)
    return padding.applied(batches[0]).limits


def test_limits_grow_at_once_and_shrink_only_after_a_whole_period_of_waste():
    padding = DocumentPadding(ONE_RANK, 4)
    assert after(padding, 1, batch(32), batch(20)) == (8, 32)
    assert after(padding, 1, batch(1)) == (128, 32)
    assert after(padding, 2 * PERIOD - 3, batch(16)) == (128, 32)
    assert after(padding, 1, batch(16)) == (8, 16)
    assert after(padding, 1, batch(24)) == (8, 32)
    assert after(padding, 2 * PERIOD, batch(16)) == (8, 32)  # twice too large is not worth a capture


def test_many_documents_beside_a_long_one_are_too_costly_until_they_have_passed():
    padding, long = DocumentPadding(ONE_RANK, 32), batch(8192, 8192)
    assert after(padding, 1, long, batch(32, 8192)) == (256, 8192) and padding.too_costly
    assert after(padding, 2 * PERIOD, long, batch(64, 8192)) == (128, 8192) and not padding.too_costly
