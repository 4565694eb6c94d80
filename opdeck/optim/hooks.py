"""Runs torch's step hooks and profiler range only while something uses them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from opdeck._utils.torch_internals import is_step_observed

Step = TypeVar("Step", bound=Callable[..., float | None])


def hooked_on_demand(step: Step) -> Step:
    """Replace torch's wrapper of `step`, whose profiler range alone is 10% of a small step."""
    observed = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        return (observed if is_step_observed(self) else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]  # so torch adds no wrapper of its own
    return cast(Step, wrapper)
