"""DeepSpeed's `fp_quantizer` extension. A group is a row of bytes: codes, then an fp32 scale."""

import torch
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.ops.float_quantizer import operators

__all__ = ["dequantize", "get_scales", "quantize", "selective_dequantize"]

# By exponent and mantissa bits. The 8-bit ranges are torch's, so the codes are valid float8 values.
LARGEST = {(4, 3): 448.0, (5, 2): 57344.0, (4, 7): 510.0, (3, 2): 28.0, (2, 1): 6.0}
_SCALE_BYTES = 4


def quantize(
    out: Tensor, values: Tensor, group_size: int, stochastic: bool, bits: int, mantissa: int
) -> Tensor:
    element = _element(bits - 1 - mantissa, mantissa)
    rows = _rows(values.detach(), group_size, "values")
    noise = torch.rand_like(rows, dtype=torch.float32) if stochastic else None
    codes, scale = operators.encode_floats(rows, noise, group_size, *element, False)
    packed = torch.cat([codes, bit_cast(scale, torch.uint8)], 1)
    if out.dtype != torch.uint8 or out.numel() != packed.numel():
        raise ValueError(f"out must hold {packed.numel()} uint8 values")
    return out.copy_(packed.view(out.shape))


def dequantize(out: Tensor, packed: Tensor, group_size: int, mantissa: int, exponent: int) -> None:
    element, width = _element(exponent, mantissa), group_size * (1 + mantissa + exponent) // 8
    codes, scale = _rows(packed, width + _SCALE_BYTES, "bytes").split([width, _SCALE_BYTES], 1)
    if len(codes) * group_size != out.numel():
        raise ValueError(f"{len(codes)} groups of {group_size} do not fill {out.numel()} values")
    scale = get_scales(scale, len(codes))
    values = operators.decode_floats(codes, scale, group_size, *element, out.dtype)
    out.detach().copy_(values.view(out.shape))


def selective_dequantize(
    out: Tensor, packed: Tensor, indexes: Tensor, group_size: int, mantissa: int, exponent: int
) -> None:
    """`out[i]` takes entry `indexes[i]` of the first dimension."""
    groups = len(_rows(out.new_empty(out.shape[1:], device="meta"), group_size, "values"))
    width = group_size * (1 + mantissa + exponent) // 8 + _SCALE_BYTES
    chosen = _rows(packed, groups * width, "bytes").index_select(0, indexes.to(packed.device))
    dequantize(out, chosen, group_size, mantissa, exponent)


def get_scales(scale: Tensor, groups: int) -> Tensor:
    """The float32 that four bytes of each group hold."""
    return bit_cast(scale.flatten().clone(), torch.float32).view(groups, 1)


def _element(exponent: int, mantissa: int) -> tuple[int, int, float]:
    if (exponent, mantissa) not in LARGEST:
        raise ValueError(
            f"DeepSpeed has no format of {exponent} exponent and {mantissa} mantissa bits"
        )
    return exponent, mantissa, LARGEST[exponent, mantissa]


def _rows(tensor: Tensor, width: int, what: str) -> Tensor:
    if width < 1 or tensor.numel() % width:
        raise ValueError(f"{tensor.numel()} {what} do not make groups of {width}")
    return tensor.reshape(tensor.numel() // width, width)
