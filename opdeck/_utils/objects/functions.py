"""Copies of Python functions in which some names have another meaning."""

from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType


def code_in(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_in(constant)


def rebuilt(
    function: FunctionType,
    names: Mapping[str, object] | None = None,
    cells: Mapping[object, object] | None = None,
) -> FunctionType:
    """A copy with these globals changed, and with these values of its closure replaced.

    With any `names`, it no longer sees a change to the other globals.
    """
    namespace = {**function.__globals__, **names} if names else function.__globals__
    closure = list(function.__closure__ or ())
    for old, new in (cells or {}).items():
        closure = [CellType(new) if cell.cell_contents is old else cell for cell in closure]
    copy = FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, tuple(closure)
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
