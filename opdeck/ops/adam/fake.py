"""The operators return nothing, so tracing need not walk through the reference."""

from typing import Any


def adam_(*args: Any) -> None:
    return None


packed_adam_ = adam_
