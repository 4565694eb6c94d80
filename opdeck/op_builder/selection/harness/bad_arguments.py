"""Checks that a kernel rejects invalid arguments with the same errors as the reference."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.devices import has_strided_memory
from opdeck._utils.errors import is_interruption
from opdeck._utils.torch_internals import tree_map_only
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Kernel
from opdeck.op_builder.contract.operator import Function
from opdeck.op_builder.contract.sample import Sample

from .arguments import Arguments, copy_arguments, device_for
from .failures import require, showing


def check_bad_arguments(builder: Declaration, kernel: Kernel, sample: Sample) -> None:
    """Corrupt each argument in turn. The kernel must raise exactly what the reference does."""
    operator = builder.kernel_operators[sample.operator]
    device = device_for(builder, kernel, sample)
    function = kernel.functions[sample.operator]
    if not kernel.register:  # a kernel in Python is only ever called behind the argument check
        function = operator.guarded(function)
    names = list(operator.argument_types)
    for index, args in corrupted_calls(sample.args):
        if not has_strided_memory(torch.device(device)):  # and so no expanded tensors
            args = tree_map_only(Tensor, Tensor.contiguous, args)
        # Native code must also accept all that the check does.
        if kernel.register or _error_of(operator.check, args):
            expected = _error_of(operator.on_reference, copy_arguments(args))
            actual = _error_of(function, copy_arguments(args, device))
            with showing(operator, Sample(sample.operator, args, f"a bad {names[index]}")):
                problem = f"it raises {actual or 'nothing'}, not {expected or 'nothing'}"
                require(actual == expected, problem)


def corrupted_calls(args: Arguments) -> Iterator[tuple[int, Arguments]]:
    """Copies of the arguments with one of them corrupted, each with that argument's position."""
    for index, value in enumerate(args):
        for corrupted in _corruptions(value):
            yield index, (*args[:index], corrupted, *args[index + 1 :])


def _corruptions(value: object) -> list[object]:
    """Values to put in its place: of another dtype, shape or length, or another integer."""
    if isinstance(value, list) and value:
        return [value[:-1], *([*value[:-1], item] for item in _corruptions(value[-1]))]
    if isinstance(value, Tensor):
        tensors: list[object] = [value.to(torch.int16), value.expand(2, *value.shape)]
        if value.dim():
            scalar = value.flatten()[:1].sum().to(value)
            tensors += [value[..., 1:], value[1:], scalar]
        return tensors
    if isinstance(value, torch.dtype):
        return [torch.int16]
    return [-1, 0, 3] if type(value) is int else []


def _error_of(function: Function, args: Arguments) -> str:
    try:
        function(*args)
    except Exception as error:
        if is_interruption(error):
            raise
        return repr(error)
    return ""
