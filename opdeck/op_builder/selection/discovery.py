"""Finds ops by reflection: opdeck's own folders and the `opdeck.ops` entry points."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from types import ModuleType

from opdeck._utils.errors import is_interruption
from opdeck.op_builder.contract.declaration import Declaration

# Both the package of built-in ops and the entry-point group.
_OPS = "opdeck.ops"


@functools.cache
def discover() -> tuple[dict[str, type[Declaration]], dict[str, str]]:
    """The builders by their ops' names, and why each other entry could not be loaded."""
    builders: dict[str, type[Declaration]] = {}
    broken: dict[str, str] = {}
    for name, load in _sources():
        try:
            found = _builders_in(load())
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) and is_interruption(error):
                raise
            broken[name] = repr(error)
            continue
        if not found:
            broken[name] = "it holds no OpBuilder with operators"
        for builder in found:
            if builders.setdefault(builder.NAME, builder) is not builder:
                broken[name] = f"another op is already named {builder.NAME!r}"
    return dict(sorted(builders.items())), broken


def _sources() -> Iterator[tuple[str, Callable[[], ModuleType | type]]]:
    for folder in pkgutil.iter_modules(importlib.import_module(_OPS).__path__):
        if folder.ispkg and not folder.name.startswith("_"):
            yield folder.name, functools.partial(importlib.import_module, f"{_OPS}.{folder.name}")
    for point in entry_points(group=_OPS):
        yield point.name, point.load


def _builders_in(found: ModuleType | type) -> list[type[Declaration]]:
    values = vars(found).values() if inspect.ismodule(found) else [found]
    return [v for v in values if inspect.isclass(v) and issubclass(v, Declaration) and v.operators]
