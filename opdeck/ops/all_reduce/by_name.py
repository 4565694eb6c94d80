"""Implements the collective operators. An operator cannot take an object, so it takes a name."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Ranks(Protocol):
    """A process group's collectives, which record no gradient."""

    def sum(self, x: Tensor) -> Tensor: ...

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor: ...


class Comparer(Protocol):
    """Checks that raise on all ranks if their arguments differ. Each method is a collective."""

    def compare_calls(self, tensors: list[Tensor], numbers: list[int], layout: str) -> None: ...

    def compare_gradient(self, summary: Tensor, output: int, tolerance: float) -> None: ...


_ranks: weakref.WeakValueDictionary[str, Ranks] = weakref.WeakValueDictionary()
_comparers: weakref.WeakValueDictionary[str, Comparer] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register_ranks(ranks: Ranks) -> str:
    """Returns a name by which the operators can find `ranks` for as long as it is alive."""
    _ranks[name := str(next(_numbers))] = ranks
    return name


def register_comparer(comparer: Comparer) -> str:
    """Returns a name by which the operators can find `comparer` for as long as it is alive."""
    _comparers[name := str(next(_numbers))] = comparer
    return name


def all_reduce(x: Tensor, ranks: str) -> Tensor:
    return _ranks[ranks].sum(x.detach())


def all_gather(x: Tensor, widths: Sequence[int], ranks: str) -> Tensor:
    return _ranks[ranks].gather(x.detach(), widths)


def compare_calls(
    counter: Tensor, tensors: list[Tensor], numbers: list[int], layout: str, comparer: str
) -> None:
    counter.add_(1)
    _comparers[comparer].compare_calls(tensors, numbers, layout)


def compare_gradient(summary: Tensor, output: int, tolerance: float, comparer: str) -> Tensor:
    _comparers[comparer].compare_gradient(summary, output, tolerance)
    return summary.new_ones(())
