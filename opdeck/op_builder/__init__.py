"""Declaring ops, finding them, and building or loading their kernels.

An op is a package with an `OpBuilder`, which lists its `Operator` objects. The builder knows no
accelerator: it is given a `Target`, which names a device type and the technologies to try. Every
operator has a reference in plain torch, so a new backend can run every op before it has a kernel.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import checks as checks
    from . import sharding as sharding
    from .contract.kernel import Kernel, KernelError, KernelFallbackWarning, Verdict
    from .contract.operator import Operator
    from .contract.sample import Sample, samples_of
    from .contract.target import Target
    from .contract.technology import Build, Technology
    from .gpu.tuning.tuner import Tuner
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
    "Tuner",
    "UnknownOpError",
    "Verdict",
    "all_ops",
    "check_kernel",
    "create_op_builder",
    "get_op_builder",
    "samples_of",
]

# These are imported on first use, since `import opdeck` imports this package and must stay fast.
_NAMES_BY_MODULE = {
    ".contract.kernel": ("Kernel", "KernelError", "KernelFallbackWarning", "Verdict"),
    ".contract.operator": ("Operator",),
    ".contract.sample": ("Sample", "samples_of"),
    ".contract.target": ("Target",),
    ".contract.technology": ("Build", "Technology"),
    ".gpu.tuning.tuner": ("Tuner",),
    ".selection.builder": ("Compatibility", "LoadedOp", "OpBuilder", "check_kernel"),
    ".selection.registry": ("UnknownOpError", "all_ops", "create_op_builder", "get_op_builder"),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists

    def __getattr__(name: str) -> object:
        if name in ("checks", "sharding"):
            return importlib.import_module(f".{name}", __name__)
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(module, __name__), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
