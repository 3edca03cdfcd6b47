"""Causal attention for one slice of a sequence, over its own keys and those of the slices before it.

There are two ways to do it without a length x length mask.

*Merging.* Attend to each tile of keys on its own, and weight the results by their shares of the softmax's
denominator, which the log-sum-exps give. Backward calls the kernel once per tile with the merged output and
log-sum-exp, and adds up. Without a mask or dropout, a tile is a whole slice's keys, used where they lie.

*Joining.* FlashAttention aligns its causal mask at the bottom right, so one call on the concatenated keys is right.
The joined copy lives only during the call, and backward makes it again.

Shapes: b rows, s positions, H query heads, G key and value heads, d the head's width.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from domino.attention.choice import LATENT_WIDTHS, choose
from domino.attention.flash_kernels import Flash2, Flash3, FlashKernel
from domino.attention.mask import AttentionMask, Band, Tile
from domino.attention.tile_kernels import Cpu, Cudnn, Efficient, Math, Scores, TileKernel, wide
from domino.private import entry
from domino.recompute import keeps_results, recall, remember

# The longest side of a tile that has a mask, dropout or stored scores. On a GPU it also keeps a tile's element count
# within the 32 bits in which the efficient kernel's backward works out its place in the random stream.
CPU_EDGE = 256
GPU_EDGE = 1024

_MERGING: dict[str, TileKernel] = {"cpu": Cpu(), "cudnn": Cudnn(), "efficient": Efficient(), "math": Math()}
_JOINING: dict[str, FlashKernel] = {"flash2": Flash2(), "flash3": Flash3()}


def merge(out: Tensor, lse: Tensor, tile_out: Tensor, tile_lse: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output, in `dtype`, and the log-sum-exp of attention over two sets of keys together. It may reuse `out`."""
    share = torch.sigmoid(tile_lse - lse).mT.unsqueeze(3)
    return wide(out).lerp_(wide(tile_out), share).to(dtype), torch.logaddexp(lse, tile_lse)


Merge = Callable[[Tensor, Tensor, Tensor, Tensor, torch.dtype], tuple[Tensor, Tensor]]
_Merging = tuple[TileKernel, AttentionMask, list[Band], Scores, Merge]
_Joining = tuple[FlashKernel, AttentionMask, Scores]


