"""Lists the kernels that an op offers a target, best first."""

import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from opdeck._utils.errors import is_interruption, tolerating
from opdeck.op_builder.build import cpp, cuda
from opdeck.op_builder.build.digest import digest
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import REFERENCE, Candidate, Functions, Kernel, KernelError

from .imports import THIS_PROCESS, fingerprint_with_imports

# Technologies that are compiled into a library. Any other is a Python module in the op's package.
_COMPILED = {"cpp": cpp.candidates, "cuda": cuda.candidates}
# Packages that a Python technology cannot run without.
_REQUIREMENTS = {"triton": "triton"}


def candidates(builder: Declaration) -> list[Candidate]:
    """Every kernel that stands before the reference."""
    target = builder.target
    found = []
    if own := target.kernels.get(builder.NAME):
        found.append(_backend_candidate(builder, own))
    for technology in target.technologies:
        if technology == REFERENCE:
            break
        if technology in _COMPILED:
            found += _COMPILED[technology](builder)
        elif name := builder.kernel_module(technology):
            found.append(_module_candidate(builder, technology, name))
    return found


def reference_kernel(builder: Declaration) -> Kernel:
    return Kernel(
        REFERENCE, _guarded(builder, {n: o.reference for n, o in builder.kernel_operators.items()})
    )


def _guarded(builder: Declaration, functions: Functions) -> Functions:
    return {
        n: o.guarded(functions[n]) for n, o in builder.kernel_operators.items() if n in functions
    }


def _module_candidate(builder: Declaration, technology: str, name: str) -> Candidate:
    requirement = _REQUIREMENTS.get(technology)
    reason = f"{technology} is the best technology that {builder.target.name} takes"

    def module() -> ModuleType:
        if requirement and importlib.util.find_spec(requirement) is None:
            raise KernelError(f"{requirement} is not installed: torch's build for a GPU brings it")
        try:
            return importlib.import_module(name)
        except Exception as error:
            if is_interruption(error):
                raise
            raise KernelError(f"it does not import: {error!r}") from error

    def load() -> Kernel:
        loaded = module()
        functions = {n: getattr(loaded, n) for n in builder.kernel_operators if hasattr(loaded, n)}
        return Kernel(technology, _guarded(builder, functions), reason=reason)

    def fingerprint() -> str:
        code = fingerprint_with_imports([Path(module().__file__ or "")], module().__package__ or "")
        version = importlib.import_module(requirement).__version__ if requirement else ""
        return digest(version, code)

    return Candidate(technology, load, load, fingerprint)


def _backend_candidate(builder: Declaration, functions: Functions) -> Candidate:
    name = builder.target.name
    reason = f"the {name} backend brings its own kernel"

    def load() -> Kernel:
        if unknown := sorted(set(functions) - set(builder.kernel_operators)):
            raise KernelError(
                f"the op has no operator {unknown}, only {[*builder.kernel_operators]}"
            )
        return Kernel(name, _guarded(builder, functions), reason=reason)

    def fingerprint() -> str:
        return digest(*(f"{operator}:{_source(f)}" for operator, f in sorted(functions.items())))

    return Candidate(name, load, load, fingerprint)


def _source(function: Callable[..., Any]) -> str:
    with tolerating(TypeError, OSError, AttributeError):
        path = Path(inspect.getfile(function))
        package = getattr(inspect.getmodule(function), "__package__", None) or ""
        return f"{function.__qualname__}:{fingerprint_with_imports([path], package)}"
    # Nothing shows when this code changes, so its verdict holds for this process only.
    return f"{THIS_PROCESS}:{id(function)}"
