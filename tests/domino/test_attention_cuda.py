"""The CUDA branches without a GPU: shapes on the `meta` device, and numbers with stand-ins for two kernels.

The other kernels' numbers are tested on the simulated GPU, in tests/gpu/test_attention_kernels.py.
"""

import random
from itertools import pairwise

import pytest
import torch

from domino.attention import AttentionMask, DocumentLimits, attend, choice
from domino.attention.check import check_attention, dense, random_documents, sliced
from domino.attention.choice import Gpu, choose
from domino.slices import Slice, split
from tests.domino.cuda_stand_ins import Operators, flash3_installed, pretend_hopper

CPU, META = torch.device("cpu"), torch.device("meta")
OPERATORS = {
    "cudnn": {"_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"},
    "flash2": {"_flash_attention_forward", "_flash_attention_backward"},
    "flash3": {"fwd", "bwd"},
    "efficient": {"_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"},
    "math": set(),
}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "backend, window, documents, dropout",
    [
        ("cudnn", None, False, 0.0),
        ("flash2", None, False, 0.0),
        ("flash2", 500, False, 0.1),
        ("flash2", 500, True, 0.1),
        ("flash3", None, False, 0.0),
        ("flash3", 500, True, 0.0),
        ("efficient", None, False, 0.0),
        ("efficient", 500, True, 0.1),
        ("math", 500, True, 0.1),
    ],
)
def test_each_branch_runs_on_meta_without_a_host_read(backend, window, documents, dropout, count):
    dtype = torch.float32 if backend == "efficient" else torch.bfloat16
    fused = torch.empty(2, 1500, 6, 128, dtype=dtype, device=META, requires_grad=True)
    first_keys = random_documents(2, 1500, 300, torch.Generator().manual_seed(0)) if documents else None
    pieces, limits = split(2, 1500, "seq", count), DocumentLimits(16, 1024) if documents else None
    with flash3_installed(), Operators() as operators:
        out = sliced(*fused.split([4, 1, 1], 2), pieces, window, first_keys, dropout, 0, backend, limits=limits)
        out.sum().backward()
    assert operators.called == OPERATORS[backend]
    assert (out.shape, out.dtype, fused.grad.shape) == ((2, 1500, 4, 128), dtype, fused.shape)


@pytest.mark.parametrize("dtype, width", [(torch.float16, 8), (torch.bfloat16, 12)])
def test_the_logic_around_each_operator_matches_dense_attention(dtype, width, monkeypatch):
    monkeypatch.setattr("domino.attention.check.KERNELS", ["cudnn", "flash3"])
    with pretend_hopper() as operators:
        checks = list(check_attention(CPU, dtype, length=31, width=width))
    assert [check for check in checks if not check.passed] == []
    assert operators.called == OPERATORS["cudnn"] | OPERATORS["flash3"]


@pytest.mark.parametrize("backend", ["cudnn", "flash3"])
@pytest.mark.parametrize("count", [1, 2])
def test_misaligned_and_sequence_first_tensors_are_made_fit(backend, count):
    generator = torch.Generator().manual_seed(0)
    q, grad = (torch.randn(6, 2, 2, 8, generator=generator).half().transpose(0, 1) for _ in range(2))
    k, v = (torch.randn(2, 6, 1, 11, generator=generator).half()[..., 3:] for _ in range(2))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    pieces = split(2, 6, "seq", count)
    last = pieces[-1]
    with pretend_hopper() as operators:
        out = attend(
            last.of(q), [p.of(k) for p in pieces], [p.of(v) for p in pieces], AttentionMask(last, CPU), 0, 0, backend
        )
        found = torch.autograd.grad(out, inputs, last.of(grad))
    expected = torch.autograd.grad(
        last.of(dense(q.double(), k.double(), v.double(), None, None)), inputs, last.of(grad)
    )
    assert operators.called == OPERATORS[backend]
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-3)


