"""Both operators only write into their arguments."""

from typing import Any


def shared_sum(*args: Any) -> None:
    return None


shared_gather = shared_sum
