"""Finds opdeck's functions in other libraries, whatever put them there. It imports no opdeck."""

import sys
from types import FunctionType

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "deepspeed", "sentence_transformers")


def is_opdecks(value):
    if type(value) is property:
        return is_opdecks(value.fget) or is_opdecks(value.fset)
    if type(value) in (classmethod, staticmethod):
        return is_opdecks(value.__func__)
    # functools.wraps copies the names, and not the globals.
    return type(value) is FunctionType and value.__globals__.get("__package__", "").startswith(
        "opdeck"
    )


def patched_attributes():
    """Each as its module or class, and its name."""
    owners = [m for name, m in sys.modules.copy().items() if name.partition(".")[0] in LIBRARIES]
    values = [value for module in filter(None, owners) for value in vars(module).values()]
    classes = {id(value): value for value in values if issubclass(type(value), type)}.values()
    owners += [kind for kind in classes if str(kind.__module__).partition(".")[0] in LIBRARIES]
    return [
        (owner, name)
        for owner in filter(None, owners)
        for name, value in vars(owner).items()
        if is_opdecks(value)
    ]
