"""The settings of tables that step themselves, as an optimizer that schedulers accept."""

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from opdeck._utils.pickles import Versioned


class RowOptimizer(Versioned, Optimizer):
    """Holds the settings, for schedulers. The backward pass has stepped already."""

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        return None if closure is None else closure()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes the settings of whole, cached or sharded tables, whose parameters differ."""
        numbers = list(range(len(self.param_groups[0]["params"])))
        groups = [{**group, "params": numbers} for group in state_dict["param_groups"]]
        super().load_state_dict({**state_dict, "param_groups": groups})


def checked_settings(
    lr: float, eps: float, weight_decay: float, betas: tuple[float, float]
) -> list[float]:
    """In the order of `update_rows_`."""
    numbers = list(map(float, (lr, eps, weight_decay, *betas)))
    are_finite = math.isfinite(sum(numbers))
    if len(numbers) != 5 or not are_finite or min(numbers) < 0 or max(numbers[3:]) >= 1:
        raise ValueError(
            f"lr, eps and weight_decay must be finite and from 0 up, and betas below 1: {numbers}"
        )
    return numbers
