"""GGUF's block types as codes. `blocks` is uint8 `[rows, blocks, bytes]`."""

from collections.abc import Callable

import torch
from torch import Tensor

from opdeck.ops.linear.layout import BLOCK, Codes, Layout
from opdeck.quantization.formats.codes import check_grid, from_offsets
from opdeck.quantization.weight import QuantizedWeight, from_codes


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].contiguous().view(torch.float16).float()


def _nibbles(octets: Tensor) -> Tensor:
    return torch.cat([octets & 15, octets >> 4], -1)


def _int8(codes: Tensor, scale: Tensor) -> QuantizedWeight:
    codes, scale = codes.flatten(1).view(torch.int8), scale.flatten(1)
    check_grid(scale, layout := Layout(len(codes), codes.shape[1], 8, BLOCK))
    return from_codes(Codes(codes, scale, None), layout, torch.float32)


def _int4(codes: Tensor, scale: Tensor, offset: Tensor) -> QuantizedWeight:
    layout = Layout(len(codes), codes[0].numel(), 4, BLOCK)
    return from_offsets(codes.flatten(1), scale.flatten(1), offset.flatten(1), layout)


def _q5_0(blocks: Tensor) -> QuantizedWeight:
    fifth = torch.stack([blocks[..., 2:6] >> bit & 1 for bit in range(8)], -1).flatten(2)
    return _int8((_nibbles(blocks[..., 6:]) | fifth << 4) - 16, _half(blocks, 0))


def _q4_k(blocks: Tensor) -> QuantizedWeight:
    """Eight groups share two floats, which each multiplies by two 6-bit numbers of its own."""
    scales, minima, rest = blocks[..., 4:16].split(4, -1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    minima = torch.cat([minima & 63, rest >> 4 | minima >> 6 << 4], -1)
    codes = _nibbles(blocks[..., 16:].unflatten(-1, (4, 32)))
    return _int4(codes, _half(blocks, 0) * scales, -_half(blocks, 2) * minima)


# The types that are held exactly.
READERS: dict[str, Callable[[Tensor], QuantizedWeight]] = {
    "Q8_0": lambda blocks: _int8(blocks[..., 2:], _half(blocks, 0)),
    "Q5_0": _q5_0,
    "Q4_0": lambda blocks: _int4(
        _nibbles(blocks[..., 2:]), _half(blocks, 0), -8 * _half(blocks, 0)
    ),
    "Q4_1": lambda blocks: _int4(_nibbles(blocks[..., 4:]), _half(blocks, 0), _half(blocks, 2)),
    "Q4_K": _q4_k,
}