def attend(
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    mask: AttentionMask,
    dropout: float = 0.0,
    seed: int | torch.Generator = 0,
    backend: str = "auto",
    merge: Merge = merge,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Returns the attention output [b, s, H, e] for queries `q` [b, s, H, d].

    `keys` are blocks [b, s_j, G, d] in position order, from position 0 to the slice's end, with the slice's own last,
    and `values` are blocks [b, s_j, G, e]. Query head h reads key head h // (H / G). Scores are multiplied by `scale`,
    or else by 1 / sqrt(d). The same `seed` drops the same weights. Inside a CUDA graph it must be a generator on q's
    device, which the call advances. With `return_lse`, the result is the output and the scores' log-sum-exp [b, H, s],
    which has a gradient too. `sinks` [H] are logits that join each head's softmax, unscaled, and have no value.
    """
    lengths = tuple([block.shape[1] for block in keys])
    (_, length, heads, width), value_width = q.shape, values[0].shape[3]
    if sum(lengths) != mask.positions.stop or length != len(mask.positions) or lengths[-1] < length:
        raise ValueError(f"{length} queries and key blocks of {lengths} do not fit the slice at {mask.positions}")
    if not 0 <= dropout < 1:
        raise ValueError(f"attention dropout must be at least 0 and less than 1, not {dropout}")
    if not heads:
        # A rank without heads still takes part in backward's collectives, so its inputs stay in the graph.
        lse = q.sum(3) + sum(block.sum() for block in (*keys, *values))
        out = lse.unsqueeze(3).expand(-1, -1, -1, value_width)
        return (out, lse.mT) if return_lse else out

    # The last block may hold earlier keys too, which are then a tile of their own.
    tiled = lengths if lengths[-1] == length else (*lengths[:-1], lengths[-1] - length, length)
    name = choose(q.device, q.dtype, width, tiled, mask.plain, dropout, backend, value_width)
    name = "efficient" if return_lse and name in _JOINING else name  # their log-sum-exp has no fixed shape
    scores = Scores(width**-0.5 if scale is None else scale, dropout, _generator(seed, q) if dropout else None)
    if width != value_width or name not in ("cpu", "math"):
        key_room, value_room = _kernel_widths(name, width, value_width)
        q, *keys = (_aligned(x, key_room) for x in (q, *keys))
        values = [_aligned(x, value_room) for x in values]
    blocks, one_width = [*keys, *values], q.shape[3] == values[0].shape[3]
    # PyTorch and FlashAttention differentiate the simplest calls themselves, but cannot start from a kept output.
    simple = sinks is None and not keeps_results()
    whole = simple and mask.plain and lengths == (length,) and not return_lse
    if whole and name == "cpu":
        q, k, v = q.transpose(1, 2), blocks[0].transpose(1, 2), blocks[1].transpose(1, 2)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scores.scale, enable_gqa=True)
        out = out.transpose(1, 2)
    elif whole and name == "cudnn":
        out = Cudnn().whole(q, blocks[0], blocks[1], scores.scale)
    elif name == "flash2" and len(keys) == 1 and one_width and not mask.has_documents and simple:
        out = _JOINING[name].forward(q, blocks[0], blocks[1], mask, scores)[0]
    elif name in _JOINING:
        out = _joined((_JOINING[name], mask, scores), sinks, q, *blocks)
    else:
        bounded = dropout or not mask.plain or name == "math"
        bands = mask.bands(lengths, (CPU_EDGE if q.is_cpu else GPU_EDGE) if bounded else None, dropout > 0)
        out, lse = _merged((_MERGING[name], mask, bands, scores, merge), sinks, q, *blocks)
    out = out if out.shape[3] == value_width else out[..., :value_width]
    return (out, lse) if return_lse else out


def _generator(seed: int | torch.Generator, q: Tensor) -> torch.Generator | None:
    if isinstance(seed, torch.Generator):
        return seed
    return None if q.is_meta else torch.Generator(q.device).manual_seed(seed)


def _kernel_widths(kernel: str, width: int, value_width: int) -> tuple[int, int]:
    """Returns the widths to which keys and values are padded. Zeros change no score and no output.

    Latent attention's values stay narrow for cuDNN, which takes them so, and for FlashAttention, which gets a padded
    copy that lives only during the call.
    """
    if (width, value_width) == LATENT_WIDTHS and kernel in ("cudnn", *_JOINING):
        return LATENT_WIDTHS
    common = max(width, value_width)
    return common + -common % 8, common + -common % 8


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])).contiguous()


def _aligned(x: Tensor, width: int) -> Tensor:
    """Returns `x` as CUDA kernels want it: dimensions in order, and each head on a 16-byte boundary.

    Zeros widen a head.
    """
    if x.shape[3] < width:
        return _widened(x, width)
    row, position, head, entry = x.stride()
    if entry == 1 and row >= position >= head > 0 and not (row | position | head | int(x.storage_offset())) % 8:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _halves(blocks: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]


def _part(x: Tensor, positions: slice) -> Tensor:
    return x if positions.stop - positions.start == x.shape[1] else x[:, positions]


def _add(total: Tensor | None, like: Tensor, positions: slice, part: Tensor) -> Tensor:
    """Adds a tile's share to a gradient, in at least fp32. A share that is the whole gradient is not copied."""
    if total is None and part.shape == like.shape:
        return part
    total = wide(like.new_zeros(like.shape) if total is None else total)
    _part(total, positions).add_(part)
    return total


def _tile_scores(scores: Scores, mask: AttentionMask, band: Band, tile: Tile, dtype: torch.dtype) -> Scores:
    bias = mask.bias(band, tile, dtype) if tile.masked else None
    return Scores(scores.scale, scores.dropout, scores.generator, tile.causal, bias)


def _sink(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Merges a key without a value into `out`, in place, and returns the new log-sum-exp.

    Given those two, a kernel's backward is right as it is. `lse` is [b, H, s], or [H, tokens] for packed documents.
    """
    total = torch.logaddexp(lse, sinks.to(lse.dtype).unsqueeze(1))
    out.mul_((lse - total).exp_().mT.unsqueeze(-1))
    return total


def _sink_grad(grad: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    pull = -(wide(grad) * out).sum(-1).mT
    shares = (sinks.unsqueeze(1) - lse).exp_() * (pull if grad_lse is None else pull + grad_lse)
    return shares.movedim(-2, 0).flatten(1).sum(1).to(sinks.dtype)


class _Merged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Merging, sinks: Tensor | None, q: Tensor, *blocks: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, states = recall() or remember(*_Merged._attend(call, sinks, q, blocks))
        ctx.save_for_backward(sinks, q, out, lse, *blocks)
        ctx.call = *call[:4], states
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def _attend(call: _Merging, sinks: Tensor | None, q: Tensor, blocks: Sequence[Tensor]) -> tuple[Any, ...]:
        """Returns the output, its log-sum-exp, and what each tile's backward needs to repeat its dropout."""
        kernel, mask, bands, scores, merge = call
        keys, values = _halves(blocks)
        outs, lses, states = [], [], []
        for band in bands:
            queries = _part(q, band.queries)
            for tile in band.tiles:
                k, v = _part(keys[tile.block], tile.keys), _part(values[tile.block], tile.keys)
                tile_scores = _tile_scores(scores, mask, band, tile, q.dtype)
                tile_out, tile_lse, state = kernel.forward(queries, k, v, tile_scores)
                states.append(state)
                if tile is band.tiles[0]:
                    out, lse = tile_out, tile_lse
                    continue
                if tile.masked:
                    # What a kernel returns for a query that sees nothing differs: 0, an infinity or NaN.
                    blind = mask.blind(band, tile)
                    tile_lse.masked_fill_(blind[:, None], -torch.inf)
                    tile_out.masked_fill_(blind[:, :, None, None], 0)
                out, lse = merge(out, lse, tile_out, tile_lse, q.dtype if tile is band.tiles[-1] else lse.dtype)
            outs.append(out.to(q.dtype))
            lses.append(lse)
        out, lse = (outs[0].contiguous(), lses[0]) if len(bands) == 1 else (torch.cat(outs, 1), torch.cat(lses, 2))
        return out, lse if sinks is None else _sink(out, lse, sinks), states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        sinks, q, out, lse, *blocks = ctx.saved_tensors
        grad = torch.zeros_like(out) if grad is None else grad
        grads = _Merged._gradients(ctx.call, grad, q, out, lse, blocks)
        if grad_lse is not None:
            # A kernel gives each score its weight times (grad . value - grad . out). With values of 0, that can be
            # made the weight times `grad_lse`, which is the log-sum-exp's own gradient.
            (keys, values), unit, carrier = _halves(blocks), torch.zeros_like(out), torch.zeros_like(out)
            unit[..., 0], carrier[..., 0] = 1, -grad_lse.mT
            more = _Merged._gradients(ctx.call, unit, q, carrier, lse, [*keys, *map(torch.zeros_like, values)])
            grads[: 1 + len(keys)] = [a if a is None else a + b for a, b in zip(grads, more[: 1 + len(keys)])]
        return None, None if sinks is None else _sink_grad(grad, grad_lse, out, lse, sinks), *grads

    @staticmethod
    def _gradients(call: Any, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, blocks: Sequence[Tensor]) -> list[Any]:
        kernel, mask, bands, scores, states = call
        keys, values = _halves(blocks)
        grad_q = None
        grad_keys: list[Tensor | None] = [None] * len(keys)
        grad_values = grad_keys.copy()
        grad, states = grad.contiguous(), iter(states)
        for band in bands:
            band_grad, band_q, band_out = (_part(x, band.queries) for x in (grad, q, out))
            band_lse = lse if len(bands) == 1 else lse[:, :, band.queries]
            for tile in band.tiles:
                j, tile_scores = tile.block, _tile_scores(scores, mask, band, tile, q.dtype)
                k, v = _part(keys[j], tile.keys), _part(values[j], tile.keys)
                dq, dk, dv = kernel.backward(band_grad, band_q, k, v, band_out, band_lse, tile_scores, next(states))
                if len(bands) == 1 and tile is band.tiles[-1] and grad_q is not None:
                    grad_q.add_(dq)  # the last sum is rounded at once, so it needs no fp32 copy
                else:
                    grad_q = _add(grad_q, q, band.queries, dq)
                grad_keys[j] = _add(grad_keys[j], keys[j], tile.keys, dk)
                grad_values[j] = _add(grad_values[j], values[j], tile.keys, dv)
        return [grad_q, *grad_keys, *grad_values]


def _pack(x: Tensor, mask: AttentionMask) -> Tensor:
    return x.flatten(0, 1) if mask.has_documents else x


def _join(blocks: Sequence[Tensor], mask: AttentionMask) -> Tensor:
    skipped, parts = mask.documents.skipped_keys if mask.has_documents else 0, []
    for block in blocks:
        if skipped < block.shape[1]:
            parts.append(block[:, skipped:] if skipped > 0 else block)
        skipped -= block.shape[1]
    return _pack(parts[0] if len(parts) == 1 else torch.cat(parts, 1), mask)


def _unjoin(grad: Tensor, blocks: Sequence[Tensor], mask: AttentionMask) -> tuple[Tensor, ...]:
    rows, _, _, width = blocks[0].shape
    if grad.shape[-1] > width:
        grad = grad[..., :width]
    if mask.has_documents:
        grad = grad.unflatten(0, (rows, -1))
        if skipped := mask.documents.skipped_keys:
            grad = F.pad(grad, (0, 0, 0, 0, skipped, 0))
    return grad.split_with_sizes([block.shape[1] for block in blocks], 1)


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Joining, sinks: Tensor | None, q: Tensor, *blocks: Tensor) -> Tensor:
        out, lse, state = recall() or remember(*_Joined._attend(call, sinks, q, blocks))
        ctx.save_for_backward(sinks, q, out, lse, *blocks)
        ctx.call = *call, state
        return out.unflatten(0, q.shape[:2]) if call[1].has_documents else out

    @staticmethod
    def _attend(call: _Joining, sinks: Tensor | None, q: Tensor, blocks: Sequence[Tensor]) -> tuple[Any, ...]:
        kernel, mask, scores = call
        keys, values = _halves(blocks)
        k, v = _join(keys, mask), _widened(_join(values, mask), q.shape[3])
        out, lse, state = kernel.forward(_pack(q, mask), k, v, mask, scores)
        if values[0].shape[3] < q.shape[3]:
            out = out[..., : values[0].shape[3]].contiguous()
        return out, lse if sinks is None else _sink(out, lse, sinks), state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel, mask, scores, state = ctx.call
        sinks, q, out, lse, *blocks = ctx.saved_tensors
        keys, values = _halves(blocks)
        grad, k = _pack(grad, mask), _join(keys, mask)
        d_sinks = None if sinks is None else _sink_grad(grad, None, out, lse, sinks)
        grad, v, out = (_widened(x, q.shape[3]) for x in (grad, _join(values, mask), out))
        dq, dk, dv = kernel.backward(grad, _pack(q, mask), k, v, (out, lse, state), mask, scores)
        return None, d_sinks, dq.reshape(q.shape), *_unjoin(dk, keys, mask), *_unjoin(dv, values, mask)


_merged, _joined = entry(_Merged), entry(_Joined)
