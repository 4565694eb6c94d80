"""What whole, cached and sharded tables have in common."""

from typing import ClassVar

from torch import nn


class TrainableModule(nn.Module):
    updates: nn.Parameter
    """Empty, and in no state dict. It stands for the tables in autograd's graph."""
    _IS_REPLICATED: ClassVar[bool] = True  # each rank has all the rows

    def _refuse_steps(self, reason: str, owner: object) -> None:
        """For as long as `owner` lives, a backward pass raises in place of a step."""
        raise NotImplementedError
