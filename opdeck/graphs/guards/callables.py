"""The parts of Python's functions and methods."""

from functools import partial
from types import CellType, FunctionType, MethodType


def cells_of(function: FunctionType) -> dict[str, CellType]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if _is_filled(cell)}


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def parts_of_callable(value: MethodType | partial[object]) -> tuple[object, ...]:
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    return value.func, value.args, value.keywords


def is_method(member: object) -> bool:
    """Such a member of a class holds no state. If it is user code, the trace has checked it."""
    is_python = isinstance(member, (FunctionType, staticmethod, classmethod, property))
    return is_python or hasattr(member, "__objclass__") or type(member).__name__ == "_tuplegetter"
