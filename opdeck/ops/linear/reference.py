"""The quantized products in plain torch.

The input is rounded to int8 too, with a step for each block of 32 values, so that kernels can use
integer dot products. That rounding is part of the operator, and the same on every device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck.ops.quantizer import reference as quantizer

from ._layout import BLOCK, Layout, unpack

# The most weights that are in float form at once.
_CHUNK = 1 << 22


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out_features: int,
    in_features: int,
    bits: int,
    group_size: int,
) -> Tensor:
    layout = Layout(out_features, in_features, bits, group_size)
    layout.check(weight)
    if x.shape[-1:] != (in_features,):
        raise RuntimeError(f"opdeck: x must end in {in_features} features, not {list(x.shape)}")
    if not x.is_floating_point():
        raise RuntimeError(f"opdeck: x must be a float tensor, not {x.dtype}")
    dtype = torch.promote_types(x.dtype, torch.float32)
    rounded = quantizer.fake_quantize(layout.to_groups(x.float()), None, 8, BLOCK, True)
    rounded = layout.from_groups(rounded).to(dtype)
    chunks = torch.arange(out_features, device=x.device).split(max(1, _CHUNK // in_features))
    y = torch.cat([F.linear(rounded, unpack(weight, rows, layout, dtype)) for rows in chunks], -1)
    return (y if bias is None else y + bias).to(x.dtype)


def quantized_linears(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    out_features: list[int],
    in_features: int,
    bits: int,
    group_size: int,
) -> Tensor:
    added: list[Tensor | None] = [*biases] or [None] * len(weights)
    layers = zip(weights, added, out_features, strict=True)
    return torch.cat(
        [quantized_linear(x, *layer, in_features, bits, group_size) for layer in layers], -1
    )


def weight_rows(
    weight: Tensor,
    indices: Tensor,
    dtype: torch.dtype,
    out_features: int,
    in_features: int,
    bits: int,
    group_size: int,
) -> Tensor:
    layout = Layout(out_features, in_features, bits, group_size)
    layout.check(weight)
    # Unlike indexing, index_select refuses a negative number and one among the padding rows.
    rows = torch.arange(out_features, device=weight.device).index_select(0, indices.flatten())
    values = unpack(weight, rows, layout, torch.float32).to(dtype)
    return values.contiguous().view(*indices.shape, in_features)
