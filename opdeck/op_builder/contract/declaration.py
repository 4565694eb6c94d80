"""What an op's builder declares, which is all that the layers under `OpBuilder` see of it."""

import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from .operator import Function, Operator
from .target import Target, target_for


class Declaration:
    NAME: ClassVar[str]
    namespace: ClassVar[str] = "opdeck"
    operators: ClassVar[tuple[Operator, ...]] = ()
    schemas: ClassVar[tuple[str, ...]] = ()
    sources: ClassVar[tuple[str, ...]] = ()  # relative to the package, as are include_dirs
    include_dirs: ClassVar[tuple[str, ...]] = ()
    cxx_flags: ClassVar[tuple[str, ...]] = ()
    nvcc_flags: ClassVar[tuple[str, ...]] = ()
    link_flags: ClassVar[tuple[str, ...]] = ()

    _package: ClassVar[str]
    _folder: ClassVar[Path]
    _operators: ClassVar[dict[str, Operator]]

    def __init__(self, target: Target | None = None) -> None:
        self._target = target

    @property
    def target(self) -> Target:
        """The device that this builder works for: the current accelerator's, unless given."""
        return self._target or target_for(None)

    @classmethod
    def _is_built_in(cls) -> bool:
        return cls._package.startswith("opdeck.ops.")

    @classmethod
    def _has_module(cls, name: str) -> bool:
        return importlib.util.find_spec(f"{cls._package}.{name}") is not None

    @classmethod
    def _module(cls, name: str) -> ModuleType:
        return importlib.import_module(f"{cls._package}.{name}")

    @classmethod
    def _samplers(cls) -> list[Callable[..., Any]]:
        own = {operator.samples: None for operator in cls._operators.values() if operator.samples}
        return [*own, *([cls._module("samples").samples] if cls._has_module("samples") else [])]


class SchemaOperator(Operator):
    """An entry of `schemas`. Its functions are found by name, and check their own arguments."""

    def __init__(self, schema: str, op: type[Declaration]) -> None:
        def reference(*args: Any, **kwargs: Any) -> Any:
            return getattr(op._module("reference"), self.name)(*args, **kwargs)

        super().__init__(schema, outputs=lambda *args: None, reference=reference)
        self._op = op

    def _fake(self, *args: Any, **kwargs: Any) -> Any:
        # The reference gives the right shapes too, unless it looks at values.
        shapes = self._op._module("fake") if self._op._has_module("fake") else None
        return getattr(shapes, self.name, self.reference)(*args, **kwargs)

    def _guarded(self, function: Function, *, native: bool = False) -> Function:
        return function
