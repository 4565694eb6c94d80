"""Optimizers with torch.optim's arguments and state dicts."""

from ._adagrad import FusedAdagrad
from ._adam import FusedAdam, FusedAdamW
from ._lamb import FusedLamb
from ._lion import FusedLion

__all__ = ["FusedAdagrad", "FusedAdam", "FusedAdamW", "FusedLamb", "FusedLion"]
