"""Undoes in-place changes to a model's modules when an error interrupts them."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """Put every module back as it was if the block fails. Tensors must not be written to."""
    saved = []
    for module in model.modules():
        attributes = vars(module)
        # Hook handles point at these very dicts, so their contents are restored, not the dicts.
        containers = [attributes, *(v for v in attributes.values() if isinstance(v, (dict, set)))]
        saved.append((module, type(module), [(each, each.copy()) for each in containers]))
    try:
        yield
    except BaseException:
        for module, kind, contents in saved:
            module.__class__ = kind
            for container, content in contents:
                container.clear()
                container.update(content)
        raise
