"""Each Triton kernel against its PyTorch reference in float64, forward and backward, under the interpreter."""

from functools import partial

import pytest
import torch

from domino import fp8
from domino.attention import slices as attention
from domino.fused import merge, quantise
from megatron.fused import activation, adam, latent, loss, norm, qkv, reference
from megatron.fused.moments import widening
from megatron.fused.reference import AdamSettings, Dropout, Heads, NormWeights, Span
from megatron.model.latent import join_latent

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
DROPOUT = Dropout(0.3, torch.tensor(0x7123456789ABCDEF), 0x0FEDCBA987654321)


def random(*shape, dtype=F32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def passes(function, inputs, dtype=None):
    leaves = [None if x is None else x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    outs = function(*leaves)
    outs = outs if isinstance(outs, tuple) else (outs,)
    grads = [random(*out.shape, dtype=BF16, seed=7 + i).to(out.dtype) for i, out in enumerate(outs)]
    return [*outs, *torch.autograd.grad(outs, [x for x in leaves if x is not None], grads)]


def assert_close(found, expected, dtype):
    """Within the type's own rounding of the largest entry. The kernels' arithmetic is fp32."""
    for ours, exact in zip(found, expected, strict=True):
        assert ours.shape == exact.shape
        if exact.numel():
            limit = max(torch.finfo(dtype).eps, 2e-6) * max(exact.abs().max().item(), 1)
            assert (ours.double() - exact).abs().max().item() <= limit


def compare(kernel, definition, *inputs, dtype):
    found = passes(kernel, inputs)
    assert_close(found, passes(definition, inputs, torch.float64), dtype)
    return found


def reference_norm(x, weights):
    return reference.norm(reference.rms_norm if weights.bias is None else reference.layer_norm, x, weights)


@pytest.mark.parametrize("centred", [False, True], ids=["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(
    ("shape", "stream", "dtype", "dropout", "plus_one"),
    [
        ((7, 37), F32, F32, None, False),
        ((11, 70), F32, F32, DROPOUT, True),
        ((5, 64), BF16, BF16, DROPOUT, False),
        ((5, 33), F32, BF16, None, False),
        ((1, 5), F16, F16, None, True),
        ((0, 24), F32, F32, DROPOUT, False),
    ],
)
def test_sum_and_norm(shape, stream, dtype, dropout, plus_one, centred, monkeypatch):
    monkeypatch.setattr(norm, "BACKWARD_WARPS", 3)  # so that backward's programs take several rows, and the last fewer
    x, branch = random(*shape, dtype=stream) + 1, random(*shape, dtype=dtype, seed=1)
    gain, bias = random(shape[1], dtype=dtype, seed=2), random(shape[1], dtype=dtype, seed=3) if centred else None

    def alone(kernel, x, gain, bias):
        return kernel(x, NormWeights(gain, bias, 0.01, plus_one))

    def added(kernel, x, branch, gain, bias):
        return kernel(x, branch, dropout, NormWeights(gain, bias, 0.01, plus_one))

    compare(partial(alone, partial(norm.norm, False)), partial(alone, reference_norm), x, gain, bias, dtype=dtype)
    kernels = partial(norm.add_norm, False), partial(reference.add_norm, reference_norm)
    found = compare(*(partial(added, each) for each in kernels), x, branch, gain, bias, dtype=dtype)
    assert [each.dtype for each in found[:4]] == [stream, dtype, stream, dtype]
    for first in (x, None):
        compare(*(partial(each, dropout=dropout) for each in (norm.add, reference.add)), first, branch, dtype=dtype)


def test_masks_drop_at_the_rate_and_independently():
    like = torch.empty(1024, 1024)
    first = reference.kept(like, DROPOUT).double()
    others = [DROPOUT._replace(seed=torch.tensor(2**62 + 12345)), DROPOUT._replace(salt=77 << 40)]
    shifted = [first.roll(1, 0), first.roll(1, 1), first.t(), *(reference.kept(like, d).double() for d in others)]
    sigma = 0.21**0.5
    assert abs(first.mean() - 0.7) < 4 * sigma / 1024
    for dim in (0, 1):
        assert first.mean(dim).std() == pytest.approx(sigma / 32, rel=0.1)
    for other in shifted:
        assert abs(((first - 0.7) * (other - 0.7)).mean() / 0.21) < 5 / 1024
    between_rows = torch.corrcoef(first).fill_diagonal_(0)
    assert between_rows.std() == pytest.approx(1 / 32, rel=0.02) and between_rows.abs().max() < 6 / 32


@pytest.mark.parametrize("kind", reference.ACTIVATIONS)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 2 * 1031), F32), ((4, 14), BF16), ((0, 6), F32), ((2, 0), F32)])
def test_activations(kind, shape, dtype):
    x = 3 * random(*shape, dtype=dtype)
    compare(partial(activation.activation, kind, False), reference.ACTIVATIONS[kind], x, dtype=dtype)


