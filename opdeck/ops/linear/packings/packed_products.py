"""torch's packed matrix products, for a device that has them and no kernel of ours.

Each takes `codes` and `numbers`, with the rows padded to a multiple of 32:

- `_weight_int8pack_mm`: int8 `[rows, columns]`, and a scale for each row.
- `_weight_int4pack_mm`: uint8 pairs of codes, and `[groups, rows * 2]` scales and zeros. A value is
  `(code - 8) * scale + zero`. The codes are `[rows, bytes]` on Apple's and Intel's GPUs, and
  `[rows / 8, bytes / 16, 8, 16]` in the order of a tensor core's operand on NVIDIA's.

torch's int8 has no groups, so each byte of a grouped int8 weight is treated as two columns of int4.
torch documents none of this, so each product is tested on a small matrix, once for each device and
dtype. If it fails in every order of codes, the weight is dequantized instead, with a warning.
"""

import math
import warnings
from enum import Enum

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils import torch_internals as internals
from opdeck._utils.devices import is_eager, traits_of
from opdeck._utils.errors import is_interruption
from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import KernelFallbackWarning
from opdeck.op_builder.contract.target import target_for
from opdeck.ops.quantizer import reference as quantizer

from .layout import Codes, Layout

_MULTIPLE = 32  # of the rows, the columns and the int4 groups that they take
_LARGEST_GROUP = 256
_SIGN_BIT = 128


class Form(Enum):
    """Which product a weight is packed for."""

    INT8 = "int8"
    INT4 = "int4"
    SHUFFLED_INT4 = "shuffled int4"


_verdicts: dict[tuple[int, torch.device, torch.dtype], Form | None] = {}


def form_for(
    layout: Layout, device: torch.device, dtype: torch.dtype, *, has_offset: bool = False
) -> Form | None:
    """For int8, or int4 with offsets, in whole groups. None if no product takes it."""
    if layout.in_features % _MULTIPLE or dtype not in FLOAT_TYPES:
        return None
    is_plain_int8 = layout.bits == 8 and layout.groups == 1 and not has_offset
    if is_plain_int8 and (form := _checked(8, device, dtype)):
        return form
    return _checked(4, device, dtype) if _int4_group(layout) >= _MULTIPLE else None


def form_of(codes: Tensor) -> Form:
    if codes.dtype is torch.int8:
        return Form.INT8
    return Form.SHUFFLED_INT4 if codes.dim() == 4 else Form.INT4


def pack(
    weight: Tensor, grid: Tensor, form: Form, dtype: torch.dtype, layout: Layout
) -> tuple[Tensor, Tensor]:
    """The codes and the numbers of a matrix that is packed in rows."""
    if not is_eager(grid.device.type):  # a lazy device lacks some of the views below
        grid = grid.cpu()
    grid = grid.float()
    if spare := -len(weight) % _MULTIPLE:
        weight, grid = F.pad(weight, (0, 0, 0, spare)), F.pad(grid, (0, 0, 0, 0, 0, spare))
    scale = grid[..., 0]
    if form is Form.INT8:
        return weight.to(torch.int8), scale[:, 0].to(weight.device, dtype, copy=True)
    if layout.bits == 4:
        zero = grid[..., 1] + 8 * scale
    else:
        # With its top bit flipped, a byte is 128 more than its code. torch takes 8 from each half,
        # and so 136 from the byte. The zero counts 17/16 times, and gives the other 8 back.
        weight, scale, zero = weight ^ _SIGN_BIT, 16 * scale, scale * (8 * 16 / 17)
        if grid.shape[-1] == 2:
            zero = zero + grid[..., 1] * (16 / 17)
    repeats = layout.group_size * layout.bits // 4 // _int4_group(layout)
    pairs = torch.stack([scale, zero], -1).repeat_interleave(repeats, 1).to(dtype)
    numbers = pairs.transpose(0, 1).flatten(1).contiguous().to(weight.device)
    return _shuffled(weight) if form is Form.SHUFFLED_INT4 else weight, numbers


def bytes_of(codes: Tensor, layout: Layout, rows: Tensor | None = None) -> Tensor:
    """Undoes `pack`, for all rows or those with these numbers."""
    if (form := form_of(codes)) is not Form.SHUFFLED_INT4:
        octets = codes[: layout.out_features] if rows is None else codes[rows]
    elif rows is None:
        octets = _in_order(codes.transpose(1, 2).flatten(0, 1)[: layout.out_features])
    else:
        octets = _in_order(codes[rows >> 3, :, rows & 7])
    if form is Form.INT8:
        return octets.to(torch.uint8)
    return octets ^ _SIGN_BIT if layout.bits == 8 else octets


