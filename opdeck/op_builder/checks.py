"""The checks that an operator's `outputs` is made of. binding.h has the same, word for word."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES

__all__ = ["ArgumentError", "Output", "check_dtype", "check_floats", "check_shape", "require"]

PREFIX = "opdeck: "


class ArgumentError(RuntimeError, TypeError, ValueError):
    """An operator refused its arguments, and changed nothing."""


class _IndexArgumentError(ArgumentError, IndexError):
    pass


class Output(NamedTuple):
    """Describes a result, as a tensor of the same shape and dtype also does."""

    shape: Sequence[int]
    dtype: torch.dtype


def refusal(*parts: object) -> ArgumentError:
    message = "".join(map(_as_text, parts)).removeprefix(PREFIX)
    kind = _IndexArgumentError if message.startswith("index ") else ArgumentError
    return kind(PREFIX + message)


def require(condition: bool | int | torch.SymBool, *parts: object) -> None:
    """The parts become text only on failure, since formatting a symbolic size would fix it."""
    if not condition:
        raise refusal(*parts)


def check_floats(tensor: Tensor | torch.dtype | None, name: str) -> None:
    """float64 passes too, and runs on the reference."""
    dtype = tensor.dtype if isinstance(tensor, Tensor) else tensor
    if dtype not in (*FLOAT_TYPES, torch.float64, None):
        raise refusal(name, " must be float32, bfloat16 or float16, not ", dtype)


def check_dtype(tensor: Tensor | None, dtype: torch.dtype, name: str) -> None:
    if tensor is not None and tensor.dtype != dtype:
        raise refusal(name, " must have dtype ", dtype, ", not ", tensor.dtype)


def check_shape(tensor: Tensor | None, shape: Sequence[int], name: str) -> None:
    if tensor is not None and (tensor.dim() != len(shape) or tensor.shape != tuple(shape)):
        raise refusal(name, " must have shape ", shape, ", not ", tensor.shape)


def check_rows(tensor: Tensor, name: str) -> None:
    check_floats(tensor, name)
    require(tensor.dim() > 0, name, " must have at least one dimension")


def check_indices(tensor: Tensor, name: str) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise refusal(name, " must have dtype int32 or int64, not ", tensor.dtype)


def _as_text(part: object) -> str:
    return str(list(part) if isinstance(part, tuple) else part).removeprefix("torch.")
