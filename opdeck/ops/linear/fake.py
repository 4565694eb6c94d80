"""Output shapes for tracing."""

from typing import Any

import torch
from torch import Tensor


def quantized_linear(x: Tensor, weight: Any, bias: Any, out_features: int, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def quantized_linears(x: Tensor, weights: Any, biases: Any, sizes: list[int], *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(sizes)))


def weight_rows(
    weight: Tensor, indices: Tensor, dtype: torch.dtype, rows: int, in_features: int, *_: Any
) -> Tensor:
    return weight.new_empty((*indices.shape, in_features), dtype=dtype)
