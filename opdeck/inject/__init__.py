"""Puts opdeck's kernels and tensor parallelism into existing models."""

from opdeck._utils.errors import VerificationError
from opdeck._utils.pickles import pin_module

from .fast_paths import execution_path
from .injection import inject_model
from .methods import FastPath
from .on_kernels import OnKernels
from .quantize.dequantizing import dequantize_model

__all__ = [
    "FastPath",
    "OnKernels",
    "VerificationError",
    "dequantize_model",
    "execution_path",
    "inject_model",
]

pin_module(__name__)
