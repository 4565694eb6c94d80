"""Argument checks for an operator's `outputs` function.

The C++ header `opdeck/binding.h` has checks of the same names, which raise the same messages.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES

__all__ = ["ArgumentError", "Output", "check_dtype", "check_floats", "check_shape", "require"]

PREFIX = "opdeck: "


class ArgumentError(RuntimeError, TypeError, ValueError):
    """An operator was called with an invalid argument, and has changed nothing.

    It is a `RuntimeError`, a `TypeError` and a `ValueError`. For an index that is out of range, it
    is also an `IndexError`.
    """


class _IndexArgumentError(ArgumentError, IndexError):
    pass


class Output(NamedTuple):
    """The shape and dtype of one result. `outputs` may return a tensor that has them instead."""

    shape: Sequence[int]
    dtype: torch.dtype


def refusal(*parts: object) -> ArgumentError:
    """The `ArgumentError` whose message is the joined parts."""
    message = "".join(map(_as_text, parts)).removeprefix(PREFIX)
    kind = _IndexArgumentError if message.startswith("index ") else ArgumentError
    return kind(PREFIX + message)


def require(condition: bool | int | torch.SymBool, *parts: object) -> None:
    """Raise `ArgumentError` unless the condition holds.

    Args:
        condition: What must be true of the arguments.
        *parts: The pieces of the message, which are joined only on failure. Pass sizes as pieces
            and not in an f-string: formatting a symbolic size makes `torch.compile` specialize on
            it.
    """
    if not condition:
        raise refusal(*parts)


def check_floats(tensor: Tensor | torch.dtype | None, name: str) -> None:
    """Require float32, bfloat16 or float16. `None` passes.

    So does float64, since such a call runs on the reference. `name` is the argument's name.
    """
    dtype = tensor.dtype if isinstance(tensor, Tensor) else tensor
    if dtype not in (*FLOAT_TYPES, torch.float64, None):
        raise refusal(name, " must be float32, bfloat16 or float16, not ", dtype)


def check_dtype(tensor: Tensor | None, dtype: torch.dtype, name: str) -> None:
    """Require that the argument called `name` has this dtype, unless it is `None`."""
    if tensor is not None and tensor.dtype != dtype:
        raise refusal(name, " must have dtype ", dtype, ", not ", tensor.dtype)


def check_shape(tensor: Tensor | None, shape: Sequence[int], name: str) -> None:
    """Require that the argument called `name` has this shape, unless it is `None`."""
    if tensor is not None and (tensor.dim() != len(shape) or tensor.shape != tuple(shape)):
        raise refusal(name, " must have shape ", shape, ", not ", tensor.shape)


def check_rows(tensor: Tensor, name: str) -> None:
    """Require a float tensor with at least one dimension."""
    check_floats(tensor, name)
    require(tensor.dim() > 0, name, " must have at least one dimension")


def check_indices(tensor: Tensor, name: str) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise refusal(name, " must have dtype int32 or int64, not ", tensor.dtype)


def _as_text(part: object) -> str:
    return str(list(part) if isinstance(part, tuple) else part).removeprefix("torch.")
