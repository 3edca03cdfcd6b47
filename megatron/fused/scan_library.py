"""fla-core's kernels for the scans of recurrent_reference.py. They take 16-bit inputs.

The library's own handling of documents reads their bounds on the host, and its form for CUDA graphs has no backward.
So a document's first token gets a decay whose exponential is exactly 0 in fp32, and no state crosses it. A larger one
would only cost precision, since a chunk's decays are summed: this one costs 1e-5 for each start in the chunk, where
bf16 resolves 4e-3.
"""

from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor

FORGET = -128.0


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, state: Tensor | None, since: Tensor | None
) -> tuple[Tensor, Tensor]:
    decay = _restarted(decay, since)
    return chunk_gated_delta_rule(
        q, k, v, g=decay, beta=rate, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def decay_scan(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, state: Tensor | None, since: Tensor | None
) -> tuple[Tensor, Tensor]:
    """This kernel needs a query and a key for each head."""
    q, k = (x.unsqueeze(3).expand(-1, -1, -1, v.shape[2] // x.shape[2], -1).flatten(2, 3) for x in (q, k))
    return chunk_simple_gla(
        q, k, v, g=_restarted(decay, since), scale=1.0, initial_state=state, output_final_state=True
    )


def _restarted(decay: Tensor, since: Tensor | None) -> Tensor:
    return decay if since is None else decay.masked_fill((since == 0).unsqueeze(2), FORGET)
