"""Reads environment variables, ignoring case, quotes and surrounding whitespace."""

import os
from collections.abc import Sequence


def clean(value: str) -> str:
    """Undo what shells, .env files and Windows line ends do to a value, and lower its case."""
    return value.strip().strip("\"'").strip().lower()


def setting(name: str) -> str:
    """The variable's clean value; empty if it is unset."""
    return clean(os.environ.get(name, ""))


def choice(name: str, choices: Sequence[str]) -> str:
    value = setting(name)
    if value and value not in choices:
        raise ValueError(f"{name}={os.environ[name]!r} is not one of: {', '.join(choices)}")
    return value
