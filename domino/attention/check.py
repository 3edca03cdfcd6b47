"""Checks each attention kernel that a device has against dense attention in float64, on that device."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from domino.attention import AttentionMask, DocumentLimits, attend
from domino.attention.choice import KERNELS, LATENT_WIDTHS, choose
from domino.slices import Slice, split

# Of the largest entry. A wrong mask or a lost block of keys is off by 0.1 or more.
LIMITS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
DROPOUT_LIMIT = 0.01


class Check(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN


def dense(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, first_keys: Tensor | None, sinks: Tensor | None = None
) -> Tensor:
    """Attention as the textbook has it, on whole sequences [b, s, heads, d]."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    positions = torch.arange(q.shape[1], device=q.device)
    distance = positions[:, None] - positions
    visible = distance >= 0
    if window is not None:
        visible = visible & (distance <= window)
    if first_keys is not None:
        visible = visible & (positions >= first_keys.to(q.device)[:, None, :, None])
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5
    logits = logits.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], 3)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1)[..., : k.shape[1]], v)


def sliced(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pieces: list[Slice],
    window: int | None = None,
    first_keys: Tensor | None = None,
    dropout: float = 0.0,
    seed: int = 0,
    backend: str = "auto",
    sinks: Tensor | None = None,
    limits: DocumentLimits | None = None,
) -> Tensor:
    """Computes the same slice by slice along the sequence, as a model calls it."""
    if first_keys is not None and limits is not None:
        first_keys = first_keys.to(q.device)
    keys, values, outs = [], [], []
    for piece in pieces:
        keys.append(piece.of(k))
        values.append(piece.of(v))
        mask = AttentionMask(piece, q.device, window, first_keys, limits)
        outs.append(attend(piece.of(q), keys, values, mask, dropout, seed + piece.index, backend, sinks=sinks))
    return torch.cat(outs, 1)


def random_documents(rows: int, length: int, mean: float, generator: torch.Generator) -> Tensor:
    """Returns `first_keys` for documents of about `mean` tokens."""
    begins = torch.rand(rows, length, generator=generator) < 1 / mean
    return (begins * torch.arange(length)).cummax(1).values


class Case(NamedTuple):
    """One kind of call."""

    widths: tuple[int, int]  # of keys and of values
    window: int | None = None
    documents: Tensor | None = None
    limits: DocumentLimits | None = None
    sinks: bool = False
    logit: float = 0.0  # is added to every score
    counts: tuple[int, ...] = (1, 3)  # of slices
    dropouts: tuple[float, ...] = (0.0, 0.25)


def _cases(length: int, width: int, generator: torch.Generator) -> dict[str, Case]:
    documents, window = random_documents(2, length, length / 4, generator), length // 5
    tight = DocumentLimits.of(documents)
    usual, narrow = Case((width, width)), Case((width, 2 * width // 3), sinks=True, dropouts=(0.0,))
    return {
        "causal": usual,
        "window": usual._replace(window=window),
        "documents": usual._replace(documents=documents),
        "padded documents": usual._replace(documents=documents, limits=tight._replace(documents=2 * tight.documents)),
        "window and documents": usual._replace(window=window, documents=documents),
        "sinks and narrow values": narrow,
        "sinks, narrow values and documents": narrow._replace(documents=documents),
        # Trained models have such heads. A key that a kernel fails to mask has a score of 0, and overflows beside them.
        "logits near -120": usual._replace(logit=-120.0, counts=(2, 3), dropouts=(0.0,)),
        "latent heads": Case(LATENT_WIDTHS, dropouts=(0.0,)),
        "heads of 256": Case((256, 256), dropouts=(0.0,)),
    }


def check_attention(device: torch.device, dtype: torch.dtype, length: int = 384, width: int = 64) -> Iterator[Check]:
    """Yields a result for each kernel and each kind of call that it can take: outputs and gradients, then dropout."""
    generator = torch.Generator().manual_seed(0)
    for label, case in _cases(length, width, generator).items():
        yield from _check_case(label, case, device, dtype, length, generator)


def _check_case(
    label: str, case: Case, device: torch.device, dtype: torch.dtype, length: int, generator: torch.Generator
) -> Iterator[Check]:
    (width, value_width), mask = case.widths, (case.window, case.documents)
    shapes = (4, width), (2, width), (2, value_width), (4, value_width)
    q, k, v, grad = (torch.randn(2, length, *shape, generator=generator).to(device, dtype) for shape in shapes)
    if case.logit:
        q[..., 0], k[..., 0] = case.logit * width**0.5, 1
    sinks = torch.randn(4, generator=generator).to(device, dtype) if case.sinks else None
    inputs = [x.requires_grad_() for x in (q, k, v, sinks) if x is not None]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    out = dense(exact[0], exact[1], exact[2], *mask, *exact[3:])
    expected = [out.detach(), *torch.autograd.grad(out, exact, grad.double())]
    for kernel, count, dropout in product(KERNELS, case.counts, case.dropouts):
        pieces = split(2, length, "seq", count)
        lengths = tuple(len(piece.positions) for piece in pieces)
        if choose(device, dtype, width, lengths, mask[0] is mask[1] is None, dropout, kernel, value_width) != kernel:
            continue
        name = f"{kernel}, {str(dtype).removeprefix('torch.')}, {label}, {count} slices"
        out = sliced(q, k, v, pieces, *mask, dropout, 1, kernel, sinks, case.limits)
        if dropout:
            # Other limits must give the same masks, since a resumed job's graphs may have others.
            limits = case.limits and DocumentLimits(2 * length, length)
            again, other = (sliced(q, k, v, pieces, *mask, dropout, seed, kernel, None, limits) for seed in (1, 100))
            seeded = torch.equal(out, again) and not torch.equal(out, other)
            yield Check(f"{name}, dropout follows the seed", float(not seeded), 0.0)
            yield Check(f"{name}, backward uses forward's dropout", _dropout_error(out, v), DROPOUT_LIMIT)
        else:
            found = [out.detach(), *torch.autograd.grad(out, inputs, grad)]
            errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(found, expected)]
            yield Check(name, torch.stack(errors).max().item(), LIMITS[dtype])


def _dropout_error(out: Tensor, v: Tensor) -> float:
    """Attention is linear in V, so with dO = O, <dV, V> equals <O, O> if both passes dropped the same weights."""
    (grad_v,) = torch.autograd.grad(out, v, out.detach())
    return abs(((grad_v.double() * v.detach()).sum() / out.detach().double().square().sum()).item() - 1)
