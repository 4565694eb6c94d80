"""The graph's small operators in plain torch."""

import torch
from torch import Tensor

from opdeck._utils.tensors import has_values
from opdeck.op_builder.checks import require

COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, AT_LEAST = range(6)
_FUNCTIONS = (lambda x, y: x, torch.add, torch.sub, torch.mul, torch.div, torch.clamp_min)


def elementwise_(out: Tensor, x: Tensor, y: Tensor, function: int) -> None:
    out.copy_(_FUNCTIONS[function](x, y))


def place_(out: Tensor, dim: int, index: Tensor, x: Tensor) -> None:
    if index.is_cpu and has_values(index):
        at, size = int(index), out.shape[dim]
        require(0 <= at < size, "index ", at, " is out of range for ", size)
    out.index_copy_(dim, index, x)
