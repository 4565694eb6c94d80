"""Lists the kernels that an op offers a target, best first."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from opdeck.op_builder import build
from opdeck.op_builder.build import recipe
from opdeck.op_builder.build.digest import digest
from opdeck.op_builder.build.imports import THIS_PROCESS, file_defining, fingerprint_of_code
from opdeck.op_builder.build.modules import PythonModule
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import REFERENCE, Candidate, Functions, Kernel
from opdeck.op_builder.contract.target import Target
from opdeck.op_builder.contract.technology import Technology


@functools.cache
def own_technologies() -> Mapping[str, type[Technology]]:
    """opdeck's own technologies, which a backend may list by name. `build/` defines them."""
    found = {}
    for module in pkgutil.iter_modules(build.__path__, f"{build.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            # On Python 3.10 a type alias passes for a class, and `issubclass` then raises.
            if isinstance(value, type) and Technology in value.__mro__ and hasattr(value, "name"):
                found[value.name] = value
    return found


def technologies_of(target: Target) -> list[Technology]:
    """The target's technologies up to the reference. An unknown name means a Python module."""
    found = []
    for entry in takewhile(lambda entry: entry != REFERENCE, target.technologies):
        if isinstance(entry, Technology):
            found.append(entry)
        elif kind := own_technologies().get(str(entry)):
            found.append(kind())
        else:
            found.append(PythonModule(str(entry)))
    return found


def kernel_modules(op: type[Declaration]) -> list[Path]:
    """The Python kernels in the op's package, whatever the target."""
    packages = (op.folder / name / "__init__.py" for name in own_technologies())
    return [*sorted(op.folder.glob("*_kernel.py")), *filter(Path.is_file, packages)]


def candidates(builder: Declaration) -> list[Candidate]:
    """Every kernel to try before falling back to the reference, best first."""
    own = builder.target.kernels.get(builder.NAME)
    found = [_backend_candidate(builder, own)] if own else []
    for technology in technologies_of(builder.target):
        found += recipe.candidates(technology, builder)
    return found


def reference_kernel(builder: Declaration) -> Kernel:
    references = {name: operator.reference for name, operator in builder.kernel_operators.items()}
    return Kernel(REFERENCE, recipe.guarded(builder, references))


def _backend_candidate(builder: Declaration, functions: Functions) -> Candidate:
    name = builder.target.name
    reason = f"the {name} backend brings its own kernel"

    def load() -> Kernel:
        return Kernel(name, recipe.guarded(builder, functions), reason=reason)

    def fingerprint() -> str:
        return digest(*(f"{operator}:{_source(f)}" for operator, f in sorted(functions.items())))

    return Candidate(name, load, load, fingerprint)


def _source(function: object) -> str:
    if (name := getattr(function, "__qualname__", None)) and file_defining(function):
        return f"{name}:{fingerprint_of_code(function)}"
    # This code has no source file to hash, so its verdict is valid for this process only.
    return f"{THIS_PROCESS}:{id(function)}"
