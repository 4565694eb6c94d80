"""Declaring ops, finding them, and building or loading their kernels."""

from ._builder import Compatibility, LoadedOp, OpBuilder
from ._harness import Sample, check_kernel
from ._kernel import Kernel, KernelError, KernelFallbackWarning
from ._registry import UnknownOpError, all_ops, create_op_builder, get_op_builder
from ._target import Target

__all__ = [
    "Compatibility",
    "Kernel",
    "KernelError",
    "KernelFallbackWarning",
    "LoadedOp",
    "OpBuilder",
    "Sample",
    "Target",
    "UnknownOpError",
    "all_ops",
    "check_kernel",
    "create_op_builder",
    "get_op_builder",
]
