"""Changes modules in place, so that references to them and their hooks stay valid."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """Put every module back as it was if the block fails. Tensors must not be written to."""
    saved = []
    for module in model.modules():
        attributes = dict(vars(module))
        # Hook handles point at these very dicts, so their contents are restored, not the dicts.
        contents = [(v, v.copy()) for v in attributes.values() if isinstance(v, (dict, set))]
        saved.append((module, type(module), attributes, contents))
    try:
        yield
    except BaseException:
        for module, kind, attributes, contents in saved:
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
            for container, content in contents:
                container.clear()
                container.update(content)
        raise
