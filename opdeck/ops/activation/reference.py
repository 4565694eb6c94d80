"""The activations in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import silu  # bound now, so that a later patch to it has no effect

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
    return activated(wide, bias, kind, gated).to(x.dtype)


def gated_activation(gate: Tensor, value: Tensor, kind: int) -> Tensor:
    return bias_activation(gate, None, kind, False) * value


def activated(x: Tensor, bias: Tensor | None, kind: int, gated: bool) -> Tensor:
    if bias is not None:
        x = x + bias
    function, half = _FUNCTIONS[kind], x.shape[-1] // 2
    return x[..., :half] * function(x[..., half:]) if gated else function(x)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


def gated_silu(x: Tensor) -> Tensor:
    return silu_of_halves(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


def silu_of_halves(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return silu(x[..., :half]) * x[..., half:]
