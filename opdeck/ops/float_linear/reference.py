"""The float product in plain torch."""

import torch
from torch import Tensor


def float_linear(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    if ends is None:
        y = x.to(wide) @ weight.to(wide).T
        return (y if bias is None else y + bias).to(x.dtype)
    rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)
    y = x.new_zeros(*x.shape[:-1], weight.shape[1])
    for index in reversed(range(len(weight))):
        own = float_linear(x, weight[index], None if bias is None else bias[index], None)
        y = torch.where(rows < ends[index], own, y)
    return y
