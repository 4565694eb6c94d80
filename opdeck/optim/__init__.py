"""Optimizers with torch.optim's arguments and state dicts."""

from opdeck._utils.pickles import pin_module

from .adagrad import FusedAdagrad
from .adam import FusedAdam, FusedAdamW
from .lamb import FusedLamb
from .lion import FusedLion

__all__ = ["FusedAdagrad", "FusedAdam", "FusedAdamW", "FusedLamb", "FusedLion"]

pin_module(__name__)
