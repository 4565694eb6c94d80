"""Typed state that opdeck keeps on another library's object."""

from typing import Generic, TypeVar

State = TypeVar("State")


class Slot(Generic[State]):
    """One attribute, which copies and pickles of its owner carry along.

    It goes through the owner's `__dict__`, since wrappers such as peft's and the compiler's hand
    unknown attributes on to the module inside them.
    """

    def __init__(self, attribute: str) -> None:
        self.attribute = attribute

    def get(self, owner: object) -> State | None:
        return owner.__dict__.get(self.attribute)

    def set(self, owner: object, state: State) -> None:
        owner.__dict__[self.attribute] = state

    def pop(self, owner: object) -> State | None:
        return owner.__dict__.pop(self.attribute, None)
