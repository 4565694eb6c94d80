"""The settings of tables that step themselves, as an optimizer that schedulers accept."""

import math
from collections.abc import Mapping
from typing import Any

import torch


class RowOptimizer(torch.optim.Optimizer):
    """Holds the settings, for schedulers. The backward pass has stepped already."""

    def step(self, closure: Any = None) -> Any:
        return None if closure is None else closure()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the settings of whole, cached or sharded tables, whose parameters differ."""
        numbers = list(range(len(self.param_groups[0]["params"])))
        groups = [{**group, "params": numbers} for group in state_dict["param_groups"]]
        super().load_state_dict({**state_dict, "param_groups": groups})


def checked_settings(group: Mapping[str, Any]) -> list[float]:
    """In the order of `update_rows_`."""
    numbers = list(map(float, (group["lr"], group["eps"], group["weight_decay"], *group["betas"])))
    are_finite = math.isfinite(sum(numbers))
    if len(numbers) != 5 or not are_finite or min(numbers) < 0 or max(numbers[3:]) >= 1:
        raise ValueError(
            f"lr, eps and weight_decay must be finite and from 0 up, and betas below 1: {numbers}"
        )
    return numbers
