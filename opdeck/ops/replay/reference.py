"""The graph's small operators in plain torch."""

import enum
from collections.abc import Callable

import torch
from torch import Tensor

from opdeck._utils.tensors import has_values
from opdeck.op_builder.checks import require


class Function(enum.IntEnum):
    """What `elementwise_` computes: in fp32 if either input is a float, and otherwise in int64."""

    COPY, ADD, SUBTRACT, MULTIPLY, AT_LEAST, AT_MOST, LESS, LESS_EQUAL, EQUAL, NOT_EQUAL = range(10)
    DIVIDE, RECIPROCAL_ROOT, FLOOR = range(10, 13)
    AND, OR, FLOOR_DIVIDE, REMAINDER = range(13, 17)

    def takes(self, *, floats: bool) -> bool:
        return self < Function.DIVIDE or floats == (self < Function.AND)


_FUNCTIONS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    *(lambda x, y: x, torch.add, torch.sub, torch.mul, torch.clamp_min, torch.clamp_max),
    *(torch.lt, torch.le, torch.eq, torch.ne),
    *(torch.div, lambda x, y: x.rsqrt(), lambda x, y: x.floor()),
    *(torch.bitwise_and, torch.bitwise_or, torch.floor_divide, torch.remainder),
)


def elementwise_(out: Tensor, x: Tensor, y: Tensor, function: int) -> None:
    if function == Function.COPY:
        out.copy_(x)
        return
    if function >= Function.FLOOR_DIVIDE and y.is_cpu and has_values(y) and y.numel():
        require(bool(y.min() > 0), "y must be positive, not ", int(y.min()))
    dtype = torch.int64
    if x.is_floating_point() or y.is_floating_point():
        dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    out.copy_(_FUNCTIONS[function](x.to(dtype), y.to(dtype)))


def choose_(out: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> None:
    out.copy_(torch.where(condition, x, y))


def place_(out: Tensor, dim: int, index: Tensor, x: Tensor) -> None:
    if index.is_cpu and has_values(index):
        at, size = int(index), out.shape[dim]
        require(0 <= at < size, "index ", at, " is out of range for ", size)
    out.index_copy_(dim, index, x)
