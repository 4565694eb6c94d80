"""Declaring ops, finding them, and building or loading their kernels."""

from ._builder import Compatibility, LoadedOp, OpBuilder, check_kernel
from ._cache import cache_root as cache_root
from ._definition import composite as composite
from ._dispatch import kernels_in_use as kernels_in_use
from ._dispatch import replayable_library as replayable_library
from ._dispatch import reset_kernels as reset_kernels
from ._dispatch import routed_kernel as routed_kernel
from ._harness import Sample
from ._harness import copy_arguments as copy_arguments
from ._kernel import Kernel, KernelError, KernelFallbackWarning
from ._launch_plans import allocate as allocate
from ._launch_plans import note_launch as note_launch
from ._launch_plans import planned as planned
from ._operator import Operator
from ._registry import UnknownOpError, all_ops, create_op_builder, get_op_builder
from ._registry import broken_ops as broken_ops
from ._target import Target
from ._target import set_target_resolver as set_target_resolver
from ._target import target_for as target_for

__all__ = [
    "Compatibility",
    "Kernel",
    "KernelError",
    "KernelFallbackWarning",
    "LoadedOp",
    "OpBuilder",
    "Operator",
    "Sample",
    "Target",
    "UnknownOpError",
    "all_ops",
    "check_kernel",
    "create_op_builder",
    "get_op_builder",
]
