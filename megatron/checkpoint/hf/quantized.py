"""Weights that are published in FP8 or MXFP4, as tensors of plain numbers. Each piece is decoded when it is read.

The results are exact: FP8 times its scale is held in fp32, and MXFP4 in bf16.
"""

from functools import partial

import torch
from torch import Tensor

from megatron.checkpoint.hf.family import Settings, Unsupported
from megatron.checkpoint.pieces import Piece, Shape, Stored

FP8_BLOCK = (128, 128)  # unless the config says otherwise
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits. The fourth is the sign.
EXPONENT_BIAS = 127


def method_of(config: Settings) -> str | None:
    """Returns fp8, mxfp4, or None for plain weights. Any other quantization is refused."""
    if not (settings := config.get("quantization_config")):
        return None
    if (method := settings.get("quant_method")) not in ("fp8", "mxfp4"):
        raise Unsupported(
            f"quantized weights (quantization_config with quant_method {method!r})",
            "Load a copy whose weights are plain, or whose quant_method is fp8 or mxfp4.",
        )
    return str(method)


def decoded(tensors: dict[str, Stored], config: Settings) -> dict[str, Stored]:
    """Returns the tensors with each quantized one in the place of its codes and scales."""
    method, found = method_of(config), dict(tensors)
    for name, stored in tensors.items():
        if method == "fp8" and f"{name}_scale_inv" in tensors:
            block = config["quantization_config"].get("weight_block_size") or FP8_BLOCK
            found[name] = _fp8(name, stored, found.pop(f"{name}_scale_inv"), tuple(block))
        elif method == "fp8" and name.endswith("activation_scale"):  # only inference in FP8 reads it
            del found[name]
        elif method == "mxfp4" and name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            found[stem] = _mxfp4(stem, found.pop(name), found.pop(f"{stem}_scales"))
    return found


def _fp8(name: str, codes: Stored, scales: Stored, block: Shape) -> Stored:
    """A matrix has a scale for each block, or a single one. Experts may be stacked on a leading dim."""
    if all(count == 1 for count in scales.shape):
        block = codes.shape
    else:
        block = (*[1] * (len(codes.shape) - 2), *(codes.shape[-2:] if scales.shape[-2:] == (1, 1) else block))
    counts = tuple(-(-size // step) for size, step in zip(codes.shape, block, strict=True))
    if block != codes.shape and scales.shape != counts:
        raise ValueError(f"{name} has scales of shape {list(scales.shape)}, and its blocks call for {list(counts)}")

    def decode(piece: Piece) -> Tensor:
        factors = scales.read().view(counts)
        factors = (factors.view(torch.float8_e8m0fnu) if factors.dtype == torch.uint8 else factors).float()
        for dim, (first, size, step) in enumerate(zip(piece.start, piece.size, block)):
            factors = factors.index_select(dim, torch.arange(first, first + size) // step)
        return factors.mul_(piece.view(piece.blob()).float())

    return Stored(codes.shape, torch.float32, [Piece(p.start, p.size, partial(decode, p)) for p in codes.pieces])


def _mxfp4(name: str, codes: Stored, exponents: Stored) -> Stored:
    """Takes [experts, out, groups, bytes] with two codes a byte and an exponent a group. Returns [experts, in, out]."""
    experts, rows, groups, width = codes.shape
    if exponents.shape != codes.shape[:3] or {codes.dtype, exponents.dtype} != {torch.uint8}:
        raise ValueError(f"the blocks and the scales of {name} do not fit each other")

    def decode(expert: int) -> Tensor:
        table = torch.tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)], dtype=torch.bfloat16)
        pairs, powers = (each.rows(expert, 1).read().int() for each in (codes, exponents))
        values = table[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]
        return values.mul_(torch.exp2(powers - EXPONENT_BIAS).unsqueeze(-1)).flatten(-2).mT

    size = (1, 2 * groups * width, rows)
    pieces = [Piece((expert, 0, 0), size, partial(decode, expert)) for expert in range(experts)]
    return Stored((experts, *size[1:]), torch.bfloat16, pieces)
