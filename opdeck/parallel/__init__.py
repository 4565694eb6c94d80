"""Tensor parallelism, as in Megatron-LM (Shoeybi et al., 2019).

`inject_model` and `load_model` shard a model. This package exports what describes your own modules
to them, and what a training loop needs.
"""

from opdeck._utils.pickles import pin_module

from . import parallelize  # noqa: F401 (it defines the kinds of part that a pickle may hold)
from .pickling import TensorParallelPart
from .planning.policy import Policy, register_policy
from .training.checkpoint.loading import load_checkpoint
from .training.checkpoint.saving import save_checkpoint
from .training.clipping import clip_grad_norm_

__all__ = [
    "Policy",
    "TensorParallelPart",
    "clip_grad_norm_",
    "load_checkpoint",
    "register_policy",
    "save_checkpoint",
]

pin_module(__name__)
