"""The text of a failure: a line that says what is wrong, and then the call's arguments."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.operator import Operator
from opdeck.op_builder.contract.sample import Sample

_ITEMS_SHOWN = 3  # of a list of tensors


class Mismatch(AssertionError):
    """A fault that the harness found, as opposed to a failed `assert` inside a kernel."""


def require(condition: bool, message: str) -> None:
    if not condition:  # not an assert statement, which python -O would remove
        raise Mismatch(message)


@contextmanager
def showing(operator: Operator, sample: Sample) -> Iterator[None]:
    """Add the sample's label and arguments to the message of a failed assertion."""
    try:
        yield
    except AssertionError as error:
        lines = [f"{sample.operator} on {sample.label or 'a sample'}: {error}"]
        for name, value in zip(operator.argument_types, sample.args, strict=True):
            lines += _lines(name, value)
        raise Mismatch("\n  ".join(lines)) from None


@contextmanager
def locating(builder: Declaration, number: int, quick: bool, changed: str = "") -> Iterator[None]:
    """Add to a failure's message the expression that reproduces its sample."""
    try:
        yield
    except Mismatch as error:
        made = f"{'opdeck.ops.' if builder.is_built_in() else ''}{type(builder).__name__}()"
        again = f"list(opdeck.op_builder.samples_of({made}, quick={quick}))[{number}]"
        change = f", with {changed} as above" if changed else ""
        raise Mismatch(f"{error}\n  The sample is {again}{change}") from None


def type_and_shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _lines(name: str, value: object) -> list[str]:
    if isinstance(value, Tensor):
        return [f"{name}: {_describe(value)}"]
    if not isinstance(value, (list, tuple)) or not any(isinstance(v, Tensor) for v in value):
        return [f"{name}: {value!r}"]
    lines = []
    for index, item in enumerate(value[:_ITEMS_SHOWN]):
        lines += _lines(f"{name}[{index}]", item)
    if len(value) > _ITEMS_SHOWN:
        lines.append(f"{name}[{_ITEMS_SHOWN}:]: {len(value) - _ITEMS_SHOWN} more")
    return lines


def _describe(tensor: Tensor) -> str:
    parts = [type_and_shape(tensor), f"strides {list(tensor.stride())}"]
    if tensor.storage_offset():
        parts.append(f"offset {tensor.storage_offset()}")
    values = (tensor.abs() if tensor.is_complex() else tensor).detach().double().flatten()
    if len(numbers := values[~values.isnan()]):
        parts.append(f"from {numbers.min():.4g} to {numbers.max():.4g}")
    if len(numbers) < len(values):
        parts.append(f"{len(values) - len(numbers)} NaN")
    return ", ".join(parts)
