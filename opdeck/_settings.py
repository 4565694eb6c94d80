"""Reads environment variables the way people and their editors write them."""

import os
from collections.abc import Sequence


def setting(name: str) -> str:
    """The variable's value in lower case, without padding or quotes; empty if it is unset."""
    return os.environ.get(name, "").strip().strip("\"'").strip().lower()


def choice(name: str, choices: Sequence[str]) -> str:
    value = setting(name)
    if value and value not in choices:
        raise ValueError(f"{name}={os.environ[name]!r} is not one of: {', '.join(choices)}")
    return value
