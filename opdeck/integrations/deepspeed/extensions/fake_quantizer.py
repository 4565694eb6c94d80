"""The `ds_quantize_*` family: quantize and dequantize in place, on DeepSpeed's grids."""

from functools import partial

import torch
from torch import Tensor

from opdeck.ops.quantizer import operators

from .groups import as_groups

__all__ = [
    "ds_quantize_asym_fp16",
    "ds_quantize_asym_fp32",
    "ds_quantize_fp16",
    "ds_quantize_fp32",
    "ds_sr_quantize_asym_fp16",
    "ds_sr_quantize_asym_fp32",
    "ds_sr_quantize_fp16",
    "ds_sr_quantize_fp32",
]

_PADDING = 1e-5  # DeepSpeed widens every range by this, so that no step is zero


@torch.no_grad()
def _quantize_(values: Tensor, groups: int, bits: int, symmetric: bool, stochastic: bool) -> Tensor:
    if not 1 <= bits <= 16:
        raise ValueError(f"bits must be from 1 to 16, not {bits}")
    rows = as_groups(values, groups)
    least, greatest = operators.group_range(rows, rows.shape[1])
    if symmetric:
        span, offset = 2 * torch.maximum(-least, greatest), None
        low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    else:
        span, offset = greatest - least, least
        # DeepSpeed does not clamp its asymmetric rounding to nearest, which has one more level.
        low, high = 0, (2**bits - 1 if stochastic else 2**bits)
    step = (span + _PADDING) / 2**bits
    to_grid = _through_bytes if bits <= 8 else _through_floats
    return values.copy_(to_grid(rows, step, offset, low, high, stochastic).view(values.shape))


def _through_bytes(
    rows: Tensor, step: Tensor, offset: Tensor | None, low: int, high: int, stochastic: bool
) -> Tensor:
    size = rows.shape[1]
    seed = torch.randint(2**32, (2,), device=rows.device) if stochastic else None
    codes = operators.encode(rows, step, offset, seed, 8, size, low, min(high, 255))
    result = operators.dequantize(codes, step, offset, 8, size, size, low < 0, rows.dtype)
    if high > 255 and offset is not None:  # the one level that a byte has no room for
        top = high * step + offset
        result = torch.where(rows > top - step / 2, top.to(rows.dtype), result)
    return result


def _through_floats(
    rows: Tensor, step: Tensor, offset: Tensor | None, low: int, high: int, stochastic: bool
) -> Tensor:
    origin = 0.0 if offset is None else offset
    codes = (rows.float() - origin).div_(step)
    codes = codes.add_(torch.rand_like(codes)).floor_() if stochastic else codes.round_()
    return codes.clamp_(low, high).mul_(step).add_(origin).contiguous()


# The kernels take any float dtype, so the suffix makes no difference.
ds_quantize_fp32 = ds_quantize_fp16 = partial(_quantize_, symmetric=True, stochastic=False)
ds_sr_quantize_fp32 = ds_sr_quantize_fp16 = partial(_quantize_, symmetric=True, stochastic=True)
ds_quantize_asym_fp32 = partial(_quantize_, symmetric=False, stochastic=False)
ds_sr_quantize_asym_fp32 = partial(_quantize_, symmetric=False, stochastic=True)
ds_quantize_asym_fp16, ds_sr_quantize_asym_fp16 = ds_quantize_asym_fp32, ds_sr_quantize_asym_fp32