@pytest.mark.parametrize("kind", ["swiglu", "geglu", "quick_geglu"])
@pytest.mark.parametrize(("limit", "offset", "dtype"), [(1.5, 1.0, F32), (2.0, 0.0, BF16), (None, -0.5, F32)])
def test_gated_activations_with_a_clamp_and_an_offset(kind, limit, offset, dtype):
    x = 3 * random(4, 74, dtype=dtype)
    x[0, 0], x[1, 40], x[2, 41] = 2, 2, -2  # the clamp's own value still has a gradient
    both = partial(activation.activation, kind, False), reference.ACTIVATIONS[kind]
    compare(*(partial(each, limit=limit, offset=offset) for each in both), x, dtype=dtype)


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize(
    ("rows", "length", "count", "still", "rotated", "value", "dtype"),
    [(2, 19, 3, 70, 6, 5, F32), (1, 3, 2, 3, 10, 9, BF16), (2, 3, 0, 4, 4, 4, F32), (0, 3, 2, 4, 4, 4, F32)],
)
def test_latent_join(rows, length, count, still, rotated, value, dtype, by_head):
    own_positions = [rows] * by_head
    angles, widths = random(*own_positions, length, 1, rotated // 2), [still + rotated, still + value, rotated]
    pairs = (angles.cos(), angles.cos()), (-angles.sin(), angles.sin())
    rope = [torch.stack(pair, -1).flatten(-2).to(dtype) for pair in pairs]

    def join(kernel, x):
        q, kv, key = (x.transpose(0, 1) if by_head else x).split(widths, 2)
        heads = Heads(rows, length, count, count, still + rotated, tuple(t.to(x.dtype) for t in rope), True)
        return kernel(q, kv, key if by_head or dtype == BF16 else key[:, :1].expand_as(key), heads)

    x = random(*((count, rows * length) if by_head else (rows * length, count)), sum(widths), dtype=dtype)
    compare(partial(join, latent.join_latent), partial(join, join_latent), x, dtype=dtype)


@pytest.mark.parametrize("normed", [None, "RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(
    ("rows", "length", "queries", "keys", "width", "rotated", "interleaved", "dtype", "by_head"),
    [
        (2, 5, 3, 1, 16, 16, False, F32, False),
        (3, 23, 2, 2, 42, 18, False, F32, True),
        (1, 3, 4, 2, 10, 6, True, BF16, False),
        (2, 2, 1, 1, 7, 0, False, F32, False),
        (2, 3, 0, 0, 8, 8, False, F32, True),
        (0, 3, 2, 1, 8, 8, False, F32, False),
    ],
)
def test_qkv_split(rows, length, queries, keys, width, rotated, interleaved, dtype, by_head, normed):
    tokens, count, rope = rows * length, queries + 2 * keys, None
    if rotated:
        own_positions = [rows] * by_head
        angles, dim = random(*own_positions, length, 1, rotated // 2), -1 if interleaved else -2
        pairs = (angles.cos(), angles.cos()), (-angles.sin(), angles.sin())
        rope = [torch.stack(pair, dim).flatten(-2).to(dtype) for pair in pairs]
    weights = [
        random(width, dtype=dtype, seed=i) if normed == "LayerNorm" or (normed and i % 2 == 0) else None
        for i in range(4)
    ]

    def split(kernel, x, *weights):
        heads = Heads(rows, length, queries, keys, width, rope and tuple(t.to(x.dtype) for t in rope), interleaved)
        norms = normed and (NormWeights(*weights[:2], 0.01, True), NormWeights(*weights[2:], 0.01, True))
        return kernel(x.transpose(0, 1) if by_head else x, heads, norms)

    x = random(count, tokens, width, dtype=dtype) if by_head else random(tokens, count * width, dtype=dtype)
    kernels = partial(qkv.split_qkv, False), partial(reference.split_qkv, reference_norm, reference.rotate)
    compare(*(partial(split, each) for each in kernels), x + 1, *weights, dtype=dtype)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 19, 3, 70), F32), ((1, 5, 2, 8), BF16), ((2, 0, 3, 8), F32)])
def test_merge(shape, dtype):
    rows, length, heads, width = shape
    outs = [random(rows, heads, length, width, dtype=dtype, seed=i).transpose(1, 2) for i in range(2)]
    lses = [5 * random(rows, heads, length + 3, seed=i)[..., :length] for i in range(2)]
    lses[1][:, 0, :2] = -torch.inf  # queries that see none of the tile's keys
    inputs = outs[0], lses[0], outs[1], lses[1]
    found = merge.merge(*inputs, dtype)
    assert [each.dtype for each in found] == [dtype, F32]
    assert_close(found, attention.merge(*(each.double() for each in inputs), torch.float64), dtype)


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((3, 4099), F32), ((5, 67), BF16), ((2, 1), F32), ((0, 9), F32)])
def test_loss(shape, dtype, cut):
    labels = (torch.arange(2 * shape[0]) * 2049 % shape[1])[::2]
    elsewhere = (torch.arange(shape[0]) % 2 == 0).unsqueeze(1) if cut else None
    kernels = [lambda x, each=each: each(x * 1, labels, elsewhere) for each in (loss.summarise, reference.summarise)]
    compare(*kernels, 30 * random(*shape, dtype=dtype), dtype=dtype)


