"""Finds op builders by reflection: opdeck's own folders and the `opdeck.ops` entry points."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from types import ModuleType

from opdeck._utils.errors import is_interruption
from opdeck.op_builder.contract.target import Target

from .builder import OpBuilder

# Both the package of built-in ops and the entry-point group.
_OPS = "opdeck.ops"


class UnknownOpError(LookupError, ValueError):
    """No builder has that name."""


def all_ops(target: Target | None = None) -> dict[str, OpBuilder]:
    """Every op's builder, by the op's name."""
    return {name: builder(target) for name, builder in _discover()[0].items()}


def get_op_builder(name: str) -> type[OpBuilder]:
    """The builder class for an op's name ("norm") or a builder's ("NormBuilder")."""
    builders, broken = _discover()
    known = {**{builder.__name__: builder for builder in builders.values()}, **builders}
    if name in known:
        return known[name]
    if name in broken:
        raise UnknownOpError(f"op {name!r} cannot be loaded: {broken[name]}")
    import difflib

    nearest = difflib.get_close_matches(str(name), known, n=3, cutoff=0.5)
    hint = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
    raise UnknownOpError(f"there is no op builder {name!r}.{hint} The ops: {', '.join(builders)}.")


def create_op_builder(name: str, target: Target | None = None) -> OpBuilder:
    return get_op_builder(name)(target)


def broken_ops() -> dict[str, str]:
    """Why each outside op that could not be loaded was left out."""
    return dict(_discover()[1])


@functools.cache
def _discover() -> tuple[dict[str, type[OpBuilder]], dict[str, str]]:
    builders: dict[str, type[OpBuilder]] = {}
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


def _builders_in(found: ModuleType | type) -> list[type[OpBuilder]]:
    values = vars(found).values() if inspect.ismodule(found) else [found]
    return [v for v in values if inspect.isclass(v) and issubclass(v, OpBuilder) and v.operators]
