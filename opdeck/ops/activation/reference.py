"""The activations in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import silu  # bound now, since the kernel follows no later patch to it

KINDS = ("identity", "relu", "gelu", "gelu_tanh", "silu")
_FUNCTIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.clone,
    F.relu,
    F.gelu,
    partial(F.gelu, approximate="tanh"),
    F.silu,
)


def bias_activation(x: Tensor, bias: Tensor | None, kind: int, gated: bool) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    wide, half = wide if bias is None else wide + bias, x.shape[-1] // 2
    function = _FUNCTIONS[kind]
    return (wide[..., :half] * function(wide[..., half:]) if gated else function(wide)).to(x.dtype)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


def gated_silu(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    half = x.shape[-1] // 2
    return (silu(wide[..., :half]) * wide[..., half:]).to(x.dtype)
