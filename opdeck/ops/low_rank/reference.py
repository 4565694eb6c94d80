"""The products of low-rank adapters in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def thin_linear(x: Tensor, weight: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide) @ weight.to(wide).T).to(x.dtype)


def add_low_rank(
    ys: Sequence[Tensor],
    x: Tensor,
    downs: Sequence[Tensor],
    ups: Sequence[Tensor],
    scales: Sequence[float],
) -> Tensor:
    terms = zip(ys, downs, ups, scales, strict=True)
    sums = [y + thin_linear(thin_linear(x, down), up) * scale for y, down, up, scale in terms]
    return torch.cat(sums, -1).to(ys[0].dtype)
