"""Rewrites a step of torch's as cheaper ones that give the same bits.

The replay op's own operators are cheapest. Next comes any call without a `Scalar` argument, which
native code can hand to the dispatcher. A rule takes the tensor to write and the call's arguments.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import OpOverload, has_kernel
from opdeck.graphs.step import Step
from opdeck.ops.replay.operators import MOST_DIMS, place_
from opdeck.ops.replay.reference import Function

from .arithmetic import Lowered, Operand, chained, chosen, computed, copied
from .values import is_plain

_MOST_PLACED = 32


def lower(step: Step) -> list[Step]:
    if step.operator.namespace != "aten" or not all(map(is_plain, tensors_in(step[1:]))):
        return [step]
    name, dot, overload = step.operator.name().removeprefix("aten::").partition(".")
    if name in ("empty", "empty_like", "empty_strided", "new_empty") and overload != "out":
        return []
    if rule := _RULES.get(name.removesuffix("_") + dot + overload):
        out = step.args[0] if name.endswith("_") else step.outputs[0]
        if (lowered := rule(out, *step.args, **step.kwargs)) is not None:
            return lowered
    return [_writing_in_place(step)]


def _binary(function: Function, out: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Lowered:
    return computed(function, out, x, y) if alpha == 1 else None


def _swapped(function: Function, out: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Lowered:
    return _binary(function, out, y, x, alpha)


def _by_positive(function: Function, out: Tensor, x: Tensor, y: Operand) -> Lowered:
    return computed(function, out, x, y) if isinstance(y, int) and y > 0 else None


def _divided(out: Tensor, x: Tensor, y: Operand, *, rounding_mode: str | None) -> Lowered:
    return _by_positive(Function.FLOOR_DIVIDE, out, x, y) if rounding_mode == "floor" else None


def _extreme(function: Function, out: Tensor, x: Tensor, y: Tensor) -> Lowered:
    """Not of floats, where either may be a NaN."""
    return None if out.is_floating_point() else computed(function, out, x, y)


def _clamped(
    out: Tensor, x: Tensor, low: float | None = None, high: float | None = None
) -> Lowered:
    if x.dtype is not out.dtype:
        return None
    if low is None or high is None:
        function, bound = (Function.AT_MOST, high) if low is None else (Function.AT_LEAST, low)
        return None if bound is None else computed(function, out, x, bound)
    return chained(_clamped(out, x, low), _clamped(out, out, None, high))


def _power(out: Tensor, x: Tensor, exponent: float) -> Lowered:
    if x.dtype is not out.dtype:
        return None
    if exponent == 2:
        return computed(Function.MULTIPLY, out, x, x)
    if out.dtype is not torch.float32:  # torch may round a half between two operations
        return None
    if exponent == 3 and out is not x:
        return chained(_power(out, x, 2), computed(Function.MULTIPLY, out, out, x))
    if exponent == -1:
        return computed(Function.DIVIDE, out, 1.0, x)
    return computed(Function.RECIPROCAL_ROOT, out, x, x) if exponent == -0.5 else None


def _inverted(out: Tensor, x: Tensor) -> Lowered:
    return computed(Function.EQUAL, out, x, False) if x.dtype is torch.bool else None


def _logical(function: Function, out: Tensor, x: Tensor, y: Tensor) -> Lowered:
    return computed(function, out, x, y) if x.dtype is y.dtype is torch.bool else None


def _joined(out: Tensor, parts: list[Tensor], dim: int = 0) -> Lowered:
    parts = [part for part in parts if part.numel()]
    targets = out.split([part.shape[dim] for part in parts], dim) if parts else ()
    return chained(*map(copied, targets, parts))


def _stacked(out: Tensor, parts: list[Tensor], dim: int = 0) -> Lowered:
    return chained(*map(copied, out.unbind(dim), parts))


def _padded(out: Tensor, x: Tensor, pads: list[int], value: float = 0) -> Lowered:
    if any(pad < 0 for pad in pads):
        return None
    inside = out
    for back, before in enumerate(pads[::2], 1):
        inside = inside.narrow(-back, before, x.shape[-back])
    return chained(copied(out, value), copied(inside, x))


def _placed(out: Tensor, into: Tensor, dim: int, index: Tensor, x: Tensor) -> Lowered:
    """A cache takes a few tokens at a time."""
    is_usual = out is into and index.dim() == 1 and 0 < x.dim() == out.dim() <= MOST_DIMS
    if not is_usual or len(index) > _MOST_PLACED:
        return None
    if len(index) == 1:
        return [Step(place_.overload, (out, dim % out.dim(), index, x), {}, [])]
    pairs = zip(index.split(1), x.split(1, dim), strict=True) if len(index) else ()
    return chained(*(_placed(out, into, dim, *pair) for pair in pairs))


def _scattered(out: Tensor, x: Tensor, dim: int, index: Tensor, value: float) -> Lowered:
    values = torch.full(index.shape, value, dtype=out.dtype, device="cpu")
    scatter = Step(torch.ops.aten.scatter_.src, (out, dim, index, values), {}, [None])
    return chained([] if out is x else copied(out, x), [scatter])


def _overloads(
    rule: Callable[..., Lowered], **functions: Function
) -> dict[str, Callable[..., Lowered]]:
    return {
        f"{name}.{overload}": partial(rule, function)
        for name, function in functions.items()
        for overload in ("Tensor", "Scalar")
    }


_RULES: dict[str, Callable[..., Lowered]] = {
    **_overloads(_binary, add=Function.ADD, sub=Function.SUBTRACT),
    **_overloads(_binary, mul=Function.MULTIPLY, div=Function.DIVIDE),
    **_overloads(_binary, lt=Function.LESS, le=Function.LESS_EQUAL),
    **_overloads(_binary, eq=Function.EQUAL, ne=Function.NOT_EQUAL),
    **_overloads(_binary, bitwise_and=Function.AND, bitwise_or=Function.OR),
    **_overloads(_swapped, rsub=Function.SUBTRACT, gt=Function.LESS, ge=Function.LESS_EQUAL),
    **_overloads(_by_positive, remainder=Function.REMAINDER),
    "floor_divide": partial(_by_positive, Function.FLOOR_DIVIDE),
    "div.Tensor_mode": _divided,
    "maximum": partial(_extreme, Function.AT_LEAST),
    "minimum": partial(_extreme, Function.AT_MOST),
    "logical_and": partial(_logical, Function.AND),
    "logical_or": partial(_logical, Function.OR),
    **dict.fromkeys(("bitwise_not", "logical_not"), _inverted),
    "neg": lambda out, x: computed(Function.MULTIPLY, out, x, -1),
    "floor": lambda out, x: computed(Function.FLOOR, out, x, x),
    "pow.Tensor_Scalar": _power,
    "rsqrt": lambda out, x: _power(out, x, -0.5),
    "reciprocal": lambda out, x: _power(out, x, -1),
    **dict.fromkeys(("clamp", "clamp_min"), _clamped),
    "clamp_max": lambda out, x, high: _clamped(out, x, None, high),
    "relu": lambda out, x: _clamped(out, x, 0),
    "where.self": chosen,
    "masked_fill.Scalar": lambda out, x, mask, value: chosen(out, mask, value, x),
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), lambda out, x, **_: copied(out, x)),
    **dict.fromkeys(
        ("copy", "fill.Scalar", "fill.Tensor", "full", "full_like"),
        lambda out, _, x, *__, **___: copied(out, x),
    ),
    "new_full": lambda out, _, size, value, **__: copied(out, value),
    **dict.fromkeys(
        ("zero", "zeros", "zeros_like", "new_zeros"), lambda out, *_, **__: copied(out, 0)
    ),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda out, *_, **__: copied(out, 1)),
    "cat": _joined,
    "stack": _stacked,
    "constant_pad_nd": _padded,
    "index_copy": _placed,
    "scatter.value": _scattered,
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
