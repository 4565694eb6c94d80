"""Fused optimizers, with the arguments and state dicts of `torch.optim`."""

from opdeck._utils.pickles import pin_module

from .adagrad import FusedAdagrad
from .adam import FusedAdam, FusedAdamW
from .lamb import FusedLamb
from .lion import FusedLion

__all__ = ["FusedAdagrad", "FusedAdam", "FusedAdamW", "FusedLamb", "FusedLion"]

pin_module(__name__)
