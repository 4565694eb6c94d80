"""Output shapes for tracing. Unlike the reference, these put no condition on a symbolic size."""

from typing import Any

import torch
from torch import Tensor


def _per(x: Tensor, values: int, dtype: torch.dtype) -> Tensor:
    """One element for each run of `values` along the last dimension."""
    return x.new_empty((*x.shape[:-1], (x.shape[-1] + values - 1) // values), dtype=dtype)


def group_range(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    return _per(x, group_size, torch.float32), _per(x, group_size, torch.float32)


def encode(x: Tensor, step: Tensor, offset: Any, seed: Any, bits: int, *_: Any) -> Tensor:
    return _per(x, 8 // bits, torch.uint8)


def quantize(x: Tensor, seed: Any, bits: int, group_size: int, *_: Any) -> tuple[Tensor, ...]:
    return _per(x, 8 // bits, torch.uint8), *group_range(x, group_size)


def dequantize(codes: Tensor, *rest: Any) -> Tensor:
    *_, width, _, dtype = rest
    return codes.new_empty((*codes.shape[:-1], width), dtype=dtype)


def fake_quantize(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def fake_quantize_(*_: Any) -> None:
    return None
