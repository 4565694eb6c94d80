"""Runs a kernel on its op's samples and compares the results with float64."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opdeck._utils.errors import is_interruption
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import tree_map_only
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Kernel
from opdeck.op_builder.contract.sample import Sample

from .portability import check_portable

# What fp32 arithmetic may lose, as a share of the largest expected value.
_ACCUMULATION = 1e-5


def samples_of(builder: Declaration, quick: bool = False) -> Iterator[Sample]:
    for samples in builder.samplers():
        yield from samples(torch.Generator().manual_seed(0), quick)  # the global one is the user's


def check_samples(builder: Declaration, kernel: Kernel, quick: bool) -> int:
    count = 0
    for sample in samples_of(builder, quick):
        if sample.operator in kernel.functions:
            check_sample(builder, kernel, sample)
            count += 1
    if quick:
        return count
    for sample in samples_of(builder, quick=True):
        if sample.operator in kernel.functions:
            check_refusals(builder, kernel, sample)
        operator = builder.kernel_operators[sample.operator]
        if not operator.host_only:
            check_portable(sample.operator, operator.reference, sample.args)
    return count


def check_refusals(builder: Declaration, kernel: Kernel, sample: Sample) -> None:
    """Spoils each argument in turn. The kernel must then raise just what the reference does."""
    operator = builder.kernel_operators[sample.operator]
    device = _device_for(builder, kernel, sample)
    function = kernel.functions[sample.operator]
    if not kernel.register:  # a call reaches it only through the check
        function = operator.guarded(function)
    names = list(operator.argument_types)
    for index, args in spoiled_calls(sample.args):
        if device == "xla":  # which has no strides, and so no expanded tensors
            args = tree_map_only(torch.Tensor, torch.Tensor.contiguous, args)
        # Native code must also accept all that the check does.
        if kernel.register or _error_of(operator.check, args):
            expected = _error_of(operator.on_reference, copy_arguments(args))
            actual = _error_of(function, copy_arguments(args, device))
            problem = f"raises {actual or 'nothing'}, not {expected or 'nothing'}"
            _require(actual == expected, f"{sample.operator} with a bad {names[index]} {problem}")


def spoiled_calls(args: tuple[Any, ...]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The arguments with one of them changed, and that one's position."""
    for index, value in enumerate(args):
        for spoiled in _spoiled(value):
            yield index, (*args[:index], spoiled, *args[index + 1 :])


def _device_for(builder: Declaration, kernel: Kernel, sample: Sample) -> str:
    operator = builder.kernel_operators[sample.operator]
    stays = operator.host_only and kernel.functions[sample.operator] == operator.on_reference
    return "cpu" if stays else builder.target.device_type


def _spoiled(value: object) -> list[object]:
    if isinstance(value, list) and value:
        return [value[:-1], *([*value[:-1], item] for item in _spoiled(value[-1]))]
    if isinstance(value, torch.Tensor):
        shorter = (
            [value[..., 1:], value[1:], value.flatten()[:1].sum().to(value)] if value.dim() else []
        )
        return [value.to(torch.int16), value.expand(2, *value.shape), *shorter]
    return [torch.int16] if isinstance(value, torch.dtype) else [-1, 0, 3] * (type(value) is int)


def _error_of(function: Callable[..., Any], args: tuple[Any, ...]) -> str:
    try:
        function(*args)
    except Exception as error:
        if is_interruption(error):
            raise
        return repr(error)
    return ""


def check_sample(builder: Declaration, kernel: Kernel, sample: Sample) -> None:
    operator = builder.kernel_operators[sample.operator]
    arguments = operator.overload._schema.arguments
    written = [bool(a.alias_info and a.alias_info.is_write) for a in arguments]

    def run(function: Callable[..., Any], args: tuple[Any, ...]) -> list[torch.Tensor]:
        with torch.no_grad():
            outputs = function(*args)
        changed = [arg for arg, is_written in zip(args, written, strict=True) if is_written]
        return [tensor.cpu() for tensor in tensors_in([outputs, changed])]

    args = copy_arguments(sample.args, _device_for(builder, kernel, sample))
    results = run(kernel.functions[sample.operator], args)
    plain = run(operator.reference, copy_arguments(sample.args))
    if sample.exact:
        expected = plain
    elif sample.oracle:
        expected = run(sample.oracle, copy_arguments(sample.args))
    else:
        expected = run(operator.reference, copy_arguments(sample.args, floats=torch.float64))

    try:
        layout, wanted = ([(t.dtype, tuple(t.shape)) for t in ts] for ts in (results, plain))
        _require(layout == wanted, f"the results are {layout}, not {wanted}")
        for index, (actual, value) in enumerate(zip(results, expected, strict=True)):
            _compare(f"result {index}", actual, value, None if sample.exact else sample.atol)
        for index, is_written in enumerate(written):
            if is_written:
                continue
            pairs = zip(tensors_in(args[index]), tensors_in(sample.args[index]), strict=True)
            for after, before in pairs:
                _compare(f"read-only argument {index}", after.cpu(), before, None)
        if sample.check:
            sample.check(sample.args, results)
    except AssertionError as error:
        raise AssertionError(
            f"{sample.operator} on {sample.label or 'a sample'}: {error}"
        ) from None


def copy_arguments(value: Any, device: str = "cpu", floats: torch.dtype | None = None) -> Any:
    """A deep copy that keeps each tensor's strides and offset, which are part of the test."""
    if isinstance(value, (list, tuple)):
        return type(value)(copy_arguments(item, device, floats) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    dtype = floats if floats and value.is_floating_point() else value.dtype
    stored = value.untyped_storage().nbytes() // value.element_size()
    storage = value.as_strided((stored,), (1,), 0).to(device, dtype, copy=True)
    if storage.device.type == "xla":  # which has no strides
        return value.to(device, dtype)
    return storage.as_strided(value.shape, value.stride(), value.storage_offset())


def _require(condition: bool, message: str) -> None:
    if not condition:  # not an assert statement, which python -O would remove
        raise AssertionError(message)


def _compare(name: str, actual: torch.Tensor, expected: torch.Tensor, atol: float | None) -> None:
    """`atol=None` demands equality. NaN matches NaN either way."""
    if not actual.is_floating_point():
        right = actual == expected
    else:
        info = torch.finfo(actual.dtype)
        right = (actual == expected.to(actual.dtype)) | (actual.isnan() & expected.isnan())
        if atol is not None and actual.numel():
            size = expected.double().abs().nan_to_num(0.0, 0.0)
            tolerance = info.eps * (size + info.tiny) + _ACCUMULATION * size.max() + atol
            right |= (actual.double() - expected.double()).abs() <= tolerance
    if not right.all():
        at = tuple((~right).nonzero()[0].tolist())
        raise AssertionError(
            f"{name} is {actual[at].item()} at {list(at)}, not {expected[at].item()} "
            f"({int((~right).sum())} of {right.numel()} values differ)"
        )
