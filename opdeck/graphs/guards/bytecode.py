"""Reads from a function's bytecode what each of its lines names and stores.

It relies only on the kinds of instruction that Python 3.10 to 3.14 have in common, and does not
follow values.
"""

import dis
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_NEWEST_PYTHON = (3, 14)
_FILLERS = {"EXTENDED_ARG", "NOP"}
_CALLS = {"CALL", "PRECALL", "CALL_FUNCTION"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_ITEM_STORES = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_OBSTACLES = {
    "STORE_GLOBAL": "sets {}",
    "DELETE_GLOBAL": "deletes {}",
    "DELETE_ATTR": "deletes {}",
    "IMPORT_NAME": "imports {}",
    "LOAD_BUILD_CLASS": "defines a class",
    "LOAD_NAME": "is no function",
    "STORE_NAME": "is no function",
    "MATCH_CLASS": "matches a class pattern",
}


@dataclass
class Mentions:
    """What some lines name. `stores` pairs a variable with the attribute that is set on it."""

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    stores: list[tuple[str, str]] = field(default_factory=list)
    sets_items: bool = False
    branches: bool = False
    obstacle: str | None = None  # something that they do which no guard can follow


@lru_cache(maxsize=1024)
def mentions_by_line(code: CodeType) -> dict[int, Mentions]:
    lines: dict[int, Mentions] = defaultdict(Mentions)
    if sys.version_info[:2] > _NEWEST_PYTHON:
        lines[code.co_firstlineno].obstacle = "cannot be read on this release of Python"
    numbers = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    line = code.co_firstlineno
    for at, instruction in enumerate(instructions):
        line = numbers.get(instruction.offset) or line
        if obstacle := _note(code, instructions, at, lines[line]):
            lines[line].obstacle = lines[line].obstacle or obstacle
    return dict(lines)


def joined(parts: Iterable[Mentions]) -> Mentions:
    whole = Mentions()
    for part in parts:
        whole.globals |= part.globals
        whole.attributes |= part.attributes
        whole.stores += part.stores
        whole.sets_items |= part.sets_items
        whole.branches |= part.branches
        whole.obstacle = whole.obstacle or part.obstacle
    return whole


def _note(code: CodeType, instructions: list[dis.Instruction], at: int, into: Mentions) -> str:
    """Adds the instruction to `into`. Returns the obstacle that it is, or an empty string."""
    instruction = instructions[at]
    kind, name = instruction.opname, instruction.argval
    if kind in _OBSTACLES:
        return _OBSTACLES[kind].format(name)
    if kind == "LOAD_GLOBAL" and name in ("getattr", "hasattr"):
        if (attribute := _literal_name(instructions[at + 1 :])) is None:
            return f"calls {name} with a computed name"
        into.attributes.add(attribute)
    elif kind == "LOAD_GLOBAL":
        into.globals.add(name)
    elif kind in _ATTRIBUTE_LOADS:
        into.attributes.add(name)
    elif kind == "STORE_ATTR":
        if (variable := _last_variable(instructions[at - 1])) is None:
            return f"sets {name}"
        into.stores.append((variable, name))
    elif kind in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars:
        return f"sets {name}"
    into.sets_items |= kind in _ITEM_STORES
    into.branches |= _is_jump(instruction)
    return ""


def _last_variable(instruction: dis.Instruction) -> str | None:
    """The variable that it loads, if any. Since Python 3.13, one instruction may name two."""
    kind, names = instruction.opname, instruction.argval
    if "LOAD_FAST" not in kind and kind != "LOAD_DEREF":
        return None
    return names[-1] if isinstance(names, tuple) else names


def _literal_name(arguments: Iterable[dis.Instruction]) -> str | None:
    """The second argument of the call that these instructions lead to, if it is a literal."""
    depth, second = 0, None  # of the stack above the function, and what last filled that place
    for instruction in arguments:
        if _is_jump(instruction):
            return None
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
        if depth <= 0:
            is_call = instruction.opname in _CALLS and instruction.arg in (2, 3)
            return second if is_call and isinstance(second, str) else None
        if depth <= 2:
            second = instruction.argval if instruction.opname == "LOAD_CONST" else None
    return None


def _is_jump(instruction: dis.Instruction) -> bool:
    return instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs
