"""torch's step hooks and profiler range, paid for only while something uses them."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Step = TypeVar("Step", bound=Callable[..., Any])

_base = importlib.import_module("torch.optim.optimizer")  # torch.optim deletes the attribute


def hooked_on_demand(step: Step) -> Step:
    """Stands in for torch's wrapper, whose range alone is a tenth of a step of small tensors."""
    observed = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _base._global_optimizer_pre_hooks
            or _base._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return (observed if is_observed else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]  # so torch adds no wrapper of its own
    return cast(Step, wrapper)
