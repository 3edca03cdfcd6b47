"""FlashAttention 2 and the memory-efficient kernel, on the CPU, with what they return beside their output.

Flash takes [b, s, H, d] tensors, or [tokens, H, d] with the documents' bounds. Everything else here is [b, H, s, d].
Dropout's mask follows from the seed and offset, which forward writes down and backward reads, and from the indices of
the document, the head, and the query and key within their document.
"""

import torch
import torch.nn.functional as F

from tests.simulated_gpu import philox


class Tile:
    """Attention of some queries to some keys. Its first row is entry `first` of the batch or of the documents."""

    def __init__(self, q, k, v, bias, scale, dropout, state, first=0):
        self.groups, self.scale = k.shape[1], q.shape[3] ** -0.5 if scale is None else scale
        self.q = q.float()
        self.k, self.v = (x.float().repeat_interleave(q.shape[1] // self.groups, 1) for x in (k, v))
        self.logits = self.q @ self.k.mT * self.scale + bias
        self.kept = 1.0
        if dropout:
            self.kept = (philox.uniform_by_place(state, self.logits.shape, first) >= dropout) / (1 - dropout)

    def forward(self):
        """A query that sees no key gets an output of 0 and a log-sum-exp of plus infinity."""
        lse = self.logits.logsumexp(-1)
        lse = lse.masked_fill(lse == -torch.inf, torch.inf)
        return ((self.logits - lse[..., None]).exp() * self.kept) @ self.v, lse

    def backward(self, grad, out, lse):
        grad, weights = grad.float(), (self.logits - lse[..., None]).exp()
        used = weights * self.kept
        grad_logits = (used * (grad @ self.v.mT) - weights * (grad * out).sum(-1, keepdim=True)) * self.scale
        per_head = grad_logits.mT @ self.q, used.mT @ grad
        return grad_logits @ self.k, *(x.unflatten(1, (self.groups, -1)).sum(2) for x in per_head)


def flash_bias(queries, keys, causal, left, right):
    """The causal mask and the window are aligned at the bottom right."""
    behind = torch.arange(-queries, 0)[:, None] - torch.arange(-keys, 0)
    bias, right = torch.zeros(behind.shape), 0 if causal else right
    if left is not None and left >= 0:
        bias.masked_fill_(behind > left, -torch.inf)
    if right is not None and right >= 0:
        bias.masked_fill_(behind < -right, -torch.inf)
    return bias


def documents(q, k, bounds_q, bounds_k, longest_q, longest_k, used_keys=None):
    """Yields the index of each document, its queries and its keys. Without bounds, all rows are one such part."""
    if bounds_q is None:
        yield 0, slice(0, q.shape[1]), slice(0, k.shape[1])
        return
    starts_q, starts_k = bounds_q.tolist(), bounds_k.tolist()
    for index in range(len(starts_q) - 1):
        end_k = starts_k[index + 1] if used_keys is None else starts_k[index] + used_keys[index].item()
        queries, keys = slice(starts_q[index], starts_q[index + 1]), slice(starts_k[index], end_k)
        for part, x, longest in ((queries, q, longest_q), (keys, k, longest_k)):
            # The real kernel would leave rows out, or reach past the tensor, with no error.
            if not 0 <= part.start <= part.stop <= min(len(x), part.start + longest):
                raise ValueError(f"document {index} is {part}, of {len(x)} tokens of which it may have {longest}")
        if queries.start < queries.stop or keys.start < keys.stop:
            yield index, queries, keys


def heads_first(x, rows):
    """Returns a view of these rows as [b, H, s, d]."""
    return (x if x.dim() == 4 else x[None])[:, rows].transpose(1, 2)


def flash_tiles(q, k, v, bounds, dropout, causal, state, options):
    scale, left, right = (options.pop(name, None) for name in ("scale", "window_size_left", "window_size_right"))
    used_keys = options.pop("seqused_k", None)
    if unknown := [name for name, value in options.items() if value is not None]:
        raise NotImplementedError(f"flash attention's {unknown[0]} is not simulated")
    for index, queries, keys in documents(q, k, *bounds, used_keys):
        bias = flash_bias(queries.stop - queries.start, keys.stop - keys.start, causal, left, right)
        inputs = heads_first(q, queries), heads_first(k, keys), heads_first(v, keys)
        yield Tile(*inputs, bias, scale, dropout, state, index), queries, keys


def flash_forward(q, k, v, bounds_q, bounds_k, longest_q, longest_k, dropout, causal, debug, state=(0, 0), **options):
    """The real kernel does not write the rows that belong to no document. Here they are NaN, in both passes."""
    out = torch.full(q.shape, torch.nan)
    lse = torch.full((len(q) if q.dim() == 4 else 1, q.shape[-2], q.shape[-3]), torch.nan)
    bounds = bounds_q, bounds_k, longest_q, longest_k
    for tile, queries, _ in flash_tiles(q, k, v, bounds, dropout, causal, state, options):
        heads_first(out, queries)[:], lse[..., queries] = tile.forward()
    return out, lse, philox.as_tensor(state).view(torch.uint64) if dropout else None


def flash_backward(grad, q, k, v, out, lse, *rest, **options):
    *bounds, dropout, causal, state, _ = rest
    state = state.view(torch.int64).tolist() if dropout else ()
    grads = [torch.full(x.shape, torch.nan) for x in (q, k, v)]
    lse = lse if q.dim() == 4 else lse[None]
    for tile, queries, keys in flash_tiles(q, k, v, bounds, dropout, causal, state, options):
        parts = tile.backward(heads_first(grad, queries), heads_first(out, queries), lse[..., queries])
        for whole, rows, part in zip(grads, (queries, keys, keys), parts):
            heads_first(whole, rows)[:] = part
    return grads


def sdpa_flash_forward(q, k, v, dropout=0.0, causal=False, debug=False, **options):
    out, lse, state = flash_forward(*swapped(q, k, v), None, None, 0, 0, dropout, causal, debug, **options)
    return out.transpose(1, 2), lse, None, None, None, None, state


def sdpa_flash_backward(grad, q, k, v, out, lse, bounds_q, bounds_k, *rest, **options):
    return swapped(*flash_backward(*swapped(grad, q, k, v, out), lse, None, None, *rest, **options))


def swapped(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def efficient_bias(q, k, bias, causal):
    """This kernel's causal mask is aligned at the top left."""
    mask = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1) if causal else 0.0
    return mask if bias is None else bias.float() + mask


def efficient_forward(q, k, v, bias, wants_lse, dropout=0.0, causal=False, scale=None, state=(0, 0)):
    """In a graph the kernel writes the seed and offset. Otherwise PyTorch has returned them on the host already."""
    out, lse = Tile(q, k, v, efficient_bias(q, k, bias, causal), scale, dropout, state).forward()
    padded = F.pad(lse, (0, -q.shape[2] % 32), value=torch.inf) if wants_lse else None
    return out, padded, *(philox.as_tensor(state) if dropout else ())


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, scale=None):
    state = (seed.item(), offset.item()) if dropout else ()
    tile = Tile(q, k, v, efficient_bias(q, k, bias, causal), scale, dropout, state)
    return tile.backward(grad, out, lse[..., : q.shape[2]])
