"""Optimizers with torch.optim's arguments and state dicts."""

from ._adam import FusedAdam, FusedAdamW

__all__ = ["FusedAdam", "FusedAdamW"]
