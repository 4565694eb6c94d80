"""Declaring ops, finding them, and building or loading their kernels."""

from .contract.kernel import Kernel, KernelError, KernelFallbackWarning, Verdict
from .contract.operator import Operator
from .contract.sample import Sample, samples_of
from .contract.target import Target
from .contract.technology import Build, Technology
from .selection.builder import Compatibility, LoadedOp, OpBuilder, check_kernel
from .selection.registry import UnknownOpError, all_ops, create_op_builder, get_op_builder

__all__ = [
    "Build",
    "Compatibility",
    "Kernel",
    "KernelError",
    "KernelFallbackWarning",
    "LoadedOp",
    "OpBuilder",
    "Operator",
    "Sample",
    "Target",
    "Technology",
    "UnknownOpError",
    "Verdict",
    "all_ops",
    "check_kernel",
    "create_op_builder",
    "get_op_builder",
    "samples_of",
]