def test_backward_keeps_no_joined_copy_of_the_keys():
    q, k, v = (torch.randn(2, 12, 1, 8).half().requires_grad_() for _ in range(3))
    documents = random_documents(2, 12, 4, torch.Generator().manual_seed(0))
    saved = []
    with pretend_hopper(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        sliced(q, k, v, split(2, 12, "seq", 3), None, documents, backend="flash3")
    own = {x.untyped_storage().data_ptr() for x in (q, k, v)}
    assert sum(x.numel() for x in saved if x.untyped_storage().data_ptr() not in own) == 2 * 12 * (8 + 1)


def test_random_documents_within_any_limits_match_dense_attention():
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(25):
        rows, length = rng.randint(1, 3), rng.randint(1, 14)
        inputs = [torch.randn(rows, length, 1, 8, generator=generator).half().requires_grad_() for _ in range(3)]
        cuts = [0, *sorted(rng.sample(range(1, length), rng.randint(0, min(2, length - 1)))), length]
        pieces = [Slice(i, len(cuts) - 1, range(rows), range(*ends)) for i, ends in enumerate(pairwise(cuts))]
        mask = rng.choice([None, 2]), random_documents(rows, length, rng.choice([1, 3, 20]), generator)
        limits = DocumentLimits(*(each + rng.choice([0, 0, 5]) for each in DocumentLimits.of(mask[1])))
        with pretend_hopper():
            out = sliced(*inputs, pieces, *mask, backend="flash3", limits=limits)
            found = torch.autograd.grad(out, inputs, out.detach())
        exact = dense(*(x.double() for x in inputs), *mask)
        expected = torch.autograd.grad(exact, inputs, out.detach().double())
        torch.testing.assert_close([out, *found], [exact.half(), *expected], rtol=5e-3, atol=1e-2)


def test_bounds_have_a_fixed_size_and_list_unseen_keys_as_a_document_without_queries():
    first_keys = torch.tensor([[0, 0, 2, 2, 2, 2, 6, 6], [0, 0, 0, 0, 4, 5, 5, 5]])
    documents = AttentionMask(split(2, 8, "seq")[1], CPU, None, first_keys, DocumentLimits(6, 4)).documents
    assert documents.query_bounds.tolist() == [0, 0, 2, 4, 4, 5, 8, 8, 8]
    assert documents.key_bounds.tolist() == [0, 1, 5, 7, 10, 11, 14, 14, 14]
    assert documents[2:] == (4, 4, 1)


@pytest.mark.parametrize("backend", ["auto", "fused"])
@pytest.mark.parametrize("joined", [False, True])
def test_half_a_tile_of_earlier_keys_stays_off_cudnn(backend, joined):
    q, k, v = (torch.empty(1, 384, 2, 64, dtype=torch.bfloat16, device=META) for _ in range(3))
    pieces = split(1, 384, "seq")
    keys, values = ([x] if joined else [piece.of(x) for piece in pieces] for x in (k, v))
    with Operators() as operators:
        attend(pieces[1].of(q), keys, values, AttentionMask(pieces[1], META), backend=backend)
    assert operators.called == {"_flash_attention_forward"}


@pytest.mark.parametrize("length, count", [(1152, 2), (8000, 2), (2048, 3), (4096, 3), (8192, 3)])
def test_long_sequences_are_cut_so_that_cudnn_can_take_them(length, count):
    lengths = tuple(len(piece.positions) for piece in split(1, length, "seq", count))
    assert sum(lengths) == length and max(lengths) - min(lengths) <= 128
    assert choose(META, torch.bfloat16, 128, lengths, True, 0.0) == "cudnn"


def test_the_device_check_catches_an_unmasked_half_tile(monkeypatch):
    monkeypatch.setattr(choice, "_cudnn_takes", lambda *_: True)
    monkeypatch.setattr("domino.attention.check.KERNELS", ["cudnn"])
    with pretend_hopper():
        failed = [check.name for check in check_attention(CPU, torch.bfloat16, 128, 8) if not check.passed]
    assert failed == ["cudnn, bfloat16, logits near -120, 2 slices"]


@pytest.mark.parametrize("backend", ["cudnn", "flash3"])
@pytest.mark.parametrize("count", [1, 2])
def test_latent_values_and_outputs_are_stored_at_their_own_width(backend, count):
    q, k, v = (torch.randn(1, 4, 1, width).half().requires_grad_() for width in (192, 192, 128))
    saved = []
    with pretend_hopper(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        sliced(q, k, v, split(1, 4, "seq", count), backend=backend)
    own = {x.untyped_storage().data_ptr() for x in (q, k, v)}
    assert sum(x.numel() for x in saved if x.dtype == q.dtype and x.untyped_storage().data_ptr() not in own) == 4 * 128


H100, A100, V100, RTX4090 = (Gpu(capability, True, True) for capability in ((9, 0), (8, 0), (7, 0), (8, 9)))


@pytest.mark.parametrize(
    "gpu, call, expected",
    [
        (H100, {}, "cudnn"),
        (Gpu((10, 0), True, True), {}, "cudnn"),
        (H100._replace(cudnn=False), {"backend": "fused"}, "flash2"),
        (H100, {"dropout": 0.1}, "flash2"),
        (H100, {"plain": False}, "flash2"),
        (H100, {"width": 256}, "cudnn"),
        (H100, {"width": 192, "value_width": 128}, "cudnn"),
        (Gpu((10, 0), True, True), {"width": 192, "value_width": 128}, "cudnn"),
        (Gpu((10, 0), True, True), {"width": 192}, "flash2"),
        (A100, {"width": 256, "backend": "fused"}, "flash2"),
        (H100, {"lengths": (1024, 1088)}, "cudnn"),
        (H100, {"lengths": (1088, 1024)}, "flash2"),
        (H100, {"width": 512}, "efficient"),
        (H100, {"lengths": (37,)}, "flash2"),
        (H100, {"lengths": (37,), "backend": "fused"}, "cudnn"),
        (H100, {"lengths": (1, 1), "backend": "fused"}, "flash2"),
        (H100, {"backend": "flash"}, "flash2"),
        (H100, {"backend": "unfused"}, "math"),
        (H100, {"dtype": torch.float32, "backend": "flash"}, "efficient"),
        (H100, {"dtype": torch.float64}, "math"),
        (A100, {}, "flash2"),
        (RTX4090, {"width": 256}, "efficient"),
        (V100, {"dtype": torch.float16}, "efficient"),
        (V100, {}, "math"),
        (None, {"backend": "flash"}, "cpu"),
        (None, {"dropout": 0.1}, "math"),
    ],
)
def test_the_choice_of_kernel(gpu, call, expected, monkeypatch):
    monkeypatch.setattr(choice, "describe", lambda device: gpu)
    usual = {"dtype": torch.bfloat16, "width": 128, "lengths": (2048, 2048), "plain": True, "dropout": 0.0}
    assert choose(CPU, **usual | call) == expected


def test_flash3_comes_first_where_installed_and_deterministic_mode_avoids_cudnn(monkeypatch):
    call = META, torch.bfloat16, 128, (2048,), True
    with flash3_installed():
        assert [choose(*call, 0.0), choose(*call, 0.1)] == ["flash3", "flash2"]
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert choose(*call, 0.0, "fused") == "flash2"
