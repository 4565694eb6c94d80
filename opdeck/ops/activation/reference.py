"""The activations in plain torch."""

import torch
from torch import Tensor


def gelu(x: Tensor) -> Tensor:
    return torch.nn.functional.gelu(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


def gated_silu(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    half = x.shape[-1] // 2
    return (torch.nn.functional.silu(wide[..., :half]) * wide[..., half:]).to(x.dtype)
