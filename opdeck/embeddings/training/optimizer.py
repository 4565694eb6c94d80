"""The settings of a fused optimizer, as a `torch.optim.Optimizer` that schedulers accept."""

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from opdeck._utils.pickles import Versioned


class RowOptimizer(Versioned, Optimizer):
    """The `optimizer` attribute of trainable tables. Do not construct it directly.

    Its one parameter group holds `lr`, `eps`, `betas` and `weight_decay`, which the tables read at
    each update, so any learning rate scheduler can drive it. Its state dict has only these
    settings. The moments are in the state dict of the tables. A captured graph keeps the settings
    that it was captured with.
    """

    # Until this is true, a scheduler warns that it was stepped before the optimizer.
    _opt_called = False

    def mark_stepped(self) -> None:
        """Tell schedulers that a backward pass has taken a step."""
        self._opt_called = True

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Only call `closure`, if given. The backward pass has already updated the rows."""
        return None if closure is None else closure()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load settings that were saved from whole, cached or sharded tables alike."""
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
            "lr, eps and weight_decay must be finite and not negative, and the two betas in "
            f"[0, 1), but they are {numbers}"
        )
    return numbers
