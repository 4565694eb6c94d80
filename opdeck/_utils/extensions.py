"""Lets a package ask the integrations about their libraries' classes, without importing them.

The package declares an interface under a name. An integration implements it in a module of that
name, as the attribute `extension`. The module is loaded only if its library is in use.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

Interface = TypeVar("Interface")

_integrations: dict[str, str] = {}


def register(integrations: Mapping[str, str]) -> None:
    """Takes each integration's package, by the import name of its library."""
    _integrations.update(integrations)


class ExtensionPoint(Generic[Interface]):
    """Iterates over the extensions of the libraries that have been imported."""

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
