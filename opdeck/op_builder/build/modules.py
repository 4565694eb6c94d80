"""Technologies whose kernels are functions in a Python module of the op's package."""

import importlib
import importlib.util
from collections.abc import Iterable, Sequence
from pathlib import Path

from opdeck._utils.imports import release_of
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Functions, KernelError
from opdeck.op_builder.contract.technology import Build, Technology

from .failures import as_kernel_error

_OLDEST_TRITON = "3.6"


class PythonModule(Technology):
    """The file `<name>_kernel.py` or the package `<name>/`, with a function for each operator."""

    def __init__(self, name: str = "") -> None:
        self.name = name or self.name

    def sources_for(self, op: Declaration) -> Sequence[Path]:
        module = op.kernel_module(self.name)
        spec = importlib.util.find_spec(module) if module else None
        return [Path(spec.origin)] if spec and spec.origin else []

    def compiler(self) -> Iterable[str]:
        return ()

    def load(self, build: Build, binary: Path | None) -> Functions:
        with as_kernel_error("it does not import", Exception):
            module = importlib.import_module(build.op.kernel_module(self.name) or "")
        names = build.op.kernel_operators
        return {name: getattr(module, name) for name in names if hasattr(module, name)}


class Triton(PythonModule):
    """Triton compiles each program at its first launch, into a cache of its own."""

    name = "triton"
    weight_packing = "planes"

    def probe(self) -> None:
        if importlib.util.find_spec("triton") is None:
            raise KernelError("triton is not installed: torch's build for a GPU brings it")

    def compiler(self) -> Iterable[str]:
        return [importlib.import_module("triton").__version__]

    def load(self, build: Build, binary: Path | None) -> Functions:
        try:
            return super().load(build, binary)
        except KernelError as error:
            (version,) = self.compiler()
            if build.op.is_built_in() and release_of(version) < release_of(_OLDEST_TRITON):
                reason = f"it needs Triton {_OLDEST_TRITON} or later, not {version}"
                raise KernelError(reason) from error.__cause__
            raise
