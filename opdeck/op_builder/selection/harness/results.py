"""Checks one call of a kernel: its results' values and layouts, and what it has written."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opdeck._utils.devices import has_strided_memory
from opdeck._utils.schemas import written_tensors
from opdeck._utils.tensors import HALF_TYPES, tensors_in
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import REFERENCE, Kernel
from opdeck.op_builder.contract.operator import Function, Operator
from opdeck.op_builder.contract.sample import Sample
from opdeck.op_builder.selection.technologies import own_technologies

from .arguments import (
    Arguments,
    copy_arguments,
    device_for,
    named_tensors,
    viewed_like,
    whole_storage,
)
from .comparison import require_close, require_equal, require_rounding
from .failures import require, showing, type_and_shape
from .tolerance import FP32_RTOL, Tolerance, ToleranceRule


def check_sample(builder: Declaration, kernel: Kernel, sample: Sample) -> None:
    """Raise `AssertionError` unless the kernel agrees with the reference on this sample."""
    operator = builder.kernel_operators[sample.operator]
    device = device_for(builder, kernel, sample)
    args = copy_arguments(sample.args, device)
    with torch.no_grad():
        outputs = tensors_in(kernel.functions[sample.operator](*args))
    reference = partial(results_of, operator, operator.reference)
    expected = plain = reference(copy_arguments(sample.args))
    if not sample.exact and sample.oracle:
        expected = results_of(operator, sample.oracle, copy_arguments(sample.args))
    elif not sample.exact:
        expected = reference(copy_arguments(sample.args, floats=torch.float64))
    # opdeck's own technologies round to nearest, except in Triton's interpreter, which must pass.
    checks_rounding = not _has_own_technology(builder, kernel, sample.operator)

    with showing(operator, sample):
        for index, output in enumerate(outputs):
            on_device = output.device.type == device
            require(on_device, f"result {index} is on {output.device}, not on {device}")
        results = [t.cpu() for t in outputs + written_tensors(operator.overload, args, {})]
        layout, wanted = (", ".join(map(type_and_shape, each)) for each in (results, plain))
        require(layout == wanted, f"the results are ({layout}), not ({wanted})")
        names = [f"result {index}" for index in range(len(results))]
        written = [name for name, _, is_written in _tensors(operator, args) if is_written]
        for index, name in enumerate(written, len(outputs)):
            names[index] += f" ({name})"
        tolerance = Tolerance(_rule_for(builder, kernel, sample), reference, sample.args, expected)
        for index, (actual, value) in enumerate(zip(results, expected, strict=True)):
            if sample.exact or not actual.is_floating_point():
                require_equal(names[index], actual, value)
            else:
                tolerances = tolerance.widening(index, actual.dtype)
                require_close(names[index], actual, value, tolerances)
                if actual.dtype in HALF_TYPES and checks_rounding:
                    require_rounding(names[index], actual, value)
        _check_untouched(operator, args, sample.args, device)
        _check_outputs(operator, outputs, args, device)
        if sample.check:
            sample.check(sample.args, results)


def is_own(builder: Declaration, kernel: Kernel, operator: str) -> bool:
    """Whether the operator runs on a kernel that opdeck ships."""
    return builder.is_built_in() and _has_own_technology(builder, kernel, operator)


def _has_own_technology(builder: Declaration, kernel: Kernel, operator: str) -> bool:
    """Whether the operator runs on the reference, or through one of opdeck's technologies."""
    name, target = kernel.operators.get(operator, kernel.name), builder.target
    # A backend's own kernel has the backend's name, which may also be a technology's.
    if name == target.name and builder.NAME in target.kernels:
        return False
    return name == REFERENCE or name in own_technologies()


def _rule_for(builder: Declaration, kernel: Kernel, sample: Sample) -> ToleranceRule:
    """opdeck's own kernels must be accurate on ill-conditioned inputs too. Others need not be."""
    if is_own(builder, kernel, sample.operator):
        return ToleranceRule(FP32_RTOL, sample.atol, is_strict=True)
    return ToleranceRule(FP32_RTOL + sample.outside_rtol, sample.atol)


def results_of(operator: Operator, function: Function, args: Arguments) -> list[Tensor]:
    """The outputs, and then the arguments that are written in place."""
    with torch.no_grad():
        return tensors_in(function(*args)) + written_tensors(operator.overload, args, {})


def _tensors(operator: Operator, args: Arguments) -> Iterator[tuple[str, Tensor, bool]]:
    """Each tensor among the arguments, with its name and whether the operator writes it."""
    written = {id(tensor) for tensor in written_tensors(operator.overload, args, {})}
    for _, name, tensor in named_tensors(operator, args):
        yield name, tensor, id(tensor) in written


def _check_outputs(operator: Operator, outputs: list[Tensor], args: Arguments, device: str) -> None:
    """Outputs must be contiguous and alias nothing: the compiler and graphs rely on that."""
    if not has_strided_memory(torch.device(device)) or operator.returns_alias:
        return
    owners = {_memory_of(tensor): name for name, tensor, _ in _tensors(operator, args)}
    for index, output in enumerate(outputs):
        name = f"result {index}"
        require(output.is_contiguous(), f"{name} is not contiguous: strides {output.stride()}")
        if output.numel():
            owner = owners.setdefault(_memory_of(output), name)
            require(owner == name, f"{name} shares its memory with {owner}")


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _check_untouched(operator: Operator, args: Arguments, original: Arguments, device: str) -> None:
    """Read-only arguments must be unchanged, and so must the storage around every view."""
    tensors = zip(_tensors(operator, args), tensors_in(original), strict=True)
    for (name, after, is_written), before in tensors:
        if not is_written:
            require(after.shape == before.shape, f"read-only {name} has another shape")
            require_equal(f"read-only {name}", after.cpu(), before)
        if has_strided_memory(torch.device(device)) and not _fills_its_storage(before):
            storage = whole_storage(after).to("cpu", copy=True)
            is_inside = torch.zeros_like(storage, dtype=torch.bool)
            viewed_like(is_inside, before).fill_(True)
            outside = torch.where(is_inside, whole_storage(before), storage)
            require_equal(f"the storage outside the view {name}", outside, whole_storage(before))


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
