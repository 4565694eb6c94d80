"""Optional dependencies, version numbers, and callbacks that run after an import."""

import importlib
import importlib.metadata
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_IS_RUNNING = "_initializing"  # what importlib sets on a module's spec while the module runs
_waiting: dict[str, list[Callable[[], object]]] = {}


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"this needs {package}, which is not installed: install opdeck with its '{extra}' "
            f'extra (pip install ".[{extra}]" in a checkout)',
            name=package,
        ) from error


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor number."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def import_submodules(package: str) -> list[ModuleType]:
    """Imports the package's direct modules and subpackages, in alphabetical order."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{each.name}") for each in found]


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` right after module `name` is imported, or now if it already is."""
    if is_being_imported(name):
        __import__(name)  # waits for another thread, unless that is waiting for this one
    module = sys.modules.get(name)
    if module is not None and not is_being_imported(name):
        callback()
        return
    _waiting.setdefault(name, []).append(callback)
    if module is not None and type(module.__spec__) is ModuleSpec:
        module.__spec__.__class__ = _RunningSpec
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def is_being_imported(name: str) -> bool:
    """Such a module is in `sys.modules` already, with only some of its names."""
    return getattr(getattr(sys.modules.get(name), "__spec__", None), _IS_RUNNING, False)


def _run_callbacks(name: str) -> None:
    """If one raises, the import fails, and they all wait for the next attempt."""
    callbacks = _waiting.pop(name, [])
    try:
        for callback in callbacks:
            callback()
    except BaseException:
        _waiting.setdefault(name, []).extend(callbacks)
        raise


class _RunningSpec(ModuleSpec):
    """Sees the end of an import that had begun before anybody waited, and so has no `_Loader`."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == _IS_RUNNING and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            if self.name in sys.modules:  # or else it has failed
                _run_callbacks(self.name)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()  # another library's hook may ask every finder too

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            # `importlib.util.find_spec` would wait for a thread that is importing the package,
            # while this one holds the interpreter's import lock, which that thread needs.
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        _run_callbacks(spec.name)


_FINDER = _Finder()
