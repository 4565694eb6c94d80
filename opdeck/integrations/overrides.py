"""Changes one object of another library's for the length of a call."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overriding(owner: object, **values: object) -> Iterator[None]:
    """Sets these attributes for the block."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
