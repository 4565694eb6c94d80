"""Chooses the type in which a tensor is written, and encodes its bytes.

In order of preference, a quantized weight is written as:

1. the smallest block type that holds its values exactly;
2. the smallest that holds its codes once their scales are rounded to fp16, as for opdeck's int8,
   with a relative error of about 0.02%;
3. Q8_0, quantized again, as for act-order GPTQ, with an error of about 0.6%.

It is written as floats if its width is no multiple of 32, or if its scales are beyond fp16's range.
Floats are BF16 or F16 where that is exact, and otherwise F32.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.ops.linear.packings.layout import BLOCK, TILE
from opdeck.quantization.formats.gguf.reading import FLOATS
from opdeck.quantization.formats.gguf.rearranging import floats
from opdeck.quantization.packed_tensor import has_codes
from opdeck.quantization.weight import QuantizedWeight, codes_of

from .groups import Groups
from .packing import packers

_PIECE = 1 << 19  # values at a time, so that no large weight is ever unpacked whole
# fp16 scales are precise enough for a weight whose largest magnitude is between these.
_MIN_PEAK, _MAX_PEAK = 2.0**-10, 2.0**15


class Rounding(enum.Enum):
    NONE = enum.auto()
    SCALES = enum.auto()  # the codes stay, and their scales and offsets become fp16
    VALUES = enum.auto()  # the values are fitted anew


class Encoding(NamedTuple):
    kind: str  # ggml's name for the type
    rounding: Rounding = Rounding.NONE


def choose_encoding(tensor: Tensor) -> Encoding:
    """The encoding that the module's docstring describes."""
    if has_codes(tensor) and tensor.shape[-1] % BLOCK == 0:
        if kind := _smallest_block_type(tensor, Rounding.NONE):
            return Encoding(kind)
        peak = max(float(floats(piece).abs().max()) for piece in _pieces(tensor))
        if _MIN_PEAK <= peak <= _MAX_PEAK:
            if kind := _smallest_block_type(tensor, Rounding.SCALES):
                return Encoding(kind, Rounding.SCALES)
            return Encoding("Q8_0", Rounding.VALUES)
    # A type of 16 bits makes llama.cpp round the inputs to it too, so the model's own comes first.
    for kind in sorted(("BF16", "F16"), key=lambda kind: FLOATS[kind] != tensor.dtype):
        pieces = map(floats, _pieces(tensor))
        if all(torch.equal(piece.to(FLOATS[kind]).float(), piece) for piece in pieces):
            return Encoding(kind)
    return Encoding("F32")


def encode(tensor: Tensor, encoding: Encoding) -> Tensor:
    """uint8 `[rows, bytes]` on the CPU, with the rows of all of a stack's matrices."""
    encoded, done = None, 0
    for piece in _pieces(tensor):
        rows = _encode_rows(piece, encoding)
        if encoded is None:
            encoded = rows.new_empty(tensor.shape[:-1].numel(), rows.shape[1])
        encoded[done : done + len(rows)] = rows
        done += len(rows)
    assert encoded is not None
    return encoded


def _encode_rows(rows: Tensor, encoding: Encoding) -> Tensor:
    if encoding.kind in FLOATS:
        values = floats(rows)
        if not values.isfinite().all():
            raise ValueError("holds a NaN or an infinity")
        return values.to(FLOATS[encoding.kind]).contiguous().view(torch.uint8)
    packer, groups = packers()[encoding.kind], _groups(rows, encoding.rounding)
    if groups is None or (numbers := packer.numbers(groups)) is None:
        raise ValueError("changed while it was being saved")
    return packer.pack(numbers)


def _smallest_block_type(weight: Tensor, rounding: Rounding) -> str | None:
    kinds = list(packers())
    for piece in _pieces(weight):
        if (groups := _groups(piece, rounding)) is None:
            return None
        if not (kinds := [kind for kind in kinds if packers()[kind].numbers(groups)]):
            return None
    return kinds[0]


def _groups(rows: Tensor, rounding: Rounding) -> Groups | None:
    if rounding is Rounding.VALUES:
        blocks = floats(rows).unflatten(1, (-1, BLOCK))
        scale = (blocks.abs().amax(-1) / 127).half().float()
        levels = (blocks / scale[..., None]).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127)
        return Groups(levels.to(torch.int8), scale, None)
    if not (has_codes(rows) and isinstance(rows, QuantizedWeight)):
        return None
    if "divided" in rows.packing:  # its codes alone do not give its values
        return None
    codes, order = codes_of(rows)
    groups = Groups.of(codes, rows.code_layout) if order is None else None
    return groups.rounded() if groups and rounding is Rounding.SCALES else groups


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor in chunks of rows, on the CPU."""
    tensor, width = tensor.detach(), tensor.shape[-1]
    step = max(_PIECE // (TILE * width), 1) * TILE
    matrices: Sequence[Tensor]
    if has_codes(tensor):
        matrices = tensor.unbind() if tensor.dim() == 3 else [tensor]
    else:
        matrices = [tensor.reshape(-1, width)]
    for matrix in matrices:
        for start in range(0, len(matrix), step):
            yield matrix[start : start + step].cpu()
