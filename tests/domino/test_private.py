from unittest import mock

import pytest
import torch

from domino import private

UNJOINED, NO_MEMORY = "CUDA error: capturing stream has unjoined work", "CUDA error: out of memory\nfrom capture_end"


@pytest.mark.parametrize(
    ("version", "error", "releases"),
    [("2.11.0", UNJOINED, 1), ("2.13.0", UNJOINED, 1), ("2.13.0", NO_MEMORY, 0), ("2.14.0a0", UNJOINED, 0)],
)
def test_a_failed_captures_pool_is_released_where_pytorch_would_keep_it_and_never_twice(version, error, releases):
    """2.13 has already stopped routing allocations to the pool, and raises when it is asked again."""
    allocator = mock.Mock()
    allocator._cuda_endAllocateToPool.side_effect = RuntimeError if version == "2.13.0" else None
    with (
        mock.patch.object(torch, "__version__", type(torch.__version__)(version)),
        mock.patch.object(private, "_C", allocator),
    ):
        private.leave_graph_pool(torch.device("cuda", 0), (0, 1), RuntimeError(error))
    assert allocator._cuda_releasePool.call_count == releases
