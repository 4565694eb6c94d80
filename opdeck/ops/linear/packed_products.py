"""torch's packed matrix products, for a device that has them and no kernel of ours.

torch does not document how they lay out int4, so each is tried on a small matrix before its use.
"""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from opdeck._utils import torch_internals as internals
from opdeck._utils.devices import traits_of
from opdeck._utils.errors import is_interruption
from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import KernelFallbackWarning
from opdeck.op_builder.contract.target import target_for
from opdeck.ops.quantizer import reference as quantizer

from .layout import Codes, Layout

MULTIPLE = 32  # of the rows and the columns that they take
_INT4_GROUPS = (32, 64, 128, 256)

Product = Callable[[Tensor, Tensor, Tensor, Layout], Tensor]


def product_for(x: Tensor, grid: Tensor, layout: Layout) -> Product | None:
    rows, width, bits, size = layout
    if rows < MULTIPLE or width % MULTIPLE or not x.numel() or x.dtype not in FLOAT_TYPES:
        return None
    if bits == 8 and grid.shape[1:] == (1, 1):
        product: Product = _int8
    elif size * bits // 4 in _INT4_GROUPS and width % size == 0 and grid.shape[2] == 8 // bits:
        product, bits = _int4 if bits == 4 else _int8_in_groups, 4
    else:
        return None
    if not _exists(bits, x.device.type):
        return None
    if (bits, x.device, x.dtype) not in _verdicts:
        if target_for(x.device.type).is_capturing():
            return None
        _verdicts[bits, x.device, x.dtype] = _is_right(bits, x.device, x.dtype)
    return product if _verdicts[bits, x.device, x.dtype] else None


def _int8(x: Tensor, weight: Tensor, grid: Tensor, layout: Layout) -> Tensor:
    scales = grid.flatten().to(x.dtype).contiguous()
    return internals.packed_product(8, x, weight.view(torch.int8), scales)


def _int4(x: Tensor, weight: Tensor, grid: Tensor, layout: Layout) -> Tensor:
    words = weight.view(torch.int32)
    if _int4_dims(x.device.type) == 4:
        words = words.view(len(weight) // 8, -1, 32, 1)
    numbers = grid.transpose(0, 1).to(x.dtype, memory_format=torch.contiguous_format, copy=True)
    numbers[..., 1].add_(numbers[..., 0], alpha=8)  # torch counts its codes from -8
    return internals.packed_product(4, x, words, layout.group_size, numbers)


def _int8_in_groups(x: Tensor, weight: Tensor, grid: Tensor, layout: Layout) -> Tensor:
    """torch's int8 has no groups, so the halves of each byte pass for two columns of int4."""
    inputs = torch.stack([x / 16, x], -1).flatten(1)
    # With its top bit flipped, a byte is 128 more than its code. The offset takes that away.
    grid = torch.cat([grid * 16, grid * (-128 * 16 / 17)], -1)
    return _int4(inputs, weight ^ 128, grid, layout._replace(group_size=2 * layout.group_size))


_verdicts: dict[tuple[int, torch.device, torch.dtype], bool] = {}


@cache
def _int4_dims(device_type: str) -> int | None:
    """It is kept as long as the verdicts are, so the shape that runs is the one that was tried."""
    return traits_of(device_type).packed_int4_dims


@cache
def _exists(bits: int, device_type: str) -> bool:
    if bits == 4 and _int4_dims(device_type) is None:
        return False
    name = f"aten::_weight_int{bits}pack_mm"
    return internals.has_kernel(name, internals.dispatch_key(device_type))


def _is_right(bits: int, device: torch.device, dtype: torch.dtype) -> bool:
    layout = Layout(64, 256, bits, 256 if bits == 8 else 32)
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(0)
        x, floats = (torch.randn(n, 256, generator=generator).float() for n in (16, 64))
        scheme = (bits, layout.group_size)
        weight, scale, offset = quantizer.quantize(floats, None, *scheme, bits == 8)
        grid = Codes(weight, scale, None if bits == 8 else offset).grid
        expected = x @ quantizer.fake_quantize(floats, None, *scheme, bits == 8).T
    try:
        for count in (1, len(x)):  # a single row has a kernel of its own
            parts = (x[:count].to(device, dtype), weight.to(device), grid.to(device))
            error = (_int8 if bits == 8 else _int4)(*parts, layout).cpu() - expected[:count]
            if not error.norm() <= max(4 * torch.finfo(dtype).eps, 1e-5) * expected[:count].norm():
                raise RuntimeError("it disagrees with the reference")
    except RuntimeError as error:
        if is_interruption(error):
            raise
        warnings.warn(
            f"opdeck unpacks int{bits} weights for {dtype} on {device}, which is slow. "
            f"torch's packed product failed: {error}",
            KernelFallbackWarning,
            stacklevel=2,
        )
        return False
    return True
