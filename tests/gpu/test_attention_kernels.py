"""PyTorch's FlashAttention 2 and memory-efficient operators as `attend` calls them, eagerly and in graphs."""

from collections import Counter
from unittest import mock

import pytest
import torch

from domino.attention import AttentionMask, DocumentLimits, attend
from domino.attention.check import check_attention, random_documents
from domino.slices import split
from megatron.model.draws import Draws, Place

SLICES, LAYERS = split(2, 12, "seq"), ("first", "second", "third")


@mock.patch("domino.attention.slices.GPU_EDGE", 17)
def checked(dtype, kernel):
    with mock.patch("domino.attention.check.KERNELS", [kernel]):
        return list(check_attention(torch.device("cuda", 0), dtype, length=31, width=12))


@pytest.mark.parametrize(
    "dtype, kernel",
    [(torch.bfloat16, "flash2"), (torch.float16, "efficient"), (torch.float32, "efficient"), (torch.float64, "math")],
)
def test_each_kernel_matches_dense_attention(gpus, dtype, kernel):
    (checks,) = gpus.run(1, checked, dtype, kernel)
    assert any("padded documents" in check.name and "dropout" in check.name for check in checks)
    assert [check for check in checks if not check.passed] == []


def calls(qkv, first_keys, limits, draws, counters, order):
    """Attends with the same inputs at each (layer, slice) of `order`. Returns the outputs and gradients, by visit."""
    visits, found = Counter(), {}
    for layer, piece in order:
        place = Place(layer, piece.index, 0, 0)
        visits[place] += 1
        generator = draws.generator(place, visits[place], counters, qkv.device, chained=first_keys is None)
        keys, values = ([each.of(x) for each in SLICES[: piece.index + 1]] for x in qkv[1:])
        mask = AttentionMask(piece, qkv.device, None, first_keys, limits)
        out = attend(piece.of(qkv[0]), keys, values, mask, 0.3, generator)
        grad = torch.autograd.grad(out, qkv, torch.ones_like(out))[0]
        found[layer, piece.index, visits[place]] = torch.cat([out.detach().flatten(), grad.flatten()])
    return found


@mock.patch("domino.attention.slices.GPU_EDGE", 4)
def replayed_and_eager(dtype, documents):
    host = torch.Generator().manual_seed(0)
    qkv = torch.randn(3, 2, 12, 2, 8, generator=host).to("cuda", dtype).requires_grad_()
    batches = [random_documents(2, 12, mean, host) for mean in (2, 5)]
    first_keys = batches[0].cuda() if documents else None
    forward = [(layer, piece) for layer in LAYERS for piece in SLICES]
    rerun = [(layer, piece) for layer in reversed(LAYERS) for piece in SLICES]

    stream, warm_up, graph = torch.cuda.Stream(), Draws(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls(qkv, first_keys, DocumentLimits(32, 16), warm_up, (0,), forward + rerun)
    draws, default = warm_up.copy(), torch.cuda.get_rng_state()
    if torch.__version__ < "2.14":
        for generator in draws.generators:
            graph.register_generator_state(generator)
    with torch.cuda.graph(graph, stream=stream):
        results = calls(qkv, first_keys, DocumentLimits(32, 16), draws, None, forward + rerun)
    torch.cuda.synchronize()

    pairs = []
    for iteration, batch in enumerate(batches, 1):
        if documents:
            first_keys.copy_(batch)
        draws.seed((iteration,))
        graph.replay()
        # The eager pass has tight limits and no rerun, and takes one slice through all layers before the other.
        by_slice = sorted(forward, key=lambda call: call[1].index)
        eager = calls(qkv, first_keys, DocumentLimits.of(batch), Draws(), (iteration,), by_slice)
        pairs.append([{call: x.cpu() for call, x in each.items()} for each in (results, eager)])
    assert torch.equal(default, torch.cuda.get_rng_state())
    return pairs, len(draws.generators)


@pytest.mark.parametrize("documents", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_replay_and_a_rerun_drop_what_an_eager_pass_drops_in_any_order(gpus, dtype, documents):
    ((pairs, generators),) = gpus.run(1, replayed_and_eager, dtype, documents)
    for replayed, eager in pairs:
        torch.testing.assert_close(replayed, {call: eager[*call[:2], 1] for call in replayed}, rtol=0, atol=0)
    masks = {tuple(x.tolist()) for _, eager in pairs for x in eager.values()}
    assert len(masks) == 2 * 6  # no two layers, slices or iterations are alike
    assert generators == 6 + (6 if documents else 2)  # one for each rerun, and for each slice's first run
