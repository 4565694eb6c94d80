"""Runs a step of saving or loading so that one rank's error is raised on all, and none hangs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from opdeck.parallel.agreement.failures import portable_error

_T = TypeVar("_T")


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def on_every_rank(function: Callable[[], _T]) -> list[_T]:
    """Calls `function` on every rank, and all-gathers the results."""
    if not dist.is_initialized():
        return [function()]
    outcomes: list[Any] = [None] * world_size()
    try:
        result = function()
    except Exception as error:
        dist.all_gather_object(outcomes, portable_error(error))
        raise
    dist.all_gather_object(outcomes, result)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_the_first_rank(function: Callable[[], _T]) -> _T:
    """Calls `function` on rank 0, and returns its result on every rank."""
    results = on_every_rank(lambda: function() if own_rank() == 0 else None)
    return cast(_T, results[0])


def locally_on_every_rank(function: Callable[[], _T]) -> _T:
    """Calls `function` on every rank, and returns this rank's result. Only errors are exchanged."""
    results: list[_T] = []
    on_every_rank(lambda: results.append(function()))
    return results[0]