@pytest.mark.parametrize(
    ("size", "grad_dtype", "copy"), [(2051, F32, BF16), (7, BF16, F16), (1, F32, None), (0, F32, None)]
)
@pytest.mark.parametrize("skip", [0.0, 1.0])
def test_adam(size, grad_dtype, copy, skip):
    def update(kernel, dtype):
        master, first, second = (random(size, seed=i).to(dtype) for i in range(3))
        grad = random(size, dtype=grad_dtype, seed=3).to(dtype if dtype == torch.float64 else grad_dtype)
        span = Span(master, grad, (first, second.abs_()), copy and master.to(copy))
        kernel([span], AdamSettings(3, 0.5, 0.7, 0.8, 0.3, 0.1), torch.tensor(0.3, dtype=dtype), torch.tensor(skip))
        assert span.copy is None or torch.equal(span.copy, master.to(copy))
        return master, first, second

    expected = update(partial(reference.adamw, reference.adam_kernel), torch.float64)
    assert_close(update(adam.adamw, F32), expected, F32)


@pytest.mark.parametrize(("step", "dtypes"), [(3, (BF16, BF16)), (5, (F32, BF16))])
def test_adam_rounds_bf16_moments_as_its_definition_does(step, dtypes):
    def update(kernel):
        first, second = (random(2051, seed=i).to(dtype) for i, dtype in enumerate(dtypes))
        span = Span(random(2051, seed=2), random(2051, seed=3), (first, second.abs_()), None)
        kernel([span], AdamSettings(step, 0.5, 0.7, 0.8, 0.3, 0.1), torch.tensor(0.3), torch.tensor(0.0))
        return span.master, first, second

    found, expected = update(adam.adamw), update(partial(reference.adamw, partial(widening, reference.adam_kernel)))
    assert_close(found[:1], expected[:1], F32)
    for ours, theirs in zip(found, expected):
        if ours.dtype == BF16:  # the last bit of fp32 may tip a rounding
            assert (ours != theirs).sum() <= 2


@pytest.mark.parametrize("format", [fp8.E4M3, fp8.E5M2])
@pytest.mark.parametrize(
    ("shape", "dtype", "size", "sides"),
    [((131, 150), BF16, 1e-9, (True, True)), ((1, 1), F32, 3, (True, False)), ((32, 5), F16, 0, (False, True))],
)
def test_quantising_gives_the_references_bits(shape, dtype, size, sides, format):
    x = random(*shape, dtype=dtype) * size
    found, expected = (each(x, fp8.Quantised.empty(x, format, *sides)) for each in (quantise.quantise, fp8.quantise))
    for ours, exact in zip(found[:3], expected[:3]):
        assert ours is exact is None or torch.equal(ours.float(), exact.float())


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_what_is_not_finite_stays_visible(bad):
    x = random(4, 6)
    x[2, 1] = bad
    weights = NormWeights(torch.ones(6), None, 0.01, False)
    results = [activation.activation(kind, False, x) for kind in reference.ACTIVATIONS]
    results += [norm.norm(False, x, weights), loss.summarise(x, torch.zeros(4, dtype=torch.int64), None)]
    results += [quantise.quantise(y, fp8.Quantised.empty(y, fp8.E4M3)).scale for y in (x, norm.norm(True, x, weights))]
    assert [bool(each.isfinite().all()) for each in results] == [False] * len(results)


def test_a_kernel_hands_its_results_maximum_to_fp8_until_the_result_changes():
    seen = []

    def note(tensor):
        seen.append((fp8.known_maximum(tensor).view(F32).item(), tensor.abs().max().item()))

    x, branch, gain = (random(*shape, dtype=BF16).requires_grad_() for shape in ((5, 12), (5, 12), (12,)))
    branch = branch * 2
    _, normed = norm.add_norm(True, x, branch, DROPOUT, NormWeights(gain, None, 0.01, False))
    projected = activation.activation("swiglu", True, normed)
    heads = qkv.split_qkv(True, projected, Heads(1, 5, 1, 1, 2, None, False), None)
    for tensor in (normed, projected):
        note(tensor)
    for tensor in (projected, normed, branch):
        tensor.register_hook(note)
    torch.autograd.backward(heads, [random(*head.shape, dtype=BF16, seed=i) for i, head in enumerate(heads)])
    assert len(seen) == 5 and all(known == true for known, true in seen)
    with torch.no_grad():
        assert fp8.known_maximum(normed.mul_(2)) is None
