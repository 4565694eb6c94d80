"""The operator returns nothing, so tracing need not walk through the reference."""

from typing import Any


def adam_(*args: Any) -> None:
    return None
