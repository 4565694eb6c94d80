"""Tensor parallelism: each rank keeps slices of the layers, and hooks hold the collectives."""

from .pickling import TensorParallelPart as TensorParallelPart
from .planning.policy import Policy, register_policy
from .training.checkpoint.saving import load_checkpoint, save_checkpoint
from .training.clipping import clip_grad_norm_

__all__ = ["Policy", "clip_grad_norm_", "load_checkpoint", "register_policy", "save_checkpoint"]
