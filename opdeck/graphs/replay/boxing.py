"""Encodes a call's arguments as integers, from which ops/replay/cpu/call.h boxes them."""

import ctypes
import struct
import sys
from typing import Any

from torch import Tensor

from opdeck.graphs.passes.values import is_plain
from opdeck.graphs.step import Step

_WORD, _TENSOR, _PRESENT, _LIST, _TEXT = range(5)
_MOST_VALUES = 32
# torch gives the numeric code of each such value through a C function, `aoti_torch_<kind>_<value>`.
_NUMBERED = {"ScalarTypeType": "dtype", "LayoutType": "layout", "MemoryFormatType": "memory_format"}


class _Unboxable(Exception):
    """The dispatcher's stable interface has no such type."""


def _number_of(kind: str, member: object, library: ctypes.CDLL) -> int:
    if sys.platform == "win32":  # there, a library does not export the symbols of those it links
        library = ctypes.cdll.torch_cpu
    function = getattr(library, f"aoti_torch_{kind}_{str(member).removeprefix('torch.')}", None)
    if function is None:
        raise _Unboxable
    return int(function())


def _bits_of(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def encode(step: Step, library: ctypes.CDLL) -> tuple[list[int], list[Tensor]] | None:
    """The integers and the tensors that they index, or None if Python must make the call."""
    schema = step.operator._schema
    tensors: list[Tensor] = []

    def code(kind: Any, value: Any) -> list[int]:
        name = kind.kind()
        if name == "OptionalType":
            return (
                [_WORD, 0] if value is None else [_PRESENT, 0, *code(kind.getElementType(), value)]
            )
        if name == "TensorType" and isinstance(value, Tensor) and is_plain(value):
            tensors.append(value)
            return [_TENSOR, len(tensors) - 1]
        if name == "ListType" and isinstance(value, (list, tuple)):
            items = (word for item in value for word in code(kind.getElementType(), item))
            return [_LIST, len(value), *items]
        if name in ("IntType", "SymIntType", "BoolType") and isinstance(value, int):
            return [_WORD, int(value)]
        if name == "FloatType":
            return [_WORD, _bits_of(value)]
        if name == "StringType":
            return [_TEXT, len(value.encode()), *value.encode()]
        if name in _NUMBERED:
            return [_WORD, _number_of(_NUMBERED[name], value, library)]
        raise _Unboxable

    values = [
        step.args[at] if at < len(step.args) else step.kwargs.get(a.name, a.default_value)
        for at, a in enumerate(schema.arguments)
    ]
    results = [str(result.type) for result in schema.returns]
    if results != ["Tensor"] * len(step.outputs) or len(values) + len(results) > _MOST_VALUES:
        return None
    if not all(output is None or is_plain(output) for output in step.outputs):
        return None
    if schema.name in ("aten::addmm", "aten::baddbmm"):  # call.h has its own way to these
        if schema.overload_name != "out" or not values[0].is_floating_point():
            return None
        return [_bits_of(scale) for scale in values[3:5]], [*values[:3], values[5]]
    try:
        pairs = zip(schema.arguments, values, strict=True)
        return [word for a, value in pairs for word in code(a.real_type, value)], tensors
    except _Unboxable:
        return None
