"""Runs a kernel on its op's samples and compares the results with float64."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ._kernel import Kernel
from ._technologies import reference_kernel

if TYPE_CHECKING:
    from ._builder import OpBuilder

# What fp32 arithmetic may lose, as a share of the largest expected value.
_ACCUMULATION = 1e-5


@dataclass(frozen=True)
class Sample:
    """One call of an operator, on CPU tensors.

    By default the results (the outputs, then the arguments written in place) must match the
    reference run in float64, to one unit in their last place plus fp32's accumulation error.

    - `oracle(*args)` gives the expected outputs instead. It may change its arguments.
    - `exact` demands the reference's own results, bit for bit.
    - `check(args, results)` makes further assertions.
    - `atol` is added to the tolerance, for results that cancel to nearly nothing.
    """

    operator: str
    args: tuple[Any, ...]
    label: str = ""
    oracle: Callable[..., Any] | None = None
    exact: bool = False
    check: Callable[[tuple[Any, ...], list[torch.Tensor]], None] | None = None
    atol: float = 0.0


def samples_of(builder: OpBuilder, quick: bool = False) -> Iterator[Sample]:
    generator = torch.Generator().manual_seed(0)  # not the global one, which is the user's
    return iter(builder._module("samples").samples(generator, quick))


def check_kernel(builder: OpBuilder, kernel: Kernel | None = None, *, quick: bool = False) -> int:
    """Run the op's samples on the builder's device, and return how many ran.

    Raises `AssertionError` at the first wrong result. `quick` takes the few small samples that
    every kernel passes before it is first used.
    """
    kernel = kernel or builder.kernel()
    count = 0
    for sample in samples_of(builder, quick):
        if sample.operator in kernel.functions:
            check_sample(builder, kernel, sample)
            count += 1
    return count


def check_sample(builder: OpBuilder, kernel: Kernel, sample: Sample) -> None:
    operator = getattr(getattr(torch.ops, builder.namespace), sample.operator).default
    written = [bool(a.alias_info and a.alias_info.is_write) for a in operator._schema.arguments]
    reference = reference_kernel(builder).functions[sample.operator]

    def run(function: Callable[..., Any], args: tuple[Any, ...]) -> list[torch.Tensor]:
        with torch.no_grad():
            outputs = function(*args)
        changed = [arg for arg, is_written in zip(args, written, strict=True) if is_written]
        return [tensor.cpu() for tensor in _tensors([outputs, changed])]

    args = copy_arguments(sample.args, builder.target.device_type)
    results = run(kernel.functions[sample.operator], args)
    plain = run(reference, copy_arguments(sample.args))
    if sample.exact:
        expected = plain
    elif sample.oracle:
        expected = run(sample.oracle, copy_arguments(sample.args))
    else:
        expected = run(reference, copy_arguments(sample.args, floats=torch.float64))

    try:
        layout, wanted = ([(t.dtype, tuple(t.shape)) for t in ts] for ts in (results, plain))
        _require(layout == wanted, f"the results are {layout}, not {wanted}")
        for index, (actual, value) in enumerate(zip(results, expected, strict=True)):
            _compare(f"result {index}", actual, value, None if sample.exact else sample.atol)
        for index, is_written in enumerate(written):
            pairs = zip(_tensors(args[index]), _tensors(sample.args[index]), strict=True)
            for after, before in () if is_written else pairs:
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
    return storage.as_strided(value.shape, value.stride(), value.storage_offset())


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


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
