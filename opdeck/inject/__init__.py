"""Puts opdeck's kernels and tensor parallelism into existing models."""

from opdeck._utils.errors import VerificationError

from .fuse.graphed_methods import execution_path
from .injection import inject_model
from .quantize.dequantizing import dequantize_model

__all__ = [
    "VerificationError",
    "dequantize_model",
    "execution_path",
    "inject_model",
]
