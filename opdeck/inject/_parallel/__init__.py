"""Tensor parallelism: each rank keeps slices of the layers, and hooks hold the collectives."""

from ._matmul import speed_up_slices
from ._policy import Policy, register_policy
from ._shard import local_slices, shard_model

__all__ = ["Policy", "local_slices", "register_policy", "shard_model", "speed_up_slices"]
