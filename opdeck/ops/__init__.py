"""The ops' public functions. Each folder here is one op, and its `__all__` is exported."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

__all__: list[str] = []

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


def _export_every_op() -> None:
    for folder in pkgutil.iter_modules(__path__):
        if folder.ispkg and not folder.name.startswith("_"):
            op = importlib.import_module(f"{__name__}.{folder.name}")
            for name in getattr(op, "__all__", ()):
                globals()[name] = exported = getattr(op, name)
                exported.__module__ = __name__  # so that a pickle names no file of the op
                __all__.append(name)


_export_every_op()
