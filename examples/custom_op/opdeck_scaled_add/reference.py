"""The op in plain torch. It runs where no kernel can, and in float64 it judges the kernels."""

import torch
from torch import Tensor


def scaled_add(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    if not x.is_floating_point() or y.dtype != x.dtype:
        raise RuntimeError(f"x and y must have one float dtype, not {x.dtype} and {y.dtype}")
    if y.shape != x.shape:
        raise RuntimeError(f"y must have shape {list(x.shape)}, not {list(y.shape)}")
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide) + alpha * y.to(wide)).to(x.dtype).contiguous()
