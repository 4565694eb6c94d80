"""The gated activation in plain torch."""

import torch
from torch import Tensor


def check_arguments(x: Tensor) -> None:
    if x.dim() == 0 or x.shape[-1] % 2:
        raise RuntimeError(f"opdeck: x must end in an even size, not {list(x.shape)}")


def gated_silu(x: Tensor) -> Tensor:
    check_arguments(x)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    half = x.shape[-1] // 2
    return (torch.nn.functional.silu(wide[..., :half]) * wide[..., half:]).to(x.dtype).contiguous()
