"""Wrong kernels, each an operator's reference with one fault, derived from its schema."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from ops.mutation.half_precision import HalfEverything, HalfSums

from opdeck._utils.tensors import HALF_TYPES, tensors_in
from opdeck.op_builder.selection.harness import copy_arguments

# Vectors run along the last dimension, and tiles along the one before. Any loop may be unrolled.
WIDTHS, UNROLLED = {-1: (2, 16, 64), -2: (2, 16)}, (2,)


@dataclass(frozen=True)
class Mutant:
    """`function` is the wrong kernel. It is certainly right where `may_differ(args)` is false."""

    name: str
    function: Callable
    may_differ: Callable = lambda args: True
    may_raise: bool = False  # its fault may turn a good call into a bad one


def mutants_of(builder, operator, calls):
    """`calls` are arguments of the operator, which show their ranks and some values to pin."""
    for index, argument in enumerate(operator.overload._schema.arguments):
        values = [args[index] for args in calls]
        if "Tensor" in str(argument.type):
            yield from _ignoring_a_tensor(operator, index, argument, values)
            yield from _dropping_a_tail(operator, index, argument, values)
        else:
            for value in _values_to_pin(builder, argument, values):
                yield _pinning(operator, index, argument.name, value)
    yield from _leaving_a_results_tail(operator, calls)
    yield from _in_half_precision(operator, calls)


def is_written(argument):
    return bool(argument.alias_info and argument.alias_info.is_write)


def each_tensor(function, value):
    """For an argument that is a tensor, a list of them or None."""
    if isinstance(value, list):
        return [function(tensor) for tensor in value]
    return None if value is None else function(value)


def _with_argument(operator, index, change):
    def function(*args):
        return operator.on_reference(*args[:index], change(args[index]), *args[index + 1 :])

    return function


# Ignoring an argument.


def _values_to_pin(builder, argument, seen):
    usual = {
        "bool": [False, True],
        "int": [0, 1],
        "float": [0.0, 1.0],
        "ScalarType": [torch.float32],
    }
    values = [*usual.get(str(argument.real_type), ()), *_defaults(builder, argument.name), *seen]
    return {repr(value): value for value in values}.values()


def _defaults(builder, name):
    """Those of the op's public functions."""
    package = sys.modules[builder.package]
    for function in filter(inspect.isfunction, (getattr(package, n) for n in package.__all__)):
        parameter = inspect.signature(function).parameters.get(name)
        if parameter and isinstance(parameter.default, (int, float)):
            yield parameter.default


def _pinning(operator, index, name, value):
    return Mutant(
        f"takes {name} for {value}",
        _with_argument(operator, index, lambda _: value),
        lambda args: type(args[index]) is not type(value) or args[index] != value,
        may_raise=True,
    )


def _ignoring_a_tensor(operator, index, argument, seen):
    def has_tensors(args):
        return bool(tensors_in(args[index]))

    def changing(name, change, may_differ=has_tensors):
        # The harness reads a written argument back, so that one is changed where it lies.
        def changed(tensor):
            return tensor.copy_(change(tensor)) if is_written(argument) else change(tensor)

        function = _with_argument(operator, index, partial(each_tensor, changed))
        return Mutant(name, function, may_differ, may_raise=True)

    name, kind = argument.name, str(argument.type)
    if kind != "Tensor":
        absent = None if kind == "Optional[Tensor]" else []
        function = _with_argument(operator, index, lambda _: absent)
        yield Mutant(f"takes {name} for {absent}", function, has_tensors, may_raise=True)
    # A tensor with one value, such as a count of steps, is a scalar that lives on the device.
    scalars = [tensor.item() for tensor in tensors_in(seen) if tensor.numel() == 1]
    for value in dict.fromkeys([0, 1, *scalars]):
        yield changing(f"takes {name} for all {value}", partial(torch.full_like, fill_value=value))
    yield Mutant(
        f"ignores the strides of {name}",
        _with_argument(operator, index, partial(each_tensor, _as_if_contiguous)),
        lambda args: not all(tensor.is_contiguous() for tensor in tensors_in(args[index])),
        may_raise=True,
    )


