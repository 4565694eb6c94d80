"""Compares a native library's C++ types with its operators' schemas, before any kernel runs."""

import ctypes
from collections.abc import Mapping, Sequence

import torch

from opdeck._utils.torch_internals import parse_schema
from opdeck.op_builder.contract.kernel import KernelError
from opdeck.op_builder.contract.operator import Operator

_Reader = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_ANY = "Any"  # a type that signature.h does not name, such as an enum or a string
_SCALARS: dict[type, str] = {
    torch.TensorType: "Tensor",
    torch.BoolType: "bool",
    torch.IntType: "int",
    torch.SymIntType: "int",
    torch.FloatType: "float",
}


def check_signatures(library: ctypes.CDLL, operators: Mapping[str, Operator]) -> None:
    signatures: dict[str, str] = {}

    def note(name: bytes, signature: bytes) -> None:
        signatures[name.decode()] = signature.decode()

    library.opdeck_signatures(_Reader(note))
    for name in sorted(signatures.keys() & operators.keys()):
        schema = parse_schema(operators[name].schema)
        parameters, results = (part.split() for part in signatures[name].split("->"))
        if not (_fit(parameters, schema.arguments) and _fit(results, schema.returns)):
            raise KernelError(
                f"its function for {name} has the types ({', '.join(parameters)}) -> "
                f"({', '.join(results)}), which do not match the schema {operators[name].schema}"
            )


def _fit(found: Sequence[str], declared: Sequence[torch.Argument]) -> bool:
    if len(found) != len(declared):
        return False
    expected = [_name(argument.type) for argument in declared]
    # torch passes a bool as an integer, so a kernel may take either for the other.
    return all(
        _ANY in ours + theirs or ours.replace("bool", "int") == theirs.replace("bool", "int")
        for ours, theirs in zip(expected, found, strict=True)
    )


def _name(kind: object) -> str:
    if isinstance(kind, torch.OptionalType):
        return _name(kind.getElementType()) + "?"
    if isinstance(kind, torch.ListType):
        return _name(kind.getElementType()) + "[]"
    return _SCALARS.get(type(kind), _ANY)
