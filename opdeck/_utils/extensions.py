"""Lets a package ask the integrations about their libraries' classes, without importing them.

The package declares an interface, and a name for it. An integration serves it with a module of that
name, whose `extension` implements the interface. It is found by name, as a backend or an op is.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

Interface = TypeVar("Interface")

_integrations: dict[str, str] = {}


def register(integrations: Mapping[str, str]) -> None:
    """The package of each library's integration, by the library's import name."""
    _integrations.update(integrations)


class ExtensionPoint(Generic[Interface]):
    """Yields the extensions of the imported libraries: a model can hold no other's classes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._found: dict[str, Interface | None] = {}

    def __iter__(self) -> Iterator[Interface]:
        for library, package in _integrations.items():
            if sys.modules.get(library) is None:
                continue
            if library not in self._found:
                self._found[library] = self._load(f"{package}.{self._name}")
            if (extension := self._found[library]) is not None:
                yield extension

    def _load(self, module: str) -> Interface | None:
        if importlib.util.find_spec(module) is None:
            return None
        return importlib.import_module(module).extension