def _as_if_contiguous(tensor):
    stored = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    memory = tensor.as_strided((stored,), (1,))
    if stored < tensor.numel():  # an expanded tensor, which the kernel would read past
        memory = torch.cat([memory, memory.new_zeros(tensor.numel())])
    return memory[: tensor.numel()].view(tensor.shape)


# Dropping a tail.


def _tails(value):
    """By name, functions that give views of what lies past the last whole vector or block."""

    def along(dim, width, value):
        found = []
        for tensor in tensors_in(value):
            size = tensor.shape[dim] if tensor.dim() >= -dim else 0
            # With no whole vector before it, a tail is everything, which is too easy to catch.
            if size > width and size % width and tensor.numel():
                found.append(tensor.narrow(dim, size - size % width, size % width))
        return found

    def of_list(value):
        return value[-1:] if len(value) > 2 and len(value) % 2 else []

    tails = {}
    for dim in range(-1, -1 - max((tensor.dim() for tensor in tensors_in(value)), default=0), -1):
        for width in WIDTHS.get(dim, UNROLLED):
            tails[f"past a multiple of {width} in dimension {dim}"] = partial(along, dim, width)
    if any(isinstance(each, list) for each in value):
        tails["past the last pair of tensors"] = of_list
    return tails


def _dropping_a_tail(operator, index, argument, seen):
    def unread(tail, value):
        value = each_tensor(lambda t: t.clone(memory_format=torch.contiguous_format), value)
        for part in tail(value):
            part.zero_()
        return value

    def unwritten(tail, *args):
        before = [part.clone() for part in tail(args[index])]
        results = operator.on_reference(*args)
        for part, old in zip(tail(args[index]), before, strict=True):
            if 0 not in part.stride():  # an expanded tensor cannot have been written
                part.copy_(old)
        return results

    def has(tail, args):
        return bool(tail(args[index]))

    name, tails = argument.name, _tails(seen)
    if is_written(argument):
        for where, tail in {"wholly": tensors_in, **tails}.items():
            function = partial(unwritten, tail)
            yield Mutant(f"leaves {name} unwritten {where}", function, partial(has, tail))
        return
    for where, tail in tails.items():
        function = _with_argument(operator, index, partial(unread, tail))
        yield Mutant(f"leaves {name} unread {where}", function, partial(has, tail), may_raise=True)


def _leaving_a_results_tail(operator, calls):
    def unwritten(number, tail, *args):
        results = operator.on_reference(*args)
        for part in tail(tensors_in(results)[number]):
            part.zero_()  # as fresh memory often is
        return results

    def has(number, tail, args):
        return bool(tail(described(args)[number]))

    def described(args):
        return tensors_in(operator.fake(*args))

    for number in range(operator.result_count):
        for where, tail in _tails([described(args)[number] for args in calls]).items():
            function, may_differ = partial(unwritten, number, tail), partial(has, number, tail)
            yield Mutant(f"leaves result {number} unwritten {where}", function, may_differ)


# Half precision.


def _in_half_precision(operator, calls):
    def is_of(dtype, args):
        asked = {arg for arg in args if isinstance(arg, torch.dtype)}
        return (asked or {tensor.dtype for tensor in tensors_in(args[0])}) == {dtype}

    def narrowed(mode, dtype, applies, *args):
        if not applies(args):
            return operator.on_reference(*args)
        with mode(dtype):
            return operator.on_reference(*args)

    modes = {"computes": HalfEverything}
    with HalfSums(torch.float16) as probe:
        operator.reference(*copy_arguments(calls[0]))
    if probe.has_summed:
        modes["accumulates"] = HalfSums
    for verb, mode in modes.items():
        for dtype in HALF_TYPES:
            # The second is the likelier fault, and no fp32 sample shows it.
            for when, applies in (
                ("", lambda args: True),
                (" for that dtype", partial(is_of, dtype)),
            ):
                function = partial(narrowed, mode, dtype, applies)
                yield Mutant(f"{verb} in {dtype}{when}", function, applies)
