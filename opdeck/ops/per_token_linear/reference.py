"""The per-token products in plain torch.

Each row of the input is rounded to multiples of one step (its scale), and nothing is clipped. The
step suits the bulk of the row, so a few codes lie beyond int8. A kernel multiplies those outliers
separately, and each instruction set decides for itself which codes those are.

The step is fitted to sets of four columns, whose products AVX2 adds up in 16 bits: two neighbours,
and the two that are 16 further on. A set fits if neither its positive codes nor its negative ones
total 128. The sets fall into 16 classes, and the step comes from ranking each class's largest. That
is exact, so every kernel finds the same codes, and it takes one pass over the row.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import force_rounding
from opdeck.ops.activation.reference import bias_activation
from opdeck.ops.linear import reference as linear
from opdeck.ops.linear.packings.layout import BLOCK, Layout

_CLASSES = 16


def per_token_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, size: int, width: int, group_size: int
) -> Tensor:
    rows, layout = partial(linear.weight_rows, weight), Layout(size, width, 8, group_size)
    return linear.product(rounded(x), rows, bias, layout, None).to(x.dtype)


def per_token_linears(
    x: Tensor, weights: list[Tensor], biases: linear.Biases, sizes: list[int], *format: int
) -> Tensor:
    layers = zip(weights, biases or [None] * len(weights), sizes, strict=True)
    return torch.cat([per_token_linear(x, *layer, *format) for layer in layers], -1)


def per_token_feed_forward(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    kind: int,
    down: Tensor,
    down_bias: Tensor | None,
    out_features: int,
    hidden_features: int,
    in_features: int,
    group_size: int,
) -> Tensor:
    hidden = per_token_linear(x, up, up_bias, hidden_features, in_features, group_size)
    hidden = bias_activation(hidden, None, kind, False)
    return per_token_linear(hidden, down, down_bias, out_features, hidden_features, group_size)


def rounded(x: Tensor) -> Tensor:
    """In fp32 or wider. Its gradient goes straight through."""
    wide, values = x.to(torch.promote_types(x.dtype, torch.float32)), x.detach().float()
    step = step_of(values)
    codes = force_rounding(values * force_rounding(torch.ones_like(step) / step)).round()
    return codes.to(wide.dtype) * step + (wide - wide.detach())


def step_of(x: Tensor) -> Tensor:
    """`[..., 1]`. It is NaN for a row that is not finite."""
    width = x.shape[-1]
    # [..., pairs of blocks, the block, its half, the set, the neighbour]
    blocks = F.pad(x, (0, -width % (2 * BLOCK))).unflatten(-1, (-1, 2, 2, BLOCK // 4, 2))
    # Twice the larger of the positive values' total and the negative values'.
    sizes = _total(blocks.abs()) + _total(blocks).abs()
    ranked = sizes.amax(-3).flatten(-2).sort(descending=True).values[..., None, :]
    # The rank leaves about one set in 32 too large. The second term holds where more are huge.
    span = torch.minimum(ranked[..., _CLASSES * width // (width + 1536)], 1.5 * ranked[..., 12])
    # Codes stay small enough for fp32 to hold, and the step large enough to have a reciprocal.
    least = (ranked[..., 0] * 2.0**-22).clamp(min=torch.finfo(torch.float32).tiny)
    is_finite = sizes.isfinite().flatten(-3).all(-1, keepdim=True)
    return torch.maximum(span / 256, least).where(is_finite, torch.nan)


def _total(blocks: Tensor) -> Tensor:
    """Of each set, in one order."""
    halves = force_rounding(blocks[..., 0, :, :] + blocks[..., 1, :, :])
    return force_rounding(halves[..., 0] + halves[..., 1])
