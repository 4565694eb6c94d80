"""For the methods of other libraries that have no extension point."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any


def wrap(owner: type, **ours: Callable[..., Any]) -> None:
    """Each of ours is called in the place of the method of that name, which it gets first."""
    for name, function in ours.items():
        setattr(owner, name, _around(getattr(owner, name), function))


def _around(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))


@contextlib.contextmanager
def attributes(owner: object, **values: Any) -> Iterator[None]:
    """Sets them for the block."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def group_of(model: Any) -> Any:
    """The ranks that it is split over, or None. A program that splits nothing imports nothing."""
    parallel = sys.modules.get("opdeck.parallel.shards.placement")
    return parallel.group_of(model) if parallel and hasattr(model, "modules") else None
