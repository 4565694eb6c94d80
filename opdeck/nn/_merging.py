"""Puts changes that are smaller than a step into a quantized weight."""

import torch
from torch import Tensor

from opdeck.ops.linear import Codes, choose_layout

from ._weight import QuantizedWeight, from_codes

_GROUP_SIZE = 64


def with_small_changes(weight: QuantizedWeight, values: Tensor) -> Tensor:
    """`values` in int8, whatever `weight` has: int4 would lose an adapter in its own error.

    The nearest code would mostly be the old one. So a value goes up or down at random, and is right
    on average. The result depends on nothing but the arguments.
    """
    if not values.isfinite().all():
        raise ValueError("the merged weight holds a NaN or an infinity")
    size = weight.group_size if weight.bits == 8 and weight.packing != "reordered" else _GROUP_SIZE
    layout = choose_layout(values.shape[-2], values.shape[-1], 8, size)
    generator = torch.Generator().manual_seed(0)
    matrices = []
    for matrix in values.reshape(-1, *layout[:2]):
        groups = layout.to_groups(matrix.float())
        scale = groups.abs().amax(-1, keepdim=True) / 127
        noise = torch.rand(groups.shape, generator=generator, device="cpu").to(groups.device)
        codes = (groups / scale).nan_to_num_().add_(noise).floor_().clamp_(-127, 127)
        codes = layout.from_groups(codes).to(torch.int8)
        matrices.append(from_codes(Codes(codes, scale[..., 0], None), layout, weight.dtype))
    return torch.stack(matrices) if values.dim() == 3 else matrices[0]  # type: ignore[arg-type]
