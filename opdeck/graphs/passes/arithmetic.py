"""Rewrites torch's elementwise calls as the `replay` op's, wherever those give the same bits.

Each function returns the steps that write the result into `out`, or None if there are none.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES
from opdeck.graphs.step import Step
from opdeck.ops.replay.operators import MOST_DIMS, NUMBER_TYPES, choose_, elementwise_
from opdeck.ops.replay.reference import Function

Operand = Tensor | float
Lowered = list[Step] | None

# Beyond this many values, torch is faster on strides other than 1.
_MOST_STRIDED = 512
_ARITHMETIC: dict[Function, Callable[[Tensor, float], Tensor]] = {
    Function.ADD: torch.add,
    Function.SUBTRACT: torch.sub,
    Function.MULTIPLY: torch.mul,
    Function.DIVIDE: torch.div,
}


def chained(*parts: Lowered) -> Lowered:
    """The steps of all parts in their order, or None if any part is None."""
    steps: list[Step] = []
    for part in parts:
        if part is None:
            return None
        steps += part
    return steps


def copied(out: Tensor, x: Operand) -> Lowered:
    x = x if isinstance(x, Tensor) else torch.full((), x, dtype=out.dtype, device="cpu")
    is_cast = out.dtype in NUMBER_TYPES and x.dtype in NUMBER_TYPES and _holds(out, x.dtype)
    if (is_cast or x.dtype is out.dtype) and _has_fast_strides(out, x):
        return _native(out, x, x, Function.COPY)
    return [Step(torch.ops.aten.copy_.default, (out, x), {}, [None])]


def computed(function: Function, out: Tensor, x: Operand, y: Operand) -> Lowered:
    dtype = torch.result_type(x, y)  # torch converts both to it, and computes halves in fp32
    if function is Function.DIVIDE and not dtype.is_floating_point:
        dtype = out.dtype
    if dtype not in NUMBER_TYPES or out.dtype not in NUMBER_TYPES or not _holds(out, dtype):
        return None
    first = _operand(x, dtype, dtype)
    second = _operand(y, dtype, _type_of_number(function, dtype))
    if first is None or second is None:
        return None
    floats = first.is_floating_point() or second.is_floating_point()
    if floats != dtype.is_floating_point or not function.takes(floats=floats):
        return None
    # A call with a number in it, such as a sum's `alpha`, would otherwise replay from Python.
    has_number = first is not x or second is not y or function in (Function.ADD, Function.SUBTRACT)
    if not (has_number or _has_fast_strides(out, first, second)):
        return None
    return _native(out, first, second, function)


def chosen(out: Tensor, condition: Tensor, x: Operand, y: Operand) -> Lowered:
    first, second = (_operand(value, out.dtype, out.dtype) for value in (x, y))
    if first is None or second is None or not first.dtype is second.dtype is out.dtype:
        return None
    if condition.dtype is not torch.bool or out.dim() > MOST_DIMS:
        return None
    inputs = (tensor.expand_as(out) for tensor in (condition, first, second))
    return [Step(choose_.overload, (out, *inputs), {}, [])]


def _native(out: Tensor, x: Tensor, y: Tensor, function: Function) -> Lowered:
    if max(x.dim(), y.dim()) > out.dim() or out.dim() > MOST_DIMS:
        return None
    x, y = (t if t.shape == out.shape else t.expand_as(out) for t in (x, y))
    return [Step(elementwise_.overload, (out, x, y, int(function)), {}, [])]


def _holds(out: Tensor, dtype: torch.dtype) -> bool:
    """Whether the cast is defined: in C++, that of a float to an integer may not be."""
    return out.is_floating_point() or out.dtype is torch.bool or not dtype.is_floating_point


def _operand(value: Operand, dtype: torch.dtype, number_type: torch.dtype) -> Tensor | None:
    """As a tensor from which the kernel reads what torch would, after converting it to `dtype`."""
    if isinstance(value, Tensor):
        is_widened = dtype in (torch.float32, torch.int64) and value.dtype in NUMBER_TYPES
        return value if value.dtype in (dtype, torch.bool) or is_widened else None
    if isinstance(value, complex) or math.isnan(value) or number_type not in NUMBER_TYPES:
        return None
    if number_type.is_floating_point:
        fits = math.isinf(value) or abs(value) <= torch.finfo(number_type).max
    else:
        fits = abs(value) < 2 ** (8 * number_type.itemsize - 1)
    return torch.full((), value, dtype=number_type, device="cpu") if fits else None


@cache
def _type_of_number(function: Function, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a Python number beside a half-precision tensor, which varies by kernel."""
    if dtype not in HALF_TYPES or function not in _ARITHMETIC:
        return dtype
    x, operation = torch.linspace(-1, 1, 256, dtype=dtype, device="cpu"), _ARITHMETIC[function]
    is_kept = torch.equal(operation(x, 0.3), operation(x.float(), 0.3).to(dtype))
    return torch.float32 if is_kept else dtype


def _has_fast_strides(out: Tensor, *inputs: Tensor) -> bool:
    if out.numel() <= _MOST_STRIDED:
        return True
    are_dense = all(tensor.dim() == 0 or tensor.stride(-1) <= 1 for tensor in inputs)
    return are_dense and out.stride(-1) == 1 and out.shape[-1] >= 8
