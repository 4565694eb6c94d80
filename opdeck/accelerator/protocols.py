"""What every vendor's streams, events and graphs have in common. They share no base class."""

from typing import Any, Protocol


class EventLike(Protocol):
    def record(self) -> None: ...

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class StreamLike(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Pinnable(Protocol):
    def pin_memory(self) -> Any: ...


class GraphLike(Protocol):
    def replay(self) -> None: ...
