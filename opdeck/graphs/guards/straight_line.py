"""Recognizes the user functions that a check may run, and that a kernel may then replace.

Such a function has no branch, so a few inputs show what it computes. It has no side effect, so
nobody can tell that it was tried, as long as the check gives it parameters of its own. A typical
one is a norm's `forward` in a model's remote code.
"""

import inspect
from types import FrameType, ModuleType

import torch
from torch import Tensor, nn

from .bytecode import joined, mentions_by_line
from .harmless import CONSTANTS, is_harmless_attribute, is_harmless_callable, is_harmless_module

_DRAWS = ("rand", "dropout", "bernoulli", "multinomial", "normal", "poisson", "gumbel", "rrelu")


def is_straight_line(frame: FrameType) -> bool:
    """Whether the function that has just been entered qualifies, with these arguments."""
    code = frame.f_code
    mentions = joined(mentions_by_line(code).values())
    if mentions.obstacle or mentions.stores or mentions.sets_items or mentions.branches:
        return False
    names = mentions.attributes
    if any(map(_may_change_something, names | mentions.globals)):
        return False
    scope = frame.f_builtins | frame.f_globals
    if not all(name in scope and _is_fixed(scope[name], names, set()) for name in mentions.globals):
        return False
    for name, value in frame.f_locals.items():
        is_argument = name not in code.co_freevars
        if not (_is_operand(value, names) if is_argument else _is_fixed(value, names, set())):
            return False
    return True


def _may_change_something(name: str) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_draw = name.startswith(_DRAWS) and hasattr(torch.ops.aten, name.removesuffix("_softmax"))
    return is_in_place or is_draw or not is_harmless_attribute(name)


def _is_operand(value: object, names: set[str]) -> bool:
    if not isinstance(value, nn.Module):
        return isinstance(value, Tensor) or _is_fixed(value, names, set())
    if not (names.isdisjoint(value._modules) and names.isdisjoint(value._buffers)):
        return False
    # A name that the module lacks is that of a parameter, or of another object's attribute.
    attributes = (inspect.getattr_static(value, name, None) for name in names)
    return all(_is_fixed(attribute, names, set()) for attribute in attributes)


def _is_fixed(value: object, names: set[str], modules: set[ModuleType]) -> bool:
    if isinstance(value, tuple):
        return all(_is_fixed(item, names, modules) for item in value)
    if not isinstance(value, ModuleType):
        return isinstance(value, CONSTANTS) or is_harmless_callable(value)
    if value in modules:
        return True
    modules.add(value)
    members = (vars(value)[name] for name in names.intersection(vars(value)))
    return is_harmless_module(value) and all(_is_fixed(each, names, modules) for each in members)
