"""Rewrites a step of torch's as cheaper ones that give the same bits."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES, tensors_in
from opdeck._utils.torch_internals import OpOverload, has_kernel
from opdeck.graphs.step import Step
from opdeck.ops.replay.operators import MOST_DIMS, elementwise_, place_
from opdeck.ops.replay.reference import ADD, AT_LEAST, COPY, DIVIDE, MULTIPLY, SUBTRACT

from .values import is_plain

# Past so many values, torch walks strides that are not 1 faster.
_MOST_STRIDED = 512
Operand = Tensor | float
Terms = list[tuple[Tensor, Operand, Operand, int]]  # the arguments of `elementwise_`


def lower(step: Step) -> list[Step]:
    if step.operator.namespace != "aten" or not all(map(is_plain, tensors_in(step[1:]))):
        return [step]
    name = step.operator.name().removeprefix("aten::")
    if name in ("empty.memory_format", "empty_like", "empty_strided", "new_empty"):
        return []
    if name == "index_copy_" and step.args[2].shape == (1,) and 0 < step.args[0].dim() <= MOST_DIMS:
        out, dim, index, x = step.args
        if x.dim() == out.dim():
            return [Step(place_.overload, (out, dim % out.dim(), index, x), {}, [])]
    base, dot, overload = name.partition(".")
    if rule := _RULES.get(base.removesuffix("_") + dot + overload):
        out = step.args[0] if base.endswith("_") else step.outputs[0]
        terms = rule(out, *step.args, **step.kwargs)
        lowered = [part for term in terms if (part := _elementwise(*term)) is not None]
        if terms and len(lowered) == len(terms):
            return lowered
    return [_writing_in_place(step)]


def _elementwise(out: Tensor, x: Operand, y: Operand, function: int) -> Step | None:
    inputs = []
    for value in (x, y):
        if not isinstance(value, Tensor):
            # Narrower types keep a number in fp32 in some of torch's kernels, and not in others.
            is_exact = value in (0, 1, -1) or (out.dtype is torch.float32 and abs(value) < 1e38)
            if isinstance(value, complex) or not is_exact or not out.is_floating_point():
                return None
            value = torch.tensor(value, dtype=out.dtype, device="cpu")
        if value.dim() > out.dim():
            return None
        inputs.append(value.expand_as(out))
    dtypes = {tensor.dtype for tensor in (out, *inputs)}
    are_floats = dtypes.issubset(FLOAT_TYPES)
    is_known = (
        len(dtypes) == 1 or are_floats if function == COPY else len(dtypes) == 1 and are_floats
    )
    is_dense = out.numel() <= _MOST_STRIDED or (
        out.stride(-1) == 1 and out.shape[-1] >= 8 and all(t.stride(-1) <= 1 for t in inputs)
    )
    if is_known and is_dense and out.dim() <= MOST_DIMS:
        return Step(elementwise_.overload, (out, *inputs, function), {}, [])
    return None


def _copy(out: Tensor, x: Operand, *_: object, **__: object) -> Terms:
    return [(out, x, x, COPY)]


def _binary(function: int) -> Callable[..., Terms]:
    return lambda out, x, y, alpha=1: [(out, x, y, function)] if alpha == 1 else []


def _power(out: Tensor, x: Tensor, exponent: float) -> Terms:
    if exponent == 3 and out is not x and out.dtype is torch.float32:
        return [(out, x, x, MULTIPLY), (out, out, x, MULTIPLY)]
    return [(out, x, x, MULTIPLY)] if exponent == 2 else []


def _joined(out: Tensor, parts: list[Tensor], dim: int = 0) -> Terms:
    parts = [part for part in parts if part.numel()]
    places = out.split([part.shape[dim] for part in parts], dim) if parts else ()
    return [(place, part, part, COPY) for place, part in zip(places, parts, strict=True)]


def _stacked(out: Tensor, parts: list[Tensor], dim: int = 0) -> Terms:
    return [(place, part, part, COPY) for place, part in zip(out.unbind(dim), parts, strict=True)]


_RULES: dict[str, Callable[..., Terms]] = {
    **{
        f"{name}.{overload}": _binary(function)
        for name, function in (("add", ADD), ("sub", SUBTRACT), ("mul", MULTIPLY), ("div", DIVIDE))
        for overload in ("Tensor", "Scalar")
    },
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), _copy),
    **dict.fromkeys(("copy", "fill.Scalar"), lambda out, _, x, *rest: _copy(out, x)),
    **dict.fromkeys(("zero", "zeros", "zeros_like"), lambda out, *_, **__: _copy(out, 0)),
    "rsub.Scalar": lambda out, x, y, alpha=1: _binary(SUBTRACT)(out, y, x, alpha),
    "neg": lambda out, x: [(out, x, -1, MULTIPLY)],
    "relu": lambda out, x: [(out, x, 0, AT_LEAST)],
    "pow.Tensor_Scalar": _power,
    "cat": _joined,
    "stack": _stacked,
}


def _writing_in_place(step: Step) -> Step:
    """Its `out=` form, which saves an allocation and a copy."""
    form, names = _out_form(step.operator)
    if form is None or len(names) != len(step.outputs):
        return step
    outs = dict(zip(names, step.outputs, strict=True))
    return Step(form, step.args, {**step.kwargs, **outs}, [None] * len(names))


@cache
def _out_form(operator: OpOverload) -> tuple[OpOverload | None, list[str]]:
    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    packet = operator.overloadpacket
    if not operator._schema.is_mutable and torch.Tag.dynamic_output_shape not in operator.tags:
        for form in (getattr(packet, name) for name in packet.overloads()):
            names = [argument.name for argument in form._schema.arguments if argument.is_out]
            if names and inputs(form) == inputs(operator) and has_kernel(form.name(), "CPU"):
                return form, names
    return None, []
