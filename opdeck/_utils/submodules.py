"""Finds what a package holds, so that adding a module is all that it takes to add a thing."""

import importlib
import pkgutil
from types import ModuleType


def import_submodules(package: str) -> list[ModuleType]:
    """Its own modules and packages, in the order of their names."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{each.name}") for each in found]
