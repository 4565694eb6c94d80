"""Puts opdeck's kernels, quantization and tensor parallelism into existing models.

Modules change in place, so that hooks and outside references stay valid, and a shallow snapshot can
undo a failed injection. Which modules qualify is decided by running a copy of each, and not by a
list of class names.
"""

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