def unpacked_bytes(codes: Tensor, layout: Layout) -> Tensor:
    """`bytes_of`, except that int8 codes stay as they are."""
    return codes[: layout.out_features] if codes.dtype is torch.int8 else bytes_of(codes, layout)


def bytes_of_stack(codes: Tensor, layout: Layout) -> Tensor:
    """Undoes `pack` for several matrices at once. int8 codes stay as they are."""
    if codes.dtype is not torch.int8:
        padded = layout.out_features + -layout.out_features % _MULTIPLE
        joined = layout._replace(out_features=len(codes) * padded)
        codes = bytes_of(codes.flatten(0, 1), joined).unflatten(0, (len(codes), -1))
    return codes[:, : layout.out_features]


def multiply(x: Tensor, codes: Tensor, numbers: Tensor, layout: Layout) -> Tensor:
    """For a matrix `x`. The result has a column for each row of the padding too."""
    if codes.dtype is torch.int8:
        return internals.packed_product(8, x.contiguous(), codes, numbers).to(x.dtype)
    if layout.bits == 8:
        x = torch.stack([x / 16, x], -1).flatten(1)
    numbers, words = numbers.view(len(numbers), -1, 2), codes.view(torch.int32)
    if traits_of(x.device.type).packed_int4_dims == 4:
        words = words.view(numbers.shape[1] // 8, -1, 32, 1)
    return internals.packed_product(4, x.contiguous(), words, _int4_group(layout), numbers)


def nibbles_of(octets: Tensor) -> Tensor:
    """Each byte's low half, and then its high half."""
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _int4_group(layout: Layout) -> int:
    """The largest that the product takes. A group of ours may be several of those."""
    return math.gcd(layout.group_size * layout.bits // 4, _LARGEST_GROUP)


def _shuffled(weight: Tensor) -> Tensor:
    """Of 32 columns, word `j` has columns `2j + 8i`, and then `2j + 8i + 1`, for each `i`."""
    nibbles = nibbles_of(weight).view(len(weight) // 8, 8, -1, 4, 4, 2).permute(0, 2, 1, 4, 5, 3)
    return quantizer.pack(nibbles.flatten(3), 4).contiguous()


def _in_order(blocks: Tensor) -> Tensor:
    """Undoes that for `[rows, blocks, 16]` bytes."""
    nibbles = nibbles_of(blocks).unflatten(2, (4, 2, 4)).permute(0, 1, 4, 2, 3)
    return quantizer.pack(nibbles.flatten(1), 4)


def _checked(bits: int, device: torch.device, dtype: torch.dtype) -> Form | None:
    if (key := (bits, device, dtype)) in _verdicts:
        return _verdicts[key]
    # A mere call could succeed through a fallback that copies the weight to the host.
    name, dims = f"aten::_weight_int{bits}pack_mm", traits_of(device.type).packed_int4_dims
    exists = internals.has_kernel(name, internals.dispatch_key(device.type))
    if not exists or (bits == 4 and dims is None) or target_for(device.type).is_capturing():
        return None
    forms = [Form.INT8] if bits == 8 else [Form.INT4, Form.SHUFFLED_INT4][: 1 + (dims == 4)]
    for form in forms:
        try:
            _try(form, device, dtype)
        except RuntimeError as error:
            if is_interruption(error):
                raise
            failure = error
        else:
            return _verdicts.setdefault(key, form)
    warnings.warn(
        f"opdeck unpacks int{bits} weights for {dtype} on {device}, which is slow. "
        f"torch's packed product failed: {failure}",
        KernelFallbackWarning,
        stacklevel=2,
    )
    return _verdicts.setdefault(key, None)


def _try(form: Form, device: torch.device, dtype: torch.dtype) -> None:
    """Raises `RuntimeError` unless the product is right."""
    is_int8 = form is Form.INT8
    layout = Layout(64, 256, 8, 256) if is_int8 else Layout(64, 256, 4, 32)
    with torch.device("cpu"), internals.without_autocast():
        generator = torch.Generator().manual_seed(0)
        x, floats = (
            torch.randn(n, 256, generator=generator, dtype=torch.float32) for n in (16, 64)
        )
        scheme = (layout.bits, layout.group_size, is_int8)
        weight, scale, offset = quantizer.quantize(floats, None, *scheme)
        grid = Codes(weight, scale, None if is_int8 else offset).grid
        expected = x @ quantizer.fake_quantize(floats, None, *scheme).T
        codes, numbers = (part.to(device) for part in pack(weight, grid, form, dtype, layout))
        for count in (1, len(x)):  # a single row has a kernel of its own
            error = multiply(x[:count].to(device, dtype), codes, numbers, layout).cpu()
            error = error - expected[:count]
            if not error.norm() <= max(4 * torch.finfo(dtype).eps, 1e-5) * expected[:count].norm():
                raise RuntimeError("it disagrees with the reference")
