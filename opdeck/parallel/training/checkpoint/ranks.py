"""Runs a step of a checkpoint so that one rank's error is raised on all, and none waits."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def on_every_rank(function: Callable[[], _T]) -> list[_T]:
    """Every rank gets all the results, or the first error."""
    if not dist.is_initialized():
        return [function()]
    outcome: object
    try:
        outcome = function()
    except Exception as error:
        outcome = error
    outcomes: list[Any] = [None] * world_size()
    dist.all_gather_object(outcomes, outcome)
    for each in (outcome, *outcomes):
        if isinstance(each, Exception):
            raise each
    return outcomes


def on_the_first_rank(function: Callable[[], _T]) -> _T:
    """Every rank gets its result."""
    (result,), *_ = on_every_rank(lambda: [function()] if own_rank() == 0 else [])
    return result


def locally_on_every_rank(function: Callable[[], _T]) -> _T:
    """Each rank keeps its result to itself. Only errors are shared."""
    results: list[_T] = []
    on_every_rank(lambda: results.append(function()))
    return results[0]
