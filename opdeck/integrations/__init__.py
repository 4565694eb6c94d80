"""Adapters that put other frameworks on opdeck. Importing one does not import its framework."""

import importlib
import pkgutil
from types import ModuleType

from opdeck._utils import extensions, patching

from .patches import PATCHES

_LIBRARIES = [folder.name for folder in pkgutil.iter_modules(__path__) if folder.ispkg]


def register() -> None:
    """Tells the packages below where the integrations are. It imports no library."""
    extensions.register({library: f"{__name__}.{library}" for library in _LIBRARIES})
    patching.register(PATCHES)


def __getattr__(name: str) -> ModuleType:
    if name not in _LIBRARIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
