"""The collections that a guard watches, with the names that led to them."""

from collections.abc import Collection, Iterator
from typing import NamedTuple


class Watched(NamedTuple):
    """A collection with the name that led to it, or an object's `__dict__` with that object."""

    items: Collection[object]
    name: str
    owner: object = None


class Collections:
    """It has three lists, since a tuple for each collection would trigger garbage collections."""

    def __init__(self) -> None:
        self.items: list[Collection[object]] = []
        self._names: list[str] = []
        self._owners: list[object] = []

    def add(self, items: Collection[object], name: str, owner: object) -> None:
        self.items.append(items)
        self._names.append(name)
        self._owners.append(owner)

    def __iter__(self) -> Iterator[Watched]:
        return map(Watched, self.items, self._names, self._owners)
