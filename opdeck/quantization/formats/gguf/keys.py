"""Typed access to a GGUF file's metadata, which tracks the keys that have not been read."""

import math
import warnings
from collections.abc import Mapping
from typing import TypeVar, cast

from .header import Value

T = TypeVar("T", int, float, bool, str)


class Keys:
    """The keys under one prefix. A key without a default is required."""

    def __init__(self, metadata: Mapping[str, Value], prefix: str) -> None:
        self.prefix = prefix
        self._values = {
            key.removeprefix(prefix): value
            for key, value in metadata.items()
            if key.startswith(prefix)
        }
        self.unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """One value. An array that has the same value for every layer counts as that value."""
        value = self._take(key, default)
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if type(value) is not kind and (kind, type(value)) not in ((float, int), (bool, int)):
            raise self.refusal(key, f"opdeck needs one {kind.__name__}")
        return kind(cast(T, value))

    def array(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self._take(key, default)
        kinds = (kind, int) if kind in (float, bool) else (kind,)
        if not isinstance(values, list) or (values and type(values[0]) not in kinds):
            raise self.refusal(key, f"opdeck needs an array of {kind.__name__}")
        return cast(list[T], values)

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        if not least <= (value := self.get(key, int, default)) < 2**31:
            raise self.refusal(key, "that is out of range")
        return value

    def number(self, key: str, default: float | None = None, may_be_zero: bool = False) -> float:
        value = self.get(key, float, default)
        if not 0 <= value < math.inf or (value == 0 and not may_be_zero):
            raise self.refusal(key, "that is out of range")
        return value

    def only(self, key: str, *neutral: T) -> None:
        """Raises unless the key is absent or has a `neutral` value, the only kind supported."""
        if self.get(key, type(neutral[0]), neutral[0]) not in neutral:
            raise self.refusal(key, f"opdeck can only run {neutral[0]!r}")

    def skip(self, *keys: str) -> None:
        """Marks keys as read that have no effect, whatever their values."""
        self.unread -= set(keys)

    def skip_as_llama_cpp(self, key: str, neutral: T) -> None:
        """Ignores a key as llama.cpp does for this architecture, and warns unless it is neutral."""
        if (value := self.get(key, type(neutral), neutral)) != neutral:
            warnings.warn(
                f"llama.cpp does not apply {self.prefix}{key} = {value:g}, and neither does opdeck",
                stacklevel=1,
            )

    def refuse_unread(self) -> None:
        if self.unread:
            names = ", ".join(self.prefix + key for key in sorted(self.unread)[:8])
            raise ValueError(f"opdeck cannot honour {names}, which may change the result")

    def refusal(self, key: str, reason: str) -> ValueError:
        value = f"{self._values[key]!r:.60}" if key in self else "absent"
        return ValueError(f"{self.prefix}{key} is {value}, but {reason}")

    def _take(self, key: str, default: Value | None) -> Value:
        self.unread.discard(key)
        if (value := self._values.get(key, default)) is None:
            raise ValueError(f"it lacks {self.prefix}{key}")
        return value
