"""Checks that a kernel refuses bad arguments as the reference does."""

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


def check_refusals(builder: Declaration, kernel: Kernel, sample: Sample) -> None:
    """Spoils each argument in turn. The kernel must then raise just what the reference does."""
    operator = builder.kernel_operators[sample.operator]
    device = device_for(builder, kernel, sample)
    function = kernel.functions[sample.operator]
    if not kernel.register:  # a call reaches it only through the check
        function = operator.guarded(function)
    names = list(operator.argument_types)
    for index, args in spoiled_calls(sample.args):
        if not has_strided_memory(torch.device(device)):  # and so no expanded tensors
            args = tree_map_only(Tensor, Tensor.contiguous, args)
        # Native code must also accept all that the check does.
        if kernel.register or _error_of(operator.check, args):
            expected = _error_of(operator.on_reference, copy_arguments(args))
            actual = _error_of(function, copy_arguments(args, device))
            with showing(operator, Sample(sample.operator, args, f"a bad {names[index]}")):
                problem = f"it raises {actual or 'nothing'}, not {expected or 'nothing'}"
                require(actual == expected, problem)


def spoiled_calls(args: Arguments) -> Iterator[tuple[int, Arguments]]:
    """The arguments with one of them changed, and that one's position."""
    for index, value in enumerate(args):
        for spoiled in _spoiled(value):
            yield index, (*args[:index], spoiled, *args[index + 1 :])


def _spoiled(value: object) -> list[object]:
    if isinstance(value, list) and value:
        return [value[:-1], *([*value[:-1], item] for item in _spoiled(value[-1]))]
    if isinstance(value, Tensor):
        shorter = (
            [value[..., 1:], value[1:], value.flatten()[:1].sum().to(value)] if value.dim() else []
        )
        return [value.to(torch.int16), value.expand(2, *value.shape), *shorter]
    return [torch.int16] if isinstance(value, torch.dtype) else [-1, 0, 3] * (type(value) is int)


def _error_of(function: Function, args: Arguments) -> str:
    try:
        function(*args)
    except Exception as error:
        if is_interruption(error):
            raise
        return repr(error)
    return ""
