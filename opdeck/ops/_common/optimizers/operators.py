"""A rule's four operators and their checks. reference.py describes their arguments."""

from collections.abc import Callable, Iterator
from functools import partial
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import Operator
from opdeck.op_builder.checks import check_dtype, check_floats, check_shape, require
from opdeck.ops._common.in_place import check_writable

from . import blocks, reference
from .multi_tensor import MultiTensorOperator
from .rule import Call, Rule, Tensors

_TYPES = {float: "float", bool: "bool", int: "int", Tensor: "Tensor(z!)"}


class Operators:
    """`lists` and `packed` each hold the operator for float moments, then that for 8-bit ones.

    The packed operators take all the state as two or three flat tensors: on a CPU, passing a small
    tensor to a kernel costs as much as updating it.
    """

    def __init__(
        self, rule: Rule, take_step: Callable[[Rule, Call], None] = reference.take_step
    ) -> None:
        self.rule = rule
        kinds = rule.settings.__annotations__
        settings = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in kinds.items())
        scalars = "Tensor? lr_scale, Tensor? grad_scale, Tensor? found_inf"
        options = f"{scalars}, {settings}, bool unscale_grads"
        self.lists: list[MultiTensorOperator] = []
        self.packed: list[Operator] = []
        for has_offsets, name in ((False, f"{rule.name}_"), (True, f"{rule.name}_8bit_")):
            names = [n for n in rule.list_names if has_offsets or n != "offsets"]
            lists = (f"Tensor({ascii_lowercase[at]}!)[] {n}" for at, n in enumerate(names))
            check = partial(_check, has_offsets=has_offsets)
            on_lists = MultiTensorOperator(
                f"{name}({', '.join(lists)}, {options}) -> ()",
                outputs=partial(self._on_lists, check, has_offsets),
                reference=partial(self._on_lists, take_step, has_offsets),
            )
            offsets = "Tensor(e!) offsets, " if has_offsets else ""
            state = f"Tensor(c!) moments, {offsets}Tensor(d!) steps"
            packed = Operator(
                f"packed_{name}(Tensor(a!)[] params, Tensor(b!)[] grads, {state}, {options}) -> ()",
                outputs=partial(self._on_pack, _check_packed, has_offsets),
                reference=partial(self._on_pack, _take_packed_step, has_offsets),
                host_only=True,
            )
            self.lists.append(on_lists)
            self.packed.append(packed)

    def __iter__(self) -> Iterator[Operator]:
        return iter((*self.lists, *self.packed))

    def _on_lists(self, function: Callable[..., None], has_offsets: bool, *args: Any) -> None:
        function(self.rule, self.rule.parsed(args, has_offsets=has_offsets))

    def _on_pack(self, function: Callable[..., None], has_offsets: bool, *args: Any) -> None:
        params, grads, moments, *rest = args
        offsets, steps, *rest = rest if has_offsets else (None, *rest)
        call = Call(params, grads, (), (), (), (), *self.rule.options(rest))
        function(self.rule, call, moments, offsets, steps)


def _take_packed_step(rule: Rule, call: Call, *state: Any) -> None:
    *moments, _, offsets, steps = reference.unpack(rule, call.params, *state)
    reference.take_step(rule, call._replace(moments=moments, offsets=offsets, steps=steps))


def _check_packed(
    rule: Rule, call: Call, moments: Tensor, offsets: Tensor | None, steps: Tensor
) -> None:
    params = call.params
    _check_lists(rule, call, {"params": params, "grads": call.grads}, has_offsets=False)
    if offsets is None:
        check_floats(moments, "moments")
    else:
        check_dtype(moments, torch.uint8, "moments")
        _check_offsets(rule, offsets, sum(blocks.count(p.numel()) for p in params), "offsets")
    check_dtype(steps, torch.float32, "steps")
    check_shape(steps, (len(params),), "steps")
    if moments.dtype not in (torch.float32, torch.uint8):
        for param in params:
            check_dtype(moments, param.dtype, "moments")
    rows = len(rule.moments)
    if rule.moments[-1].is_optional and moments.shape[:1] != (rows,):
        rows -= 1
    check_shape(moments, (rows, sum(param.numel() for param in params)), "moments")
    require(
        moments.is_contiguous() and steps.is_contiguous(), "moments and steps must be contiguous"
    )


def _check(rule: Rule, call: Call, has_offsets: bool) -> None:
    optional = {"compensations", *(f"{m.key}s" for m in rule.moments if m.is_optional)}
    if not has_offsets:
        optional.add("offsets")
    given = zip(rule.list_names, call.lists, strict=True)
    lists = {name: tensors for name, tensors in given if tensors or name not in optional}
    _check_lists(rule, call, lists, has_offsets=has_offsets)


def _check_lists(rule: Rule, call: Call, lists: dict[str, Tensors], *, has_offsets: bool) -> None:
    for name in ("lr_scale", "grad_scale", "found_inf"):
        _check_one_value(getattr(call, name), name)
    count = len(call.params)
    for name, tensors in lists.items():
        require(len(tensors) == count, name, " has ", len(tensors), " tensors, not ", count)
    if rule.direction:
        squares, passes = call.settings.squares, call.settings.passes
        check_dtype(None if squares.dtype is torch.float64 else squares, torch.float32, "squares")
        check_shape(squares, (count, 2), "squares")
        require(squares.is_contiguous(), "squares must be contiguous")
        require(1 <= passes <= 3, "passes must be 1, 2 or 3, not ", passes)
    for i, param in enumerate(call.params):
        for name, tensors in lists.items():
            tensor, label = tensors[i], f"{name}[{i}]"
            if name == "steps":
                _check_one_value(tensor, label)
            elif name == "offsets":
                _check_offsets(rule, tensor, blocks.count(param.numel()), label)
            else:
                is_moment = name not in ("params", "grads", "compensations")
                if is_moment and has_offsets:
                    check_dtype(tensor, torch.uint8, label)
                else:
                    check_floats(tensor, label)
                    wide = is_moment and call.moments[0][i].dtype is torch.float32
                    if name not in ("params", "grads"):
                        check_dtype(tensor, torch.float32 if wide else param.dtype, label)
                check_shape(tensor, param.shape, label)
                if (name != "grads" or call.unscale_grads) and not tensor.is_contiguous():
                    check_writable(tensor, label)


def _check_offsets(rule: Rule, offsets: Tensor, count: int, name: str) -> None:
    check_dtype(offsets, torch.int16, name)
    check_shape(offsets, (count, len(rule.moments)), name)
    require(offsets.is_contiguous(), name, " must be contiguous")


def _check_one_value(tensor: Tensor | None, name: str) -> None:
    if tensor is not None:
        check_dtype(None if tensor.dtype is torch.float64 else tensor, torch.float32, name)
        require(tensor.numel() == 1, name, " must hold one value, not ", tensor.numel())
