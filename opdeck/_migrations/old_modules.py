"""An import finder for the removed modules that earlier releases' pickles name."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


def register() -> None:
    sys.meta_path.append(_Finder())


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("opdeck."):
            return None
        from .table import PICKLED_NAMES

        if any(pickled.startswith(f"{name}.") for pickled in PICKLED_NAMES):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        from .table import PICKLED_NAMES

        def successor(name: str) -> object:
            if (found := PICKLED_NAMES.get(f"{module.__name__}.{name}")) is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return pkgutil.resolve_name(found)

        module.__getattr__ = successor  # type: ignore[method-assign]
