"""Tensor parallelism: each rank keeps slices of the layers, and hooks hold the collectives."""

from ._matmul import OneDnnLinear as OneDnnLinear
from ._matmul import speed_up_slices as speed_up_slices
from ._policy import Policy, register_policy
from ._shard import local_slices as local_slices
from ._shard import shard_model as shard_model

__all__ = ["Policy", "register_policy"]
