"""Temporarily overrides attributes of another library's object."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overriding(owner: object, **values: object) -> Iterator[None]:
    """Set these instance attributes for the duration of the block."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
