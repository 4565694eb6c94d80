"""Turns the symbolic sizes that a tracer has handed out into numbers, before torch gets them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Size = TypeVar("_Size", bound=torch.SymInt)


def with_numbers(value: Any, size_type: type[_Size], number: Callable[[_Size], int]) -> Any:
    """Arguments of a call, with `number(size)` in the place of each size of that type."""
    kind = type(value)
    if kind is size_type:
        return number(value)
    if kind in (tuple, list, torch.Size):
        return kind([with_numbers(item, size_type, number) for item in value])
    if kind is dict:
        return {name: with_numbers(item, size_type, number) for name, item in value.items()}
    if kind is slice:
        return slice(*with_numbers([value.start, value.stop, value.step], size_type, number))
    return value
