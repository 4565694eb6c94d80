"""Puts opdeck's kernels and tensor parallelism into existing models."""

from ._inject import inject_model
from ._loading import load_model
from ._parallel import Policy, register_policy
from ._saving import save_model
from ._verification import VerificationError

__all__ = [
    "Policy",
    "VerificationError",
    "inject_model",
    "load_model",
    "register_policy",
    "save_model",
]
